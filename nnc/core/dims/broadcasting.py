"""The result of broadcasting or equating two symbolic sizes.

A plan checks on real numbers that the sizes are compatible, so a result only has to be right for
the values at which they are.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable

from nnc.core.dims import piecewise
from nnc.core.dims.arithmetic import smaller
from nnc.core.dims.bounds import at_most, bounded_factor, quotient_by_number
from nnc.core.dims.terms import Dim, Size, all_factors, is_long, named, names_in, only_factor
from nnc.core.errors import ShapeError

_MAX_CASES = 64


def simplest(sizes: Iterable[Size]) -> Size:
    """Chooses among sizes that must be equal. Returns the first that has the fewest factors."""
    return min(sizes, key=lambda size: len(all_factors(size)) if isinstance(size, Dim) else 0)


def broadcast(a: Size, b: Size) -> Size:
    """Returns the size that two compatible sizes broadcast to."""
    if a == 1 or b == 1 or a == b:
        return b if a == 1 else a
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    return _broadcast(a, b)


@functools.lru_cache(maxsize=4096)
def _broadcast(a: Dim, b: Dim) -> Size:
    results = [whole for whole, part in ((a, b), (b, a)) if _is_broadcast_result(whole, part)]
    return simplest(results) if results else bounded_factor("broadcast", a, b)


def _is_broadcast_result(size: Dim, other: Dim) -> bool:
    """Returns True if `size` is known to be the broadcast of itself and `other`.

    That holds if, wherever `size` is 1, `other` is 1 too, or is negative and so no valid size.
    """
    if other in _operands(size, "broadcast") or at_most(2, size):
        return True
    if found := piecewise.in_one_variable(size, other):
        _, (own, others) = found
        for first, last in piecewise.solutions(own, 1):
            xs = [first, last, *(x for x in piecewise.breakpoints(others) if first < x < last)]
            values = {piecewise.value_at(others, x) for x in xs}
            if values != {1} and max(values) >= 0:
                return False
        return True
    found = piecewise.in_one_variable(size)
    assert found, "a size is linear in itself"
    variable, (own,) = found
    intervals = piecewise.solutions(own, 1)
    return all(_is_one_between(other, variable, *interval) for interval in intervals)


def _is_one_between(size: Dim, variable: Dim, first: int, last: int) -> bool:
    """Returns True if `size` is known to be 1 or negative for `first ≤ variable ≤ last`."""
    from nnc.core.dims.evaluation import evaluate

    if is_long(size) or len(names_in(variable)) != 1 or last > 2**63:
        return False
    (name,) = names_in(variable)
    dividend, divisor = quotient_by_number(only_factor(variable)) or (variable, 1)
    if not isinstance(offset := dividend - named(name), int):
        return False
    first, last = max(first * divisor - offset, 0), (last + 1) * divisor - 1 - offset
    cases: Iterable[Size] = range(first, last + 1)
    if last - first > _MAX_CASES:
        # Cover the whole range with one fresh name. No user can write it, so its quote also marks a
        # nested call, which would otherwise recurse for ever.
        if name.endswith("'"):
            return False
        cases = [first + smaller(named(name + "'"), last - first)]
    others: dict[str, Size] = {each: named(each) for each in names_in(size)}
    try:
        values = (evaluate(size, others | {name: case}) for case in cases)
        return all(value == 1 or at_most(value, -1) for value in values)
    except ShapeError:
        return False


def _operands(size: Size, function: str) -> list[Size]:
    """Returns `size` and, if it consists of nested calls of `function`, all of their operands."""
    found, seen = [size], {size}
    for part in found:
        if (factor := only_factor(part)) and factor.operation == function:
            found += itertools.filterfalse(seen.__contains__, factor.operands)
            seen.update(factor.operands)
    return found

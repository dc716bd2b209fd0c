"""Substitutes numbers, or other sizes, for the names in a size."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from nnc.core.dims import arithmetic, floats, terms
from nnc.core.dims.broadcasting import broadcast
from nnc.core.dims.terms import Dim, Factor, Size
from nnc.core.errors import ShapeError, brief, suggestion

OPERATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "//": arithmetic.divide,
    "or": arithmetic.nonzero_or,
    "min": arithmetic.smaller,
    "max": arithmetic.larger,
    "broadcast": broadcast,
    "float_floor": arithmetic.float_floor,
}


def evaluate(size: Size, sizes: Mapping[str, Size]) -> Size:
    """Returns `size` with its names replaced. A name that `sizes` lacks is an error."""
    if isinstance(size, int):
        return size
    if isinstance(number := sizes.get(size.key), int):  # most sizes are a bare name
        return number
    if all(_is_unchanged(factor, sizes) for factor in terms.factors_of(size)):
        return size
    values: dict[Factor, Any] = {}
    for factor in terms.all_factors(size):
        values[factor] = _apply(factor, values) if factor.operation else look_up(factor, sizes)
    result: Size = _evaluate_sum(size, values)
    return result


def substitute(value: Any, sizes: Mapping[str, Size]) -> Any:
    """Evaluates every size in a command's parameter, which may contain tuples and slices."""
    if isinstance(value, tuple):
        return tuple([substitute(entry, sizes) for entry in value])
    if isinstance(value, slice):
        return slice(substitute(value.start, sizes), substitute(value.stop, sizes), value.step)
    return evaluate(value, sizes) if isinstance(value, Dim) else value


def mentioned(value: object) -> bool:
    """Returns True if `value` is a `Dim`, or a tuple or slice that contains one.

    Unlike `names`, this builds no sets, which matters where tensors are indexed in a loop.
    """
    if isinstance(value, slice):
        return mentioned((value.start, value.stop))
    return any(map(mentioned, value)) if isinstance(value, tuple) else isinstance(value, Dim)


def names(value: object) -> frozenset[str]:
    """Returns the named dimensions that `substitute` would look up for `value`."""
    if isinstance(value, slice):
        return names((value.start, value.stop))
    if isinstance(value, tuple):
        return frozenset().union(*map(names, value))
    return terms.names_in(value)


def look_up(name: str, sizes: Mapping[str, Size]) -> Size:
    try:
        return sizes[name]
    except KeyError:
        raise ShapeError(f"unknown dimension {name!r}{suggestion(name, sizes)}") from None


def _is_unchanged(factor: Factor, sizes: Mapping[str, Size]) -> bool:
    """Returns True if each name maps to itself, as it does while a graph is being built."""
    return factor.is_simplified and all(sizes.get(name) == name for name in factor.names)


def _evaluate_sum(operand: Any, values: Mapping[Factor, Any]) -> Any:
    if not isinstance(operand, Dim):
        return operand
    if factor := terms.only_factor(operand):
        return values[factor]
    total = 0
    for factors, coefficient in operand.terms.items():
        total += math.prod(map(values.__getitem__, factors), start=coefficient)
    return terms.check_bits(total) if isinstance(total, int) else total


def _apply(factor: Factor, values: Mapping[Factor, Any]) -> Any:
    operands = [_evaluate_sum(operand, values) for operand in factor.operands]
    try:
        if factor.operation in OPERATIONS:
            return OPERATIONS[factor.operation](*operands)
        return floats.call(factor.operation, *operands)
    except ArithmeticError as error:
        text = brief(str(Dim({(factor,): 1})))
        raise ShapeError(f"cannot compute the size {text}: {error}") from None

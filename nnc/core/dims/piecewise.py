"""Sizes as piecewise linear functions of one variable, which is a name or any other size.

Slicing, cropping and padding an axis give such functions. A function has few breakpoints however
many layers produced it, so rebuilding the size from its breakpoints gives a short canonical form.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import TypeAlias

from nnc.core.dims.bounds import bounded_factor, bounds
from nnc.core.dims.terms import Dim, Factor, Size, Terms, collect, factors_of, plus, terms_of

Polyline: TypeAlias = tuple[tuple[int, int], ...]
"""The breakpoints `(x, y)` of a function on the integers, in increasing order of `x`."""
Line: TypeAlias = tuple[int, int]
"""A slope and an intercept."""

_EXTREMES: dict[str, Callable[[int, int], int]] = {"min": min, "max": max}
# The end of the range of an unbounded variable. No size that can be evaluated is as large.
_UNBOUNDED = 2**1024


def in_one_variable(*sizes: Size) -> tuple[Dim, list[Polyline]] | None:
    """Returns a variable in which all these sizes are piecewise linear, and their polylines."""
    plain = (_primitive_part(size) for size in sizes if isinstance(size, Dim))
    for variable in itertools.chain(_variables(*sizes), plain):
        found = [line for size in sizes if (line := _polyline(size, variable))]
        if len(found) == len(sizes):
            return variable, found
    return None


def extreme(kind: str, a: Size, b: Size) -> tuple[Dim, Polyline] | None:
    """Returns the variable and the polyline of `min(a, b)` or `max(a, b)`, if it has them."""
    if not (found := in_one_variable(a, b)):
        return None
    variable, (first, second) = found
    return variable, pointwise(first, second, _EXTREMES[kind])


def merge_extremes(size: Size) -> Size:
    """Simplifies a sum by merging or cancelling the minima and maxima that share a variable."""
    if sum(map(len, terms_of(size))) < 2:
        return size
    for variable in _variables(size):
        if whole := _polyline(size, variable):
            return as_size(variable, whole)
        bent = [t for t in terms_of(size).items() if any(_polyline_in(f, variable) for f in t[0])]
        if len(bent) > 1 and (part := _polyline(collect(bent), variable)):
            size = plus(plus(size, collect(bent), -1), as_size(variable, part))
    return size


def pointwise(a: Polyline, b: Polyline, combine: Callable[[int, int], int]) -> Polyline:
    """Returns the polyline of `combine(a(x), b(x))`.

    The result must be linear between the breakpoints of `a` and `b` and the points where they
    cross.
    """
    xs = breakpoints(a, b)
    for left, right in itertools.pairwise(list(xs)):
        first, last = (value_at(a, x) - value_at(b, x) for x in (left, right))
        if first * last < 0:
            crossing = left + first * (right - left) // (first - last)
            xs += [crossing, crossing + 1]
    points = [(x, combine(value_at(a, x), value_at(b, x))) for x in sorted(set(xs))]
    slopes = [slope for slope, _ in _lines(tuple(points))]
    is_straight = [False, *itertools.starmap(operator.eq, itertools.pairwise(slopes)), False]
    return tuple(point for point, skip in zip(points, is_straight, strict=False) if not skip)


def breakpoints(*polylines: Polyline) -> list[int]:
    return sorted({x for polyline in polylines for x, _ in polyline})


def value_at(polyline: Polyline, x: int) -> int:
    index = bisect.bisect_left(polyline, x, key=operator.itemgetter(0))
    (left, first), (right, last) = polyline[index - 1], polyline[index]
    return last if x == right else first + (last - first) // (right - left) * (x - left)


def solutions(polyline: Polyline, value: int) -> Iterator[tuple[int, int]]:
    """Yields the first and last `x` of each interval on which the function equals `value`."""
    yield from ((x, x) for x, y in polyline if y == value)
    for (left, first), (right, last) in itertools.pairwise(polyline):
        if first == last == value:
            yield left, right
        elif (first - value) * (last - value) < 0:
            steps, rest = divmod(value - first, (last - first) // (right - left))
            if not rest:
                yield left + steps, left + steps


def as_size(variable: Dim, polyline: Polyline) -> Size:
    """Converts a polyline to a size: nested `min` and `max` if possible, else a sum of ramps."""
    lines = _lines(polyline) or [(0, polyline[0][1])]
    if len(lines) == 1:
        return plus(lines[0][1], variable, lines[0][0])
    # A common factor stays outside, where the division in a reshape can cancel it.
    if (scale := math.gcd(*(slope for slope, _ in lines))) > 1:
        inner = as_size(variable, tuple((x, y // scale) for x, y in polyline))
        return plus(polyline[0][1] % scale, inner, scale)
    sizes = [plus(offset, variable, slope) for slope, offset in lines]
    turns = ["max" if b[0] > a[0] else "min" for a, b in itertools.pairwise(lines)]
    if len(lines) <= 3:
        nested = bounded_factor(turns[0], sizes[0], sizes[1])
        nested = bounded_factor(turns[1], nested, sizes[2]) if len(lines) == 3 else nested
        if _polyline(nested, variable) == polyline:
            return nested
    total = sizes[0]
    for (x, _), (before, after) in zip(polyline[1:], itertools.pairwise(lines), strict=False):
        total = plus(total, bounded_factor("max", 0, plus(variable, -x)), after[0] - before[0])
    return total


def _lines(polyline: Polyline) -> list[Line]:
    return [
        (slope := (last - first) // (right - left), first - slope * left)
        for (left, first), (right, last) in itertools.pairwise(polyline)
    ]


def _variables(*sizes: Size) -> list[Dim]:
    """Returns the variables of the minima and maxima in `sizes`, outermost first."""
    forms = (_piecewise_form(factor) for size in sizes for factor in factors_of(size))
    found = {variable for variable, _ in filter(None, forms)}
    return sorted(found, key=lambda variable: (-len(variable.key), variable.key))


@functools.lru_cache(maxsize=4096)
def _piecewise_form(factor: Factor) -> tuple[Dim, Polyline] | None:
    """Returns the variable and the polyline of a `min` or `max` factor that is piecewise linear."""
    is_extreme = factor.operation in _EXTREMES and not factor.is_long
    return extreme(factor.operation, *factor.operands) if is_extreme else None


def _polyline_in(factor: Factor, variable: Dim) -> Polyline | None:
    form = _piecewise_form(factor)
    return form[1] if form and form[0] == variable else None


def _primitive_part(size: Dim) -> Dim:
    """Returns `size` without its constant term, its sign and the gcd of its coefficients."""
    varying = {factors: scale for factors, scale in size.terms.items() if factors}
    common = math.gcd(*varying.values()) * (1 if varying[min(varying)] > 0 else -1)
    return Dim({factors: scale // common for factors, scale in varying.items()})


def _polyline(size: Size, variable: Dim) -> Polyline | None:
    """Returns the polyline of `size`, or None if it is not piecewise linear in `variable`."""
    groups: dict[tuple[Polyline, ...], Terms] = {}
    for factors, scale in terms_of(size).items():
        bent = tuple(line for factor in factors if (line := _polyline_in(factor, variable)))
        plain = tuple(factor for factor in factors if not _polyline_in(factor, variable))
        group = groups.setdefault(bent, {})
        group[plain] = group.get(plain, 0) + scale
    total = _linear(0, variable)
    for bent, group in groups.items():
        part = _linear(collect(group.items()), variable)
        for line in bent:
            part = part and _product(part, line)
        if not (total and part):
            return None
        total = pointwise(total, part, operator.add)
    return total


def _linear(size: Size, variable: Dim) -> Polyline | None:
    lead = min(variable.terms)
    slope = terms_of(size).get(lead, 0) // variable.terms[lead]
    if not isinstance(offset := plus(size, variable, -slope), int):
        return None
    low, high = bounds(variable)
    ends = sorted({int(max(low, -_UNBOUNDED)), int(min(high, _UNBOUNDED))})
    return tuple((x, slope * x + offset) for x in ends)


def _product(a: Polyline, b: Polyline) -> Polyline | None:
    """Multiplies two polylines. Returns None if both vary on one interval, which is quadratic."""
    for left, right in itertools.pairwise(breakpoints(a, b)):
        if right - left > 1 and all(value_at(f, left) != value_at(f, right) for f in (a, b)):
            return None
    return pointwise(a, b, operator.mul)

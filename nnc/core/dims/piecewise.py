"""Sizes as piecewise linear functions of one variable, which is a name or any other size.

Slices, crops and pads of an axis give such functions. However many layers made one, it has few
corners, so the size can be written again from those alone.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import TypeAlias

from nnc.core.dims.bounds import bounded, bounds
from nnc.core.dims.terms import Dim, Factor, Size, Terms, collect, factors_of, plus, terms_of

Polyline: TypeAlias = tuple[tuple[int, int], ...]
"""The corners `(x, y)` of a function on the whole numbers, from the least `x` to the greatest."""
Line: TypeAlias = tuple[int, int]
"""A slope, and the value at 0."""

EXTREMES: dict[str, Callable[[int, int], int]] = {"min": min, "max": max}
# Stands for the end of a variable that has no bound. No size that can be evaluated is as large.
_FAR = 2**1024


def in_one_variable(*sizes: Size) -> tuple[Dim, list[Polyline]] | None:
    """A variable in which all these sizes are piecewise linear, and their polylines."""
    plain = (_primitive(size) for size in sizes if isinstance(size, Dim))
    for variable in itertools.chain(_variables(*sizes), plain):
        found = [line for size in sizes if (line := _polyline(size, variable))]
        if len(found) == len(sizes):
            return variable, found
    return None


def merged(size: Size) -> Size:
    """A sum in which the minima and maxima of one variable are joined, or have cancelled."""
    if sum(map(len, terms_of(size))) < 2:
        return size
    for variable in _variables(size):
        if whole := _polyline(size, variable):
            return as_size(whole, variable)
        bent = [t for t in terms_of(size).items() if any(_bends(f, variable) for f in t[0])]
        if len(bent) > 1 and (part := _polyline(collect(bent), variable)):
            size = plus(plus(size, collect(bent), -1), as_size(part, variable))
    return size


def combined(a: Polyline, b: Polyline, combine: Callable[[int, int], int]) -> Polyline:
    """`combine` must be linear between the points at which `a` or `b` bends, or they cross."""
    xs = corners(a, b)
    for left, right in itertools.pairwise(list(xs)):
        first, last = (value_at(a, x) - value_at(b, x) for x in (left, right))
        if first * last < 0:
            crossing = left + first * (right - left) // (first - last)
            xs += [crossing, crossing + 1]
    points = [(x, combine(value_at(a, x), value_at(b, x))) for x in sorted(set(xs))]
    slopes = [slope for slope, _ in _lines(tuple(points))]
    is_straight = [False, *itertools.starmap(operator.eq, itertools.pairwise(slopes)), False]
    return tuple(point for point, skip in zip(points, is_straight, strict=False) if not skip)


def corners(*polylines: Polyline) -> list[int]:
    return sorted({x for polyline in polylines for x, _ in polyline})


def value_at(polyline: Polyline, x: int) -> int:
    index = bisect.bisect_left(polyline, x, key=operator.itemgetter(0))
    (left, first), (right, last) = polyline[index - 1], polyline[index]
    return last if x == right else first + (last - first) // (right - left) * (x - left)


def solutions(polyline: Polyline, value: int) -> Iterator[tuple[int, int]]:
    """The first and last `x` of each stretch on which the function has this value."""
    yield from ((x, x) for x, y in polyline if y == value)
    for (left, first), (right, last) in itertools.pairwise(polyline):
        if first == last == value:
            yield left, right
        elif (first - value) * (last - value) < 0:
            steps, rest = divmod(value - first, (last - first) // (right - left))
            if not rest:
                yield left + steps, left + steps


def as_size(polyline: Polyline, variable: Dim) -> Size:
    lines = _lines(polyline) or [(0, polyline[0][1])]
    if len(lines) == 1:
        return plus(lines[0][1], variable, lines[0][0])
    # A common factor stays outside, where the division in a reshape can cancel it.
    if (scale := math.gcd(*(slope for slope, _ in lines))) > 1:
        inner = as_size(tuple((x, y // scale) for x, y in polyline), variable)
        return plus(polyline[0][1] % scale, inner, scale)
    sizes = [plus(offset, variable, slope) for slope, offset in lines]
    turns = ["max" if b[0] > a[0] else "min" for a, b in itertools.pairwise(lines)]
    if len(lines) <= 3:
        nested = bounded(turns[0], sizes[0], sizes[1])
        nested = bounded(turns[1], nested, sizes[2]) if len(lines) == 3 else nested
        if _polyline(nested, variable) == polyline:
            return nested
    total = sizes[0]
    for (x, _), (before, after) in zip(polyline[1:], itertools.pairwise(lines), strict=False):
        total = plus(total, bounded("max", 0, plus(variable, -x)), after[0] - before[0])
    return total


def _lines(polyline: Polyline) -> list[Line]:
    return [
        (slope := (last - first) // (right - left), first - slope * left)
        for (left, first), (right, last) in itertools.pairwise(polyline)
    ]


def _variables(*sizes: Size) -> list[Dim]:
    """The variables of their minima and maxima, starting with the outermost."""
    found = {bend[0] for size in sizes for factor in factors_of(size) if (bend := _bend(factor))}
    return sorted(found, key=lambda variable: (-len(variable.key), variable.key))


def _bend(factor: Factor) -> tuple[Dim, Polyline] | None:
    """The variable and the polyline of a minimum or a maximum that has them."""
    return _bend_of_extreme(factor) if factor.operation in EXTREMES and not factor.is_long else None


@functools.lru_cache(maxsize=4096)
def _bend_of_extreme(factor: Factor) -> tuple[Dim, Polyline] | None:
    if not (found := in_one_variable(*factor.operands)):
        return None
    variable, (a, b) = found
    return variable, combined(a, b, EXTREMES[factor.operation])


def _bends(factor: Factor, variable: Dim) -> Polyline | None:
    bend = _bend(factor)
    return bend[1] if bend and bend[0] == variable else None


def _primitive(size: Dim) -> Dim:
    """`size` without its constant term, its sign and its common factor."""
    varying = {factors: scale for factors, scale in size.terms.items() if factors}
    common = math.gcd(*varying.values()) * (1 if varying[min(varying)] > 0 else -1)
    return Dim({factors: scale // common for factors, scale in varying.items()})


def _polyline(size: Size, variable: Dim) -> Polyline | None:
    """None unless `size` is piecewise linear in `variable`."""
    groups: dict[tuple[Polyline, ...], Terms] = {}
    for factors, scale in terms_of(size).items():
        bent = tuple(line for factor in factors if (line := _bends(factor, variable)))
        plain = tuple(factor for factor in factors if not _bends(factor, variable))
        group = groups.setdefault(bent, {})
        group[plain] = group.get(plain, 0) + scale
    total = _straight(0, variable)
    for bent, group in groups.items():
        part = _straight(collect(group.items()), variable)
        for line in bent:
            part = part and _product(part, line)
        if not (total and part):
            return None
        total = combined(total, part, operator.add)
    return total


def _straight(size: Size, variable: Dim) -> Polyline | None:
    lead = min(variable.terms)
    slope = terms_of(size).get(lead, 0) // variable.terms[lead]
    if not isinstance(offset := plus(size, variable, -slope), int):
        return None
    low, high = bounds(variable)
    ends = sorted({int(max(low, -_FAR)), int(min(high, _FAR))})
    return tuple((x, slope * x + offset) for x in ends)


def _product(a: Polyline, b: Polyline) -> Polyline | None:
    """None if both vary along some stretch, where their product would be a parabola."""
    for left, right in itertools.pairwise(corners(a, b)):
        if right - left > 1 and all(value_at(f, left) != value_at(f, right) for f in (a, b)):
            return None
    return combined(a, b, operator.mul)

"""Sums, quotients, minima and maxima of sizes, simplified so that their text stays short."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from nnc.core.dims import piecewise
from nnc.core.dims.bounds import at_most, bounded_factor, quotient_by_number
from nnc.core.dims.terms import (
    Dim,
    Factor,
    Size,
    Terms,
    collect,
    linear_terms,
    plus,
    terms_of,
    times,
)

_OPPOSITE = {"min": "max", "max": "min"}


def differ(a: Size, b: Size) -> bool:
    """Returns True if two sizes are known to be unequal."""
    return isinstance(a, int) and isinstance(b, int) and a != b


@functools.lru_cache(maxsize=4096)
def add(a: Size, b: Size) -> Size:
    return piecewise.merge_extremes(_join_quotients(plus(a, b)))


def _join_quotients(size: Size) -> Size:
    """Applies Hermite's identity: `n//2 + (n + 1)//2` is `n`, and likewise for any divisor."""
    groups: dict[tuple[Size, int, int], Terms] = {}
    for factor, scale in linear_terms(size):
        if quotient := quotient_by_number(factor):
            dividend, divisor = quotient
            start = plus(dividend, -(terms_of(dividend).get((), 0) % divisor))
            groups.setdefault((start, divisor, scale), {})[(factor,)] = scale
    for (start, divisor, scale), group in groups.items():
        if len(group) == divisor:
            size = plus(plus(size, Dim(group), -1), start, scale)
    return size


def product(sizes: Iterable[Size]) -> Size:
    # Multiplying the numbers first saves most of the slow multiplications of polynomials.
    return math.prod(sorted(sizes, key=lambda size: isinstance(size, Dim)))


def smaller(a: Size, b: Size) -> Size:
    """Returns `min(a, b)`."""
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else _extreme("min", a, b)


def larger(a: Size, b: Size) -> Size:
    """Returns `max(a, b)`."""
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else _extreme("max", a, b)


def below(a: Size, b: Size) -> Size:
    """Returns `a < b` as a size, which is 1 if that holds and 0 if not."""
    return smaller(larger(b - a, 0), 1)


def nonzero_or(a: Size, b: Size) -> Size:
    """Returns Python's `a or b`."""
    if isinstance(a, int):
        return a or b
    if a == b or b == 0 or at_most(1, a) or (at_most(0, b) and at_most(b, a)) or divides(a, b):
        return a
    return bounded_factor("or", a, b)


def divides(divisor: Dim, size: Size) -> bool:
    """Returns True if `size` is known to be a rational multiple of `divisor`.

    Such a size is 0 wherever `divisor` is 0.
    """
    multiple = times(size, math.gcd(*divisor.terms.values()))
    return times(_partial_quotient(multiple, divisor), divisor) == multiple


def scaled(size: Size, scale: float) -> Size:
    """Returns `floor(size·scale)`, with the product rounded to a float: 100 times 0.29 gives 28."""
    top, bottom = float(scale).as_integer_ratio()
    is_exact = bottom <= 2**16  # for any size that fits in memory
    return size * top // bottom if is_exact else float_floor(size * top, bottom)


def float_floor(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return math.floor(dividend / divisor)
    return bounded_factor("float_floor", dividend, divisor)


@functools.lru_cache(maxsize=4096)
def _extreme(kind: str, a: Size, b: Size) -> Size:
    """Returns the `min` or `max` of two sizes, without the operands that can never be chosen."""
    if _dominates(kind, a, b) or _dominates(kind, b, a):
        return a if _dominates(kind, a, b) else b
    candidates = [*_flatten_extreme(kind, a), *_flatten_extreme(kind, b)]
    kept: list[Size] = []
    for size in candidates:
        if not any(_dominates(kind, other, size) for other in kept):
            kept = [other for other in kept if not _dominates(kind, size, other)] + [size]
    operands = kept if len(kept) < len(candidates) else [a, b]
    return functools.reduce(functools.partial(_extreme_of_two, kind), operands)


def _extreme_of_two(kind: str, a: Size, b: Size) -> Size:
    found = piecewise.extreme(kind, a, b)
    return piecewise.as_size(*found) if found else bounded_factor(kind, a, b)


def _dominates(kind: str, a: Size, b: Size) -> bool:
    """Returns True if `a` is known to be the result of `min(a, b)` or `max(a, b)`."""
    return at_most(a, b) if kind == "min" else at_most(b, a)


def _flatten_extreme(kind: str, size: Size) -> list[Size]:
    """Lists the operands of nested minima or maxima: `min(a, b) + c` gives `a + c` and `b + c`."""
    match _as_extreme(size):
        case (found, a, b) if found == kind:
            return [*_flatten_extreme(kind, a), *_flatten_extreme(kind, b)]
    return [size]


def _as_extreme(size: Size) -> tuple[str, Size, Size] | None:
    """Rewrites a sum that contains one `min` or `max` as the `min` or `max` of two sums."""
    extremes = [term for term in linear_terms(size) if term[0].operation in _OPPOSITE]
    if len(extremes) != 1 or extremes[0][0].is_long:
        return None
    factor, scale = extremes[0]
    others = plus(size, Dim({(factor,): scale}), -1)
    a, b = (plus(others, operand, scale) for operand in factor.operands)
    return factor.operation if scale > 0 else _OPPOSITE[factor.operation], a, b


def divide(dividend: Size, divisor: Size, as_written: bool = False) -> Size:
    """Returns the floor of the quotient, simplified if polynomial division leaves no remainder.

    Division by a number is simplified further, unless `as_written` is set.
    """
    if divisor == 0:
        raise ZeroDivisionError("division by zero")
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    quotient = _partial_quotient(dividend, divisor)
    rest = plus(dividend, times(quotient, divisor), -1)
    if rest == 0:
        return quotient
    if isinstance(divisor, int) and (isinstance(rest, int) or not as_written):
        return plus(quotient, _divide_by_int(rest, divisor) if divisor > 0 else -rest // -divisor)
    if as_written:
        return bounded_factor("//", dividend, divisor, is_simplified=False)
    return bounded_factor("//", dividend, divisor)


def _partial_quotient(dividend: Size, divisor: Size) -> Size:
    """Does one step of polynomial division: divides each term that it can by the leading term."""
    lead, scale = max(terms_of(divisor).items(), key=lambda term: (len(term[0]), term[0]))
    return collect(
        (others, coefficient // scale)
        for factors, coefficient in terms_of(dividend).items()
        if coefficient % scale == 0 and (others := _without(factors, lead)) is not None
    )


def _without(factors: tuple[Factor, ...], unwanted: Iterable[Factor]) -> tuple[Factor, ...] | None:
    """Removes `unwanted` from `factors`. Returns None if one of them is missing."""
    others = list(factors)
    for factor in unwanted:
        if factor not in others:
            return None
        others.remove(factor)
    return tuple(others)


def _divide_by_int(dividend: Size, divisor: int) -> Size:
    """Puts a quotient in canonical form, which keeps strided and padded image sizes short."""
    if isinstance(dividend, int):
        return dividend // divisor
    match _as_extreme(dividend):
        # Moved inside a clamp, the quotient can merge with those of earlier layers.
        case (kind, a, b) if isinstance(a, int) or isinstance(b, int):
            return (smaller if kind == "min" else larger)(a // divisor, b // divisor)
    varying = {factors: scale for factors, scale in dividend.terms.items() if factors}
    constant = dividend.terms.get((), 0)
    if max(varying.values()) < 0:
        return -(plus(divisor - 1, dividend, -1) // divisor)
    if (common := math.gcd(divisor, *varying.values())) > 1:
        reduced = collect((factors, scale // common) for factors, scale in dividend.terms.items())
        return reduced // (divisor // common)
    for factor, scale in sorted(linear_terms(dividend)):
        if scale == 1 and not factor.is_long and (inner := quotient_by_number(factor)):
            others = plus(dividend, Dim({(factor,): 1}), -1)
            return plus(inner[0], others, inner[1]) // (inner[1] * divisor)
    whole = constant // divisor
    return plus(whole, bounded_factor("//", plus(dividend, -whole * divisor), divisor))

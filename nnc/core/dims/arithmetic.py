"""Sums, quotients, minima and maxima of sizes, simplified so that their text stays short."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from nnc.core.dims import piecewise
from nnc.core.dims.bounds import at_most, bounded, quotient_by_number
from nnc.core.dims.terms import Dim, Factor, Size, Terms, collect, plus, terms_of, times

_OPPOSITE = {"min": "max", "max": "min"}


def differ(a: Size, b: Size) -> bool:
    """Whether two sizes are known to be unequal."""
    return isinstance(a, int) and isinstance(b, int) and a != b


@functools.lru_cache(maxsize=4096)
def add(a: Size, b: Size) -> Size:
    return piecewise.merged(_with_quotients_joined(plus(a, b)))


def _with_quotients_joined(size: Size) -> Size:
    """Applies Hermite's identity, by which `n//2 + (n + 1)//2` is `n`, and so for any divisor."""
    groups: dict[tuple[Size, int, int], Terms] = {}
    for factors, scale in terms_of(size).items():
        if len(factors) == 1 and (quotient := quotient_by_number(factors[0])):
            dividend, divisor = quotient
            start = plus(dividend, -(terms_of(dividend).get((), 0) % divisor))
            groups.setdefault((start, divisor, scale), {})[factors] = scale
    for (start, divisor, scale), group in groups.items():
        if len(group) == divisor:
            size = plus(plus(size, Dim(group), -1), start, scale)
    return size


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def smaller(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else _extreme("min", a, b)


def larger(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else _extreme("max", a, b)


def below(a: Size, b: Size) -> Size:
    """1 if `a < b`, and else 0."""
    return smaller(larger(b - a, 0), 1)


def nonzero_or(a: Size, b: Size) -> Size:
    """Python's `a or b`."""
    if isinstance(a, int):
        return a or b
    if a == b or b == 0 or at_most(1, a) or (at_most(0, b) and at_most(b, a)) or divides(a, b):
        return a
    return bounded("or", a, b)


def divides(divisor: Dim, size: Size) -> bool:
    """Whether `size` is known to be `divisor` times a fraction, and so 0 wherever that is."""
    multiple = times(size, math.gcd(*divisor.terms.values()))
    return times(_partial_quotient(multiple, divisor), divisor) == multiple


def scaled(size: Size, scale: float) -> Size:
    """`floor(size·scale)` with the product rounded to a float, which makes 100 times 0.29 be 28."""
    top, bottom = float(scale).as_integer_ratio()
    is_exact = bottom <= 2**16  # for any size that fits in memory
    return size * top // bottom if is_exact else float_floor(size * top, bottom)


def float_floor(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return math.floor(dividend / divisor)
    return bounded("float_floor", dividend, divisor)


@functools.lru_cache(maxsize=4096)
def _extreme(kind: str, a: Size, b: Size) -> Size:
    if _settles(kind, a, b) or _settles(kind, b, a):
        return a if _settles(kind, a, b) else b
    candidates = [*_candidates(kind, a), *_candidates(kind, b)]
    kept: list[Size] = []
    for size in candidates:
        if not any(_settles(kind, other, size) for other in kept):
            kept = [other for other in kept if not _settles(kind, size, other)] + [size]
    operands = kept if len(kept) < len(candidates) else [a, b]
    return functools.reduce(functools.partial(_extreme_of_two, kind), operands)


def _extreme_of_two(kind: str, a: Size, b: Size) -> Size:
    if not (found := piecewise.in_one_variable(a, b)):
        return bounded(kind, a, b)
    variable, (first, second) = found
    return piecewise.as_size(piecewise.combined(first, second, piecewise.EXTREMES[kind]), variable)


def _settles(kind: str, a: Size, b: Size) -> bool:
    """Whether `a` is known to be the minimum, or the maximum, of the two."""
    return at_most(a, b) if kind == "min" else at_most(b, a)


def _candidates(kind: str, size: Size) -> list[Size]:
    """Sizes of which `size` is the minimum or the maximum: `min(a, b) + c` gives two."""
    match _as_extreme(size):
        case (found, a, b) if found == kind:
            return [*_candidates(kind, a), *_candidates(kind, b)]
    return [size]


def _as_extreme(size: Size) -> tuple[str, Size, Size] | None:
    """A sum with one minimum or maximum in it, as the minimum or maximum of two sums."""
    extremes = [
        (factors[0], scale)
        for factors, scale in terms_of(size).items()
        if len(factors) == 1 and factors[0].operation in _OPPOSITE
    ]
    if len(extremes) != 1 or extremes[0][0].is_long:
        return None
    factor, scale = extremes[0]
    others = plus(size, Dim({(factor,): scale}), -1)
    a, b = (plus(others, operand, scale) for operand in factor.operands)
    return factor.operation if scale > 0 else _OPPOSITE[factor.operation], a, b


def divide(dividend: Size, divisor: Size, as_written: bool = False) -> Size:
    """Floor division, simplified where one term of the divisor's explains the whole quotient."""
    if divisor == 0:
        raise ZeroDivisionError("division by zero")
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    quotient = _partial_quotient(dividend, divisor)
    rest = plus(dividend, times(quotient, divisor), -1)
    if rest == 0:
        return quotient
    if isinstance(divisor, int) and (isinstance(rest, int) or not as_written):
        return plus(quotient, _divide_rest(rest, divisor) if divisor > 0 else -rest // -divisor)
    if as_written:
        return bounded("//", dividend, divisor, is_simplified=False)
    return bounded("//", dividend, divisor)


def _partial_quotient(dividend: Size, divisor: Size) -> Size:
    """The quotient of those terms that the leading term of `divisor` divides."""
    lead, scale = max(terms_of(divisor).items(), key=lambda term: (len(term[0]), term[0]))
    return collect(
        (others, coefficient // scale)
        for factors, coefficient in terms_of(dividend).items()
        if coefficient % scale == 0 and (others := _without(factors, lead)) is not None
    )


def _without(factors: tuple[Factor, ...], unwanted: Iterable[Factor]) -> tuple[Factor, ...] | None:
    """None unless `factors` has them all."""
    others = list(factors)
    for factor in unwanted:
        if factor not in others:
            return None
        others.remove(factor)
    return tuple(others)


def _divide_rest(dividend: Size, divisor: int) -> Size:
    """One form for equal quotients keeps the sizes of strided and padded images short."""
    if isinstance(dividend, int):
        return dividend // divisor
    match _as_extreme(dividend):
        # Inside a clamp, the quotient can join those of earlier layers.
        case (kind, a, b) if isinstance(a, int) or isinstance(b, int):
            return (smaller if kind == "min" else larger)(a // divisor, b // divisor)
    varying = {factors: scale for factors, scale in dividend.terms.items() if factors}
    constant = dividend.terms.get((), 0)
    if max(varying.values()) < 0:
        return -(plus(divisor - 1, dividend, -1) // divisor)
    if (common := math.gcd(divisor, *varying.values())) > 1:
        reduced = collect((factors, scale // common) for factors, scale in dividend.terms.items())
        return reduced // (divisor // common)
    for factors, scale in sorted(varying.items()):
        if scale == len(factors) == 1 and (inner := quotient_by_number(factors[0])):
            others = plus(dividend, Dim({factors: 1}), -1)
            if not factors[0].is_long:
                return plus(inner[0], others, inner[1]) // (inner[1] * divisor)
    whole = constant // divisor
    return plus(whole, bounded("//", plus(dividend, -whole * divisor), divisor))

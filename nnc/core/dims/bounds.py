"""Interval analysis: the bounds of a size, given that no named dimension is negative."""

from __future__ import annotations

import functools
import math
from typing import Any, TypeAlias

from nnc.core.dims.terms import Dim, Factor, Size, linear_terms, new_factor, plus, terms_of, times

Bounds: TypeAlias = tuple[float, float]

# Bounds beyond this are loosened, which keeps their products within a float's range.
_LARGEST = 2**64
# The search budget of one query: how many quotients it expands, and how many minima and maxima it
# splits into cases.
_MAX_QUOTIENTS, _MAX_EXTREMES = 8, 3


def at_most(a: Size, b: Size) -> bool:
    """Returns True if `a ≤ b` is known to hold for every value of the names."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    return bounds(plus(b, a, -1))[0] >= 0


@functools.lru_cache(maxsize=4096)
def bounds(size: Size, quotients: int = _MAX_QUOTIENTS, extremes: int = _MAX_EXTREMES) -> Bounds:
    """Returns a lower and an upper bound, by interval arithmetic and a limited case analysis."""
    found = [_interval(size)]
    linear = sorted(linear_terms(size), key=lambda term: (-len(term[0]), term[0]))
    for factor, scale in linear if sum(map(bool, terms_of(size))) > 1 else ():
        if not factor.operation:
            continue
        if factor.is_long:  # a deep search seldom helps with a factor that is this complex
            quotients, extremes = min(quotients, 2), min(extremes, 1)
        others = plus(size, Dim({(factor,): scale}), -1)
        if factor.operation in ("min", "max") and extremes:
            # Bound the size with each operand in place of the factor, and combine the two cases.
            cases = [
                bounds(plus(others, x, scale), quotients, extremes - 1) for x in factor.operands
            ]
            pick = max if (factor.operation == "max") == (scale > 0) else min
            found.append((pick(low for low, _ in cases), pick(high for _, high in cases)))
            break
        if (quotient := quotient_by_number(factor)) and quotients:
            # Substitute `c*(a//c) = a - remainder`, so that terms can cancel, as in `n - 4*(n//4)`.
            dividend, divisor = quotient
            whole = plus(times(others, divisor), dividend, scale)
            least, most = bounds(whole, quotients - 1, extremes)
            low, high = sorted((0, scale * (divisor - 1)))  # the range of the scaled remainder
            found.append((-_floor(high - least, divisor), _floor(most - low, divisor)))
            break
    return max(low for low, _ in found), min(high for _, high in found)


def quotient_by_number(factor: Factor | None) -> tuple[Size, int] | None:
    """Returns `(a, c)` if the factor is `a//c` for a positive number `c`."""
    match factor:
        case Factor(operation="//", operands=(dividend, int(divisor))) if divisor > 0:
            return dividend, divisor
    return None


def bounded_factor(operation: str, a: Size, b: Size, **attributes: Any) -> Dim:
    """Returns `operation(a, b)` as a new factor, unsimplified, with its bounds recorded."""
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    match operation:
        case "min":
            low, high = min(a_low, b_low), min(a_high, b_high)
        case "max":
            low, high = max(a_low, b_low), max(a_high, b_high)
        case "broadcast" | "or":
            low, high = min(a_low, b_low), max(a_high, b_high)
        case "//" if isinstance(b, int) and b > 0:
            low, high = _floor(a_low, b), _floor(a_high, b)
        case _:
            low, high = 0 if a_low >= 0 and b_low >= 0 else -math.inf, math.inf
    return new_factor(operation, (a, b), bounds=_loosen(low, high), **attributes)


def _interval(size: Size) -> Bounds:
    """Bounds a size by plain interval arithmetic, which treats its terms as independent."""
    low: float = 0
    high: float = 0
    for factors, coefficient in terms_of(size).items():
        ends: Bounds = (coefficient, coefficient)
        for factor in factors:
            corners = [a and b and a * b for a in ends for b in factor.bounds]
            ends = _loosen(min(corners), max(corners))
        low, high = low + ends[0], high + ends[1]
    return low, high


def _loosen(low: float, high: float) -> Bounds:
    return (
        -math.inf if low < -_LARGEST else min(low, _LARGEST),
        math.inf if high > _LARGEST else max(high, -_LARGEST),
    )


def _floor(bound: float, divisor: int) -> float:
    return bound if abs(bound) == math.inf else bound // divisor

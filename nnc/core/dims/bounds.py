"""The least and the most that a size can be, given that no name is below 0."""

from __future__ import annotations

import functools
import math
from typing import Any, TypeAlias

from nnc.core.dims.terms import Dim, Factor, Size, applied, plus, terms_of, times

Bounds: TypeAlias = tuple[float, float]

# A looser bound is still true, and this keeps products of bounds within a float's range.
_LARGEST = 2**64
# How many quotients are put in, and how many minima and maxima are taken apart, for one question.
_QUOTIENTS, _EXTREMES = 8, 3


def at_most(a: Size, b: Size) -> bool:
    """Whether `a ≤ b` is known to hold, whatever sizes the names stand for."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    return bounds(plus(b, a, -1))[0] >= 0


@functools.lru_cache(maxsize=4096)
def bounds(size: Size, quotients: int = _QUOTIENTS, extremes: int = _EXTREMES) -> Bounds:
    terms = terms_of(size)
    found = [_interval(size)]
    lone = sorted(
        ((factors[0], scale) for factors, scale in terms.items() if len(factors) == 1),
        key=lambda term: (-len(term[0]), term[0]),
    )
    for factor, scale in lone if sum(map(bool, terms)) > 1 else ():
        if not factor.operation:
            continue
        if factor.is_long:  # what has not simplified so far seldom repays a deep search
            quotients, extremes = min(quotients, 2), min(extremes, 1)
        others = plus(size, Dim({(factor,): scale}), -1)
        if factor.operation in ("min", "max") and extremes:
            # The size is the lesser or the greater of what it is with either operand.
            cases = [
                bounds(plus(others, x, scale), quotients, extremes - 1) for x in factor.operands
            ]
            pick = max if (factor.operation == "max") == (scale > 0) else min
            found.append((pick(low for low, _ in cases), pick(high for _, high in cases)))
            break
        if (quotient := quotient_by_number(factor)) and quotients:
            # With `c*(a//c) = a - rest` put in, terms may cancel, as they do in `n - 4*(n//4)`.
            dividend, divisor = quotient
            whole = plus(times(others, divisor), dividend, scale)
            least, most = bounds(whole, quotients - 1, extremes)
            rests = (0, scale * (divisor - 1))
            found.append((-_floor(max(rests) - least, divisor), _floor(most - min(rests), divisor)))
            break
    return max(low for low, _ in found), min(high for _, high in found)


def quotient_by_number(factor: Factor | None) -> tuple[Size, int] | None:
    """The `a` and `c` of `a//c`, for a number `c` above 0."""
    match factor:
        case Factor(operation="//", operands=(dividend, int(divisor))) if divisor > 0:
            return dividend, divisor
    return None


def bounded(operation: str, a: Size, b: Size, **facts: Any) -> Dim:
    """`operation` on two sizes, as a factor that knows its bounds."""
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
    return applied(operation, (a, b), bounds=_loosened(low, high), **facts)


def _interval(size: Size) -> Bounds:
    low: float = 0
    high: float = 0
    for factors, coefficient in terms_of(size).items():
        ends: Bounds = (coefficient, coefficient)
        for factor in factors:
            corners = [a and b and a * b for a in ends for b in factor.bounds]
            ends = _loosened(min(corners), max(corners))
        low, high = low + ends[0], high + ends[1]
    return low, high


def _loosened(low: float, high: float) -> Bounds:
    return (
        -math.inf if low < -_LARGEST else min(low, _LARGEST),
        math.inf if high > _LARGEST else max(high, -_LARGEST),
    )


def _floor(bound: float, divisor: int) -> float:
    return bound if abs(bound) == math.inf else bound // divisor

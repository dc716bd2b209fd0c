"""Element-wise functions. Operands broadcast and promote as they do for operators."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnc import cmd
from nnc.commands.elementwise import range_of
from nnc.commands.framework.base import Command
from nnc.commands.framework.parameters import between, checked, integer
from nnc.core.dtypes import DType
from nnc.expressions import operators
from nnc.expressions.dispatch import apply
from nnc.expressions.promotion import NUMBERS, convert, promote, result_type
from nnc.expressions.signatures import Input, R, floating, operand, public


def _pair(a: object, b: object) -> list[Any]:
    """Converts all but numbers to operands, so that a bad one is an error, not NotImplemented."""
    return [x if isinstance(x, NUMBERS) else operand(x, a, b) for x in (a, b)]


def _truths(*operands: object) -> list[Any]:
    return convert(operands, DType.BOOL)


def _in_float64(function: Callable[[Any], Any], x: object) -> Any:
    """Computes in float64, so that narrower results are rounded only once."""
    value = floating(x)
    return function(value.astype(DType.FLOAT64, copy=False)).astype(value.dtype, copy=False)


def _rounded(command: Command, x: object) -> Any:
    value = operand(x)
    return apply(command, value) if value.dtype.is_float else operators.positive(value)


@public
def abs(x: Input[R], /) -> R:  # noqa: A001
    """The absolute value."""
    return operators.absolute(operand(x))


@public
def negative(x: Input[R], /) -> R:
    """`-x`."""
    return operators.negative(operand(x))


@public
def positive(x: Input[R], /) -> R:
    """`+x`, which for a tensor is a copy."""
    return operators.positive(operand(x))


@public
def sign(x: Input[R], /) -> R:
    """-1, 0 or 1, and NaN for NaN."""
    return apply(cmd.sign(), operand(x))


@public
def square(x: Input[R], /) -> R:
    """`x * x`."""
    return operators.power(operand(x), 2)


@public
def reciprocal(x: Input[R], /) -> R:
    """`1 / x`."""
    return apply(cmd.reciprocal(), floating(x))


@public
def sqrt(x: Input[R], /) -> R:
    """The square root, which is NaN below 0."""
    return apply(cmd.ewsqrt(), floating(x))


@public
def exp(x: Input[R], /) -> R:
    """The exponential."""
    return apply(cmd.ewexp(), floating(x))


@public
def log(x: Input[R], /) -> R:
    """The natural logarithm."""
    return apply(cmd.ewlog(), floating(x))


@public
def log2(x: Input[R], /) -> R:
    """The logarithm to the base 2."""
    return _in_float64(lambda x: log(x) / math.log(2), x)


@public
def log10(x: Input[R], /) -> R:
    """The logarithm to the base 10."""
    return _in_float64(lambda x: log(x) / math.log(10), x)


@public
def log1p(x: Input[R], /) -> R:
    """`log(1 + x)`, which stays accurate for a small `x`."""
    return apply(cmd.log1p(), floating(x))


@public
def expm1(x: Input[R], /) -> R:
    """`exp(x) - 1`, which stays accurate for a small `x`."""
    return apply(cmd.expm1(), floating(x))


@public
def erf(x: Input[R], /) -> R:
    """The error function."""
    return apply(cmd.erf(), floating(x))


@public
def sigmoid(x: Input[R], /) -> R:
    """`1 / (1 + exp(-x))`."""
    return apply(cmd.sigmoid(), floating(x))


@public
def isnan(x: Input[R], /) -> R:
    """True where `x` is NaN."""
    return apply(cmd.isnan(), floating(x))


@public
def isinf(x: Input[R], /) -> R:
    """True where `x` is infinite."""
    return apply(cmd.isinf(), floating(x))


@public
def isfinite(x: Input[R], /) -> R:
    """True where `x` is neither infinite nor NaN."""
    return abs(floating(x)) < np.inf


@public
def floor(x: Input[R], /) -> R:
    """Rounds down. Integers keep their dtype."""
    return _rounded(cmd.floor(), x)


@public
def ceil(x: Input[R], /) -> R:
    """Rounds up. Integers keep their dtype."""
    return _rounded(cmd.ceil(), x)


@public
def trunc(x: Input[R], /) -> R:
    """Rounds toward 0. Integers keep their dtype."""
    value = operand(x)
    return where(value < 0, ceil(value), floor(value))


@public
def round(x: Input[R], /, decimals: int = 0) -> R:  # noqa: A001
    """Rounds to a number of decimal places, and to the even neighbour at a tie."""
    value, places = operand(x), checked("decimals", decimals, between(-308, 308, integer))
    if places == 0 or (places > 0 and not value.dtype.is_float):
        return _rounded(cmd.round(), value)
    # A float16 would soon overflow when it is scaled, and a float32 cannot hold every int32.
    is_wide = value.dtype is DType.FLOAT64 or not value.dtype.is_float or places**2 > 38**2
    wide = value.astype(DType.FLOAT64 if is_wide else DType.FLOAT32, copy=False)
    if places > 0:
        result = apply(cmd.round(), wide * 10.0**places) / 10.0**places
    else:
        result = apply(cmd.round(), wide / 10.0**-places) * 10.0**-places
    return result.astype(value.dtype, copy=False)


@public
def add(a: Input[R], b: Input[R], /) -> R:
    """`a + b`."""
    return operators.add(*_pair(a, b))


@public
def subtract(a: Input[R], b: Input[R], /) -> R:
    """`a - b`."""
    return operators.subtract(*_pair(a, b))


@public
def multiply(a: Input[R], b: Input[R], /) -> R:
    """`a * b`."""
    return operators.multiply(*_pair(a, b))


@public
def divide(a: Input[R], b: Input[R], /) -> R:
    """`a / b`. Integers give float32."""
    return operators.divide(*_pair(a, b))


@public
def floor_divide(a: Input[R], b: Input[R], /) -> R:
    """`a // b`."""
    return operators.floor_divide(*_pair(a, b))


@public
def remainder(a: Input[R], b: Input[R], /) -> R:
    """`a % b`, which has the sign of `b`."""
    return operators.remainder(*_pair(a, b))


@public
def pow(a: Input[R], b: Input[R], /) -> R:  # noqa: A001
    """`a ** b`."""
    return operators.power(*_pair(a, b))


@public
def fmod(a: Input[R], b: Input[R], /) -> R:
    """The remainder of `a / b` that has the sign of `a`."""
    return apply(cmd.mod(fmod=True), *promote(a, b))


@public
def maximum(a: Input[R], b: Input[R], /) -> R:
    """The larger of `a` and `b`, or NaN if either is."""
    return apply(cmd.max(), *promote(a, b))


@public
def minimum(a: Input[R], b: Input[R], /) -> R:
    """The smaller of `a` and `b`, or NaN if either is."""
    return apply(cmd.min(), *promote(a, b))


@public
def equal(a: Input[R], b: Input[R], /) -> R:
    """`a == b`."""
    return operators.compare(cmd.equal(), a, b)


@public
def not_equal(a: Input[R], b: Input[R], /) -> R:
    """`a != b`."""
    return operators.compare(cmd.not_equal(), a, b)


@public
def less(a: Input[R], b: Input[R], /) -> R:
    """`a < b`."""
    return operators.compare(cmd.less(), a, b)


@public
def less_equal(a: Input[R], b: Input[R], /) -> R:
    """`a <= b`."""
    return operators.compare(cmd.less_equal(), a, b)


@public
def greater(a: Input[R], b: Input[R], /) -> R:
    """`a > b`."""
    return operators.compare(cmd.greater(), a, b)


@public
def greater_equal(a: Input[R], b: Input[R], /) -> R:
    """`a >= b`."""
    return operators.compare(cmd.greater_equal(), a, b)


@public
def logical_and(a: Input[R], b: Input[R], /) -> R:
    """True where both are nonzero."""
    return apply(cmd.logical_and(), *_truths(a, b))


@public
def logical_or(a: Input[R], b: Input[R], /) -> R:
    """True where at least one is nonzero."""
    return apply(cmd.logical_or(), *_truths(a, b))


@public
def logical_xor(a: Input[R], b: Input[R], /) -> R:
    """True where exactly one is nonzero."""
    return apply(cmd.logical_xor(), *_truths(a, b))


@public
def logical_not(x: Input[R], /) -> R:
    """True where `x` is zero."""
    return apply(cmd.logical_not(), *_truths(x))


@public
def bitwise_and(a: Input[R], b: Input[R], /) -> R:
    """`a & b`."""
    return operators.and_(*_pair(a, b))


@public
def bitwise_or(a: Input[R], b: Input[R], /) -> R:
    """`a | b`."""
    return operators.or_(*_pair(a, b))


@public
def bitwise_xor(a: Input[R], b: Input[R], /) -> R:
    """`a ^ b`."""
    return operators.xor(*_pair(a, b))


@public
def bitwise_left_shift(a: Input[R], b: Input[R], /) -> R:
    """`a << b`."""
    return operators.left_shift(*_pair(a, b))


@public
def bitwise_right_shift(a: Input[R], b: Input[R], /) -> R:
    """`a >> b`."""
    return operators.right_shift(*_pair(a, b))


@public
def bitwise_invert(x: Input[R], /) -> R:
    """`~x`."""
    return operators.invert(operand(x))


@public
def where(condition: Input[R], a: Input[R], b: Input[R], /) -> R:
    """`a` where `condition` is nonzero, and else `b`."""
    (chosen,) = convert([condition], DType.BOOL, beside=(a, b))
    return apply(cmd.where(), chosen, *convert((a, b), result_type(a, b), beside=[chosen]))


@public
def clip(x: Input[R], /, min: Input[R] | None = None, max: Input[R] | None = None) -> R:  # noqa: A002
    """Limits `x` to `[min, max]`. A bound may be None, and `max` wins if it is below `min`."""
    value, bounds = operand(x, min, max), [bound for bound in (min, max) if bound is not None]
    if not bounds:
        return operators.positive(value)
    dtype = result_type(value, *bounds)
    value = value.astype(dtype, copy=False)
    if all(isinstance(bound, int | float | np.number) for bound in bounds):
        least, most = range_of(dtype)
        low: Any = least if min is None else min
        high: Any = most if max is None else max
        if low <= high and low <= most and least <= high:
            return apply(cmd.clamp(low, high), value)
    raised: Any = value if min is None else maximum(value, min)
    return raised if max is None else minimum(raised, max)


@public
def detach(x: Input[R], /) -> R:
    """A copy of `x` through which no gradient flows. An optimised plan does without the copy."""
    return apply(cmd.detach(), operand(x))


absolute, mod, power = abs, remainder, pow
bitwise_not = invert = bitwise_invert
left_shift, right_shift = bitwise_left_shift, bitwise_right_shift

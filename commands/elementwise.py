"""Element-wise arithmetic, and the base classes of all element-wise commands.

Inputs broadcast as in NumPy. Activation functions, trigonometry, logic and bitwise commands have
modules of their own.
"""

from __future__ import annotations

import math
from typing import Annotated, Any, ClassVar

import numpy as np

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, ShapeKeeping
from nnc.commands.framework.parameters import Flag, Number, number, optional
from nnc.commands.framework.registry import register
from nnc.core import dims
from nnc.core.dtypes import EVERY_DTYPE, INTEGERS, NUMBERS, DType
from nnc.core.errors import ParameterError, ShapeError
from nnc.core.shapes import Spec, format_shape

__all__ = [
    "abs",
    "add",
    "ceil",
    "clamp",
    "cmul",
    "erf",
    "ewdiv",
    "ewexp",
    "ewlog",
    "ewprod",
    "ewsqrt",
    "ewsum",
    "expm1",
    "floor",
    "log1p",
    "masked_fill",
    "max",
    "min",
    "mod",
    "mul",
    "neg",
    "pow",
    "reciprocal",
    "round",
    "scalar_mul",
    "sign",
    "sub",
    "trunc_div",
]


class Elementwise(Forward):
    broadcasts = True

    def infer(self, **operands: Spec | None) -> Spec:
        given = {name: spec for name, spec in operands.items() if spec}
        dtype = rules.common_dtype(self.accepted_dtypes, **given)
        if not dtype.is_float:
            self.check_integer_data(dtype)
        return Spec(rules.broadcast_shape(**given), dtype)

    def check_integer_data(self, dtype: DType) -> None:
        """Refuses parameters that cannot be applied to integer or bool data."""
        rules.require_whole(dtype, **self.params)


class Unary(Elementwise, ShapeKeeping):
    in_place = "y=x, dx=dy"


class Binary(Elementwise):
    inputs = "a, b"
    in_place = "y=a, y=b"
    backward_reads: ClassVar[str | None] = "dy, a, b"


class Variadic(Elementwise):
    inputs = "x..."
    in_place = "y=x"
    accepted_dtypes = NUMBERS

    def infer(self, **operands: Any) -> Spec:
        return super().infer(**{f"x[{index}]": x for index, x in enumerate(operands["x"])})


@register
class add(Binary):
    """`y = alpha·a + beta·b`. Integer data needs whole factors."""

    alpha: Number = 1
    beta: Number = 1
    accepted_dtypes = NUMBERS
    backward_reads = "dy"


@register
class mul(Binary):
    """`y = alpha·a·b`. Integer data needs a whole factor."""

    alpha: Number = 1
    accepted_dtypes = NUMBERS


@register
class scalar_mul(Unary):
    """`y = alpha·x`. Integer data needs a whole factor."""

    alpha: Number
    accepted_dtypes = NUMBERS
    backward_reads = "dy"


@register
class cmul(Binary):
    """The complex product. The last axis alternates real and imaginary parts."""

    def infer(self, **operands: Any) -> Spec:
        a, b = operands["a"].shape, operands["b"].shape
        if not (a and b) or dims.differ(a[-1], b[-1]) or dims.differ(a[-1], a[-1] // 2 * 2):
            raise ShapeError(
                "a and b must end in one axis of even length, "
                f"found {format_shape(a)} and {format_shape(b)}"
            )
        return super().infer(**operands)


@register
class ewsum(Variadic):
    """The sum of one or more tensors.

    If the backward is given no outputs, it takes every input after `dy` as a term, so do not pass
    it `y`.
    """

    backward_reads = "dy"


@register
class ewprod(Variadic):
    """The product of one or more tensors. The gradient is correct where a factor is 0, too.

    If the backward is given no outputs, it takes every input after `dy` as a factor, so do not pass
    it `y`.
    """

    backward_reads = "dy, x..."


@register
class ewdiv(Binary):
    """`y = a/b`, or `1/b` without `a`."""

    inputs = "a?, b"
    backward_reads = "dy, b, y"


@register
class ewexp(Unary):
    """The exponential."""

    backward_reads = "dy, y"


@register
class ewsqrt(Unary):
    """The square root, which is NaN below 0."""

    backward_reads = "dy, y"


@register
class ewlog(Unary):
    """The natural logarithm, which is `-inf` at 0 and NaN below."""

    backward_reads = "dy, x"


@register
class expm1(Unary):
    """`exp(x) - 1`, which stays accurate for a small `x`."""

    backward_reads = "dy, x"


@register
class log1p(Unary):
    """`log(1 + x)`, which stays accurate for a small `x`."""

    backward_reads = "dy, x"


@register
class min(Binary):  # noqa: A001
    """The smaller of `a` and `b`, or NaN if either is. At a tie, each gets half of the gradient."""

    accepted_dtypes = EVERY_DTYPE


@register
class max(Binary):  # noqa: A001
    """The larger of `a` and `b`, or NaN if either is. At a tie, each gets half of the gradient."""

    accepted_dtypes = EVERY_DTYPE


@register
class clamp(Unary):
    """Limits `x` to `[min, max]`.

    One bound may be left out. The gradient is 0 outside the range.
    """

    min: Annotated[float | None, optional(number)] = None
    max: Annotated[float | None, optional(number)] = None
    accepted_dtypes = EVERY_DTYPE
    backward_reads = "dy, x"

    def bounds(self, dtype: DType) -> tuple[float, float]:
        """Returns both bounds.

        One that is absent or too wide becomes the end of the dtype's range.
        """
        lowest, highest = range_of(dtype)
        return (
            lowest if self.min is None or self.min < lowest else self.min,
            highest if self.max is None or self.max > highest else self.max,
        )

    def check_parameters(self) -> None:
        if self.min is None and self.max is None:
            raise ParameterError("at least one of min and max is required")
        low, high = self.bounds(DType.FLOAT64)
        if not low <= high:
            raise ParameterError(f"min must be at most max, found {low} and {high}")

    def check_integer_data(self, dtype: DType) -> None:
        low, high = self.bounds(dtype)
        rules.require_whole(dtype, min=low, max=high)
        if low > high:
            raise ParameterError(f"no {dtype} lies between min {self.min} and max {self.max}")


def range_of(dtype: DType) -> tuple[float, float]:
    if dtype.is_float:
        return -math.inf, math.inf
    return (0, 1) if dtype is DType.BOOL else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)


@register
class masked_fill(Unary):
    """Replaces `x` by `value` where `mask` is nonzero, or, given `equals`, where it equals that.

    `mask` may have any dtype, and broadcasts to `x`. For a float mask, `equals` is first rounded to
    the mask's dtype.
    """

    value: Number = 0
    equals: Annotated[float | None, optional(number)] = None
    inputs = "x, mask"
    accepted_dtypes = EVERY_DTYPE
    backward_reads = "dy, mask"
    no_gradient = "mask"

    def infer(self, **operands: Any) -> Spec:
        rules.require_broadcast("mask", operands["mask"], operands["x"])
        return super().infer(x=operands["x"])

    def sought(self, dtype: DType) -> float | None:
        """Returns `equals` rounded to `dtype`, or None if no value of that dtype can match it."""
        value = self.equals
        if value is None or math.isnan(value):
            return None
        if not dtype.is_float:
            lowest, highest = range_of(dtype)
            return int(value) if lowest <= value <= highest and value == int(value) else None
        with np.errstate(over="ignore"):
            rounded = float(np.array(float(value)).astype(dtype.numpy))
        is_lost = math.isinf(rounded) != math.isinf(value) or (rounded == 0) != (value == 0)
        return None if is_lost else rounded

    def check_integer_data(self, dtype: DType) -> None:
        rules.require_representable(dtype, "value", self.value)


class Stepwise(Unary):
    """A function whose gradient is 0."""

    backward_reads = "dy"


@register
class abs(Unary):  # noqa: A001
    """The absolute value. Its gradient is 0 at 0."""

    accepted_dtypes = NUMBERS
    backward_reads = "dy, x"


@register
class neg(Unary):
    """`y = -x`."""

    accepted_dtypes = NUMBERS
    backward_reads = "dy"


@register
class sign(Stepwise):
    """-1, 0 or 1, and NaN for NaN. The gradient is 0."""

    accepted_dtypes = NUMBERS


@register
class reciprocal(Unary):
    """`y = 1/x`."""

    backward_reads = "dy, y"


@register
class floor(Stepwise):
    """Rounds down. The gradient is 0."""


@register
class ceil(Stepwise):
    """Rounds up. The gradient is 0."""


@register
class round(Stepwise):  # noqa: A001
    """Rounds to the nearest whole number, and to the even one at a tie. The gradient is 0."""


@register
class erf(Unary):
    """The error function."""

    backward_reads = "dy, x"


@register
class sub(Binary):
    """`y = a - b`."""

    accepted_dtypes = NUMBERS
    backward_reads = "dy"


@register
class pow(Binary):  # noqa: A001
    """`a` to the power `b`, with the special cases of C's `pow`.

    Integers wrap around, and their negative powers are 0 unless `a` is 1 or -1.
    """

    accepted_dtypes = NUMBERS


@register
class mod(Binary):
    """The remainder of `a/b`. It has the sign of `b`, or with `fmod` the sign of `a`.

    A divisor of 0 gives NaN, or 0 for integers.
    """

    fmod: Flag = False
    accepted_dtypes = NUMBERS


@register
class trunc_div(Binary):
    """The quotient of integers, rounded toward 0. A divisor of 0 gives 0."""

    accepted_dtypes = INTEGERS
    backward_reads = None

"""Reductions and scans.

For a reduction, `axis=None` means every axis, and `keepdims` leaves the reduced axes at size 1.
"""

from __future__ import annotations

from typing import ClassVar

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, ShapeKeeping
from nnc.commands.framework.parameters import Axes, Axis, Flag, NonNegative
from nnc.commands.framework.registry import register
from nnc.core import shapes
from nnc.core.dtypes import EVERY_DTYPE, NUMBERS, DType
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, format_shape

__all__ = [
    "argmax",
    "argmin",
    "cumprod",
    "cumsum",
    "logcumsumexp",
    "reduce_isnan",
    "reduce_logsumexp",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_norm1",
    "reduce_norm2",
    "reduce_prod",
    "reduce_std",
    "reduce_sum",
    "reduce_var",
]


class Reduction(Forward):
    axis: Axes = None
    keepdims: Flag = True
    result_dtype: ClassVar[DType | None] = None
    needs_elements: ClassVar[bool] = False

    def axes(self, rank: int) -> tuple[int, ...]:
        """Returns the reduced axes, in increasing order."""
        chosen = range(rank) if self.axis is None else shapes.listed(self.axis)
        return tuple(sorted(shapes.axes_of(chosen, rank)))

    def infer(self, x: Spec) -> Spec:
        dtype, axes = rules.common_dtype(self.accepted_dtypes, x=x), self.axes(x.rank)
        if self.needs_elements and any(x.shape[axis] == 0 for axis in axes):
            raise ShapeError(
                f"x {format_shape(x.shape)} has nothing to choose from on axes {format_shape(axes)}"
            )
        shape = tuple(
            1 if axis in axes else size
            for axis, size in enumerate(x.shape)
            if self.keepdims or axis not in axes
        )
        return Spec(shape, self.result_dtype or dtype)


class Extreme(Reduction):
    accepted_dtypes = EVERY_DTYPE
    needs_elements = True


class VarianceBase(Reduction):
    correction: NonNegative = 1


class ExtremePosition(Extreme):
    result_dtype = DType.INT64
    axis: Axis


@register
class reduce_sum(Reduction):
    """The sum. It accumulates in a wider type or pairwise, to keep rounding errors small."""

    accepted_dtypes = NUMBERS
    backward_reads = "dy"


@register
class reduce_mean(Reduction):
    """The mean. The mean of no elements is NaN."""

    backward_reads = "dy"


@register
class reduce_max(Extreme):
    """The largest value, or NaN if there is one. Tied extremes share the gradient equally."""

    backward_reads = "dy, x, y"


@register
class reduce_min(Extreme):
    """The smallest value, or NaN if there is one. Tied extremes share the gradient equally."""

    backward_reads = "dy, x, y"


@register
class reduce_norm1(Reduction):
    """`Σ|x|`. The gradient is 0 at `x = 0`."""

    backward_reads = "dy, x"


@register
class reduce_norm2(Reduction):
    """`√Σx²`, even where the squares would overflow. The gradient is 0 where `y = 0`."""

    backward_reads = "dy, x, y"


@register
class reduce_prod(Reduction):
    """The product. The gradient is correct when `x` holds zeros, too."""

    accepted_dtypes = NUMBERS
    backward_reads = "dy, x"


@register
class reduce_var(VarianceBase):
    """The variance, `Σ(x - mean)² / max(n - correction, 0)`."""

    backward_reads = "dy, x"


@register
class reduce_std(VarianceBase):
    """The standard deviation, which is the square root of `reduce_var`.

    The gradient is 0 where `y = 0`.
    """

    backward_reads = "dy, x, y"


@register
class reduce_logsumexp(Reduction):
    """`log Σexp(x)`, even where the exponentials would overflow. For no elements it is `-inf`."""

    backward_reads = "dy, x"
    flops_per_element = 4


@register
class reduce_isnan(Reduction):
    """Gives int32 1 if any of the reduced values is NaN, else 0."""

    result_dtype = DType.INT32


@register
class argmax(ExtremePosition):
    """The int64 index of the first maximum along one axis. NaN counts as the maximum."""


@register
class argmin(ExtremePosition):
    """The int64 index of the first minimum along one axis. NaN counts as the minimum."""


class Scan(ShapeKeeping):
    axis: Axis
    exclusive: Flag = False
    reverse: Flag = False

    def infer(self, x: Spec) -> Spec:
        shapes.axis_of(self.axis, x.rank)
        return Spec(x.shape, rules.common_dtype(self.accepted_dtypes, x=x))


@register
class cumsum(Scan):
    """Cumulative sums along `axis`, from its end if `reverse`. They accumulate in 64 bits.

    With `exclusive`, each sum leaves out its own element.
    """

    in_place = "y=x, dx=dy"
    backward_reads = "dy"
    accepted_dtypes = NUMBERS


@register
class cumprod(Scan):
    """Cumulative products, with the parameters of `cumsum`. They accumulate in 64 bits.

    The gradient is correct where a factor is 0, too.
    """

    backward_reads = "dy, x"
    accepted_dtypes = NUMBERS


@register
class logcumsumexp(Scan):
    """`log(cumsum(exp(x)))`, even where the exponentials would overflow.

    It has the parameters of `cumsum`. An element of `-inf` adds nothing, and its gradient is 0.
    """

    backward_reads = "dy, x"

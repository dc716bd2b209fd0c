"""Softmax, and batch, layer, RMS, group and local response normalisation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.parameters import (
    Axis,
    Count,
    Finite,
    Fraction,
    Mode,
    NonNegative,
    integer,
    one_or_list,
)
from nnc.commands.framework.registry import register
from nnc.core import dims, shapes
from nnc.core.dtypes import DType
from nnc.core.errors import DTypeError, OperandError, ParameterError, ShapeError
from nnc.core.shapes import Shape, Spec, format_shape

__all__ = ["batch_norm", "group_norm", "layer_norm", "log_softmax", "lrn", "rmsnorm", "softmax"]


class SoftmaxBase(Forward):
    axis: Axis = -1
    backward_reads = "dy, y"
    in_place = "y=x, dx=dy"
    flops_per_element = 5

    def infer(self, x: Spec) -> Spec:
        shapes.axis_of(self.axis, x.rank)
        return Spec(x.shape, rules.common_dtype(x=x))

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        y: Spec = known["y"]
        return y


@register
class softmax(SoftmaxBase):
    """`exp(x) / Σexp(x)` along one axis. It does not overflow, and `-inf` gives 0."""


@register
class log_softmax(SoftmaxBase):
    """`x - log Σexp(x)` along one axis. It stays accurate where `softmax` would round to 0 or 1.

    As in `softmax`, a NaN or `+inf` makes its whole row NaN.
    """


@register
class lrn(Forward):
    """`x / (bias + alpha/size · Σx²)^beta`, with the sum over `size` channels along axis 1.

    This is local response normalisation. The window covers `(size - 1) // 2` channels before each
    channel and `size // 2` after it, and stops at the first and last channel.
    """

    size: Count
    alpha: Finite = 1e-4
    beta: Finite = 0.75
    bias: Finite = 1
    backward_reads = "dy, x"

    def reach(self, channels: int) -> tuple[int, int]:
        """Returns how many channels the window covers before and after its own."""
        return min((self.size - 1) // 2, channels), min(self.size // 2, channels)

    def infer(self, x: Spec) -> Spec:
        shapes.axis_of(1, x.rank)
        return Spec(x.shape, rules.common_dtype(x=x))


def _check_dtypes(x: Spec, **parameters: Spec | None) -> None:
    """Checks dtypes.

    With 16-bit data, parameters and statistics may be float32 (mixed precision).
    """
    if rules.common_dtype(x=x).itemsize >= 4:
        rules.common_dtype(x=x, **parameters)
        return
    for name, spec in parameters.items():
        if spec and spec.dtype not in (x.dtype, DType.FLOAT32):
            raise DTypeError(f"{name} must be {x.dtype} like x, or float32, found {spec.dtype}")


@register
class batch_norm(Forward):
    """`(x - mean) / √(var + epsilon) · scale + bias` for each channel along `axis`.

    Outside training it uses the given `mean` and `var`, and copies them to `new_mean` and
    `new_var`. In training it uses the statistics of the batch. It then moves the running `mean` and
    `var` towards those by `momentum`, using the unbiased variance. `training=None` means outside
    training.

    With a 16-bit `x`, each of the other inputs may be float32. That input's new value and gradient
    are then float32 too, and are never rounded to 16 bits.
    """

    training: Mode = None
    momentum: Fraction = 0.1
    axis: Axis = 1
    epsilon: NonNegative = 1e-5
    inputs = "x, scale?, bias?, mean?, var?"
    outputs = "y, new_mean?, new_var?"
    backward_reads = "dy, x, scale?, mean?, var?"
    no_gradient = "mean, var, new_mean, new_var"
    in_place = "y=x, new_mean=mean, new_var=var, dx=dy"
    flops_per_element = 3

    def infer(self, x: Spec, **per_channel: Spec | None) -> Specs:
        _check_dtypes(x, **per_channel)
        axis = shapes.axis_of(self.axis, x.rank)
        for name, spec in per_channel.items():
            rules.require_shape(name, spec, (x.shape[axis],))
        mean, var = per_channel["mean"], per_channel["var"]
        if not self.training and not (mean and var):
            raise OperandError("mean and var are required outside training")
        if self.training and dims.product(x.shape[:axis] + x.shape[axis + 1 :]) < 2:
            raise ShapeError(
                f"training needs two values per channel, found x {format_shape(x.shape)}"
            )
        return x, mean, var

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        for old in ("mean", "var"):
            if known[f"new_{old}"] and not known[old]:
                raise OperandError(f"new_{old} needs the operand {old}")

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        x: Spec = known["x"]
        return Spec((x.shape[shapes.axis_of(self.axis, x.rank)],), (known["scale"] or x).dtype)

    def ignored_by_backward(self) -> tuple[str, ...]:
        return ("mean", "var") if self.training else ()


class Grouping(NamedTuple):
    """Describes the elements that share their statistics, as axes of `x` reshaped to `shape`."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    """The axes that the statistics are taken over, in rising order."""
    scaled: tuple[int, ...]
    """The axes along which `scale` and `bias` vary."""
    channel_axis: int | None = None
    """If `scale` and `bias` vary along only one of `axes`, as in group norm, that axis."""

    @property
    def statistics_shape(self) -> list[int]:
        return [1 if axis in self.axes else size for axis, size in enumerate(self.shape)]

    @property
    def scale_shape(self) -> list[int]:
        return [size if axis in self.scaled else 1 for axis, size in enumerate(self.shape)]


class Norm(Forward):
    """A norm without running statistics: each sample is normalised by its own."""

    inputs = "x, scale?, bias?"
    backward_reads = "dy, x, scale?"
    in_place = "y=x, dx=dy"
    flops_per_element = 7
    centres: ClassVar[bool] = True
    """True if the mean is subtracted."""

    def scale_shape(self, shape: Shape) -> Shape:
        """Checks the shape of `x`, and returns the shape of `scale` and `bias`."""
        raise NotImplementedError

    def grouping(self, shape: tuple[int, ...]) -> Grouping:
        raise NotImplementedError

    def infer(self, x: Spec, **affine: Spec | None) -> Spec:
        _check_dtypes(x, **affine)
        for name, spec in affine.items():
            rules.require_shape(name, spec, self.scale_shape(x.shape))
        return x

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        x: Spec = known["x"]
        return Spec(self.scale_shape(x.shape), (known["scale"] or x).dtype)


class NormOverAxes(Norm):
    axis: Annotated[int | Sequence[int], one_or_list(integer)] = -1
    epsilon: NonNegative = 1e-5

    def axes(self, rank: int) -> tuple[int, ...]:
        return tuple(sorted(shapes.axes_of(shapes.listed(self.axis), rank)))

    def scale_shape(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.axes(len(shape)))

    def grouping(self, shape: tuple[int, ...]) -> Grouping:
        return Grouping(shape, self.axes(len(shape)), self.axes(len(shape)))


@register
class layer_norm(NormOverAxes):
    """`(x - mean) / √(var + epsilon) · scale + bias`, with statistics over `axis`, one or a list.

    `scale` and `bias` have the sizes of those axes, in the order that they have in `x`. With a
    16-bit `x` they may be float32, and then their gradients are float32 too.
    """


@register
class rmsnorm(NormOverAxes):
    """`x / √(mean(x²) + epsilon) · scale`, with `axis` and `scale` as in `layer_norm`."""

    inputs = "x, scale?"
    centres = False


@register
class group_norm(Norm):
    """`(x - mean) / √(var + epsilon) · scale + bias`, for each sample and group of channels.

    Samples lie along the first axis and channels along `axis`. `scale` and `bias` are per channel,
    and may be float32 under a 16-bit `x`.
    """

    groups: Count
    axis: Axis = 1
    epsilon: NonNegative = 1e-5

    def scale_shape(self, shape: Shape) -> Shape:
        axis = shapes.axis_of(self.axis, len(shape))
        if axis == 0:
            raise ParameterError(
                f"axis {self.axis} holds the samples of x {format_shape(shape)}", "axis"
            )
        channels = shape[axis]
        if dims.differ(channels, channels // self.groups * self.groups):
            raise ShapeError(f"{self.groups} groups do not divide the {channels} channels of x")
        return (channels,)

    def grouping(self, shape: tuple[int, ...]) -> Grouping:
        axis = self.axis % len(shape)
        split = (*shape[:axis], self.groups, shape[axis] // self.groups, *shape[axis + 1 :])
        others = tuple(other for other in range(1, len(split)) if other != axis)
        return Grouping(split, others, (axis, axis + 1), axis + 1)

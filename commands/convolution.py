"""Convolutions over 1 to 3 spatial axes.

`layout="nchw"` means [N, C, *spatial] and `"nhwc"` [N, *spatial, C], for filters too. `padding`
is a number, `"same"`, or one number or [before, after] pair for each spatial axis.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import Count, Counts, ImageLayout, Margins, Padding
from nnc.commands.framework.registry import register
from nnc.commands.geometry import windows
from nnc.commands.geometry.windows import Slide, Sweep
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.errors import ParameterError, ShapeError
from nnc.core.shapes import Shape, Spec, format_shape

__all__ = ["convolution", "convolution_transpose"]


class ConvolutionBase(Forward):
    """The base of `convolution` and `convolution_transpose`."""

    inputs = "x, w, bias?"
    backward_reads = "dy, x, w"

    def slides(self, x: Shape, w: Shape) -> list[Slide]:
        """Returns the window geometry of each spatial axis, for operands of these shapes."""
        return [sweep.slide() for sweep in self.sweeps(x, w)]

    def infer(self, x: Spec, w: Spec, bias: Spec | None) -> Spec:
        dtype, layout, groups = rules.common_dtype(x=x, w=w, bias=bias), *self._format()
        windows.require_image("x", x)
        if w.rank != x.rank:
            raise ShapeError(
                f"w must have rank {x.rank} like x, found shape {format_shape(w.shape)}"
            )
        batch, channels, _ = windows.split(layout, x.shape)
        leading, per_group, kernel = windows.split(layout, w.shape)
        if dims.differ(leading // groups * groups, leading):
            raise ShapeError(
                f"the first size of w {format_shape(w.shape)} is no multiple of {groups=}"
            )
        if 0 in kernel:
            raise ShapeError(f"w {format_shape(w.shape)} must not have an empty kernel")
        in_channels, out_channels = self._channels(leading, per_group * groups)
        if dims.differ(channels, in_channels):
            raise ShapeError(
                f"x must have {in_channels} channels for w {format_shape(w.shape)} and {groups=}, "
                f"found {channels} in {layout} shape {format_shape(x.shape)}"
            )
        rules.require_shape("bias", bias, (out_channels,))
        spatial = [sweep.outputs for sweep in self.sweeps(x.shape, w.shape)]
        return Spec(windows.join(layout, batch, out_channels, spatial), dtype)

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        dy: Spec = known["dy"]
        windows.require_image("dy", dy)
        return Spec((windows.split(self._format()[0], dy.shape)[1],), dy.dtype)

    def count_backward_passes(self, known: Mapping[str, Any]) -> int:
        return bool(known["dx"]) + bool(known["dw"])

    def _format(self) -> tuple[str, int]:
        return self.params["layout"], self.params["groups"]

    def _per_axis(self, x: Shape, w: Shape, *names: str) -> zip[tuple[Any, ...]]:
        """Yields each spatial axis's size, its kernel size, and its values of these parameters."""
        sizes, kernel = (windows.split(self._format()[0], shape)[2] for shape in (x, w))
        values = (windows.per_axis(name, self.params[name], len(sizes)) for name in names)
        return zip(sizes, kernel, *values, strict=True)

    def _channels(self, leading: Size, other: Size) -> tuple[Size, Size]:
        """Returns a filter's input and output channels, given its two channel sizes."""
        raise NotImplementedError

    def sweeps(self, x: Shape, w: Shape) -> list[Sweep]:
        raise NotImplementedError


@register
class convolution(ConvolutionBase):
    """Convolution with zero padding. As in PyTorch, the filter is not flipped (cross-correlation).

    `w` is [out, in/groups, *kernel], or [out, *kernel, in/groups] under `layout="nhwc"`, and `bias`
    is [out]. `"same"` padding gives `ceil(n / stride)` outputs. If its total is odd, the extra
    element goes at the end.
    """

    stride: Counts = 1
    padding: Padding = 0
    dilation: Counts = 1
    groups: Count = 1
    layout: ImageLayout = "nchw"

    def count_flops(self, known: Mapping[str, Any]) -> int:
        return int(2 * known["y"].size * dims.product(known["w"].shape[1:]))

    def _channels(self, leading: Size, other: Size) -> tuple[Size, Size]:
        return other, leading

    def sweeps(self, x: Shape, w: Shape) -> list[Sweep]:
        axes = self._per_axis(x, w, "stride", "dilation", "padding")
        return [windows.sweep(*axis) for axis in axes]


@register
class convolution_transpose(ConvolutionBase):
    """Transposed convolution: adds `x[i]·w[j]` to the output at `i·stride + j·dilation - before`.

    `before` is the padding at the start of the axis. `w` is [in, out/groups, *kernel], or [in,
    *kernel, out/groups] under `layout="nhwc"`. `output_padding` adds outputs at the end of each
    axis, and `"same"` padding gives `n·stride` outputs.
    """

    stride: Counts = 1
    padding: Padding = 0
    output_padding: Margins = 0
    dilation: Counts = 1
    groups: Count = 1
    layout: ImageLayout = "nchw"

    def count_flops(self, known: Mapping[str, Any]) -> int:
        return int(2 * known["x"].size * dims.product(known["w"].shape[1:]))

    def _channels(self, leading: Size, other: Size) -> tuple[Size, Size]:
        return leading, other

    def sweeps(self, x: Shape, w: Shape) -> list[Sweep]:
        axes = self._per_axis(x, w, "stride", "dilation", "padding", "output_padding")
        return [_transposed_sweep(*axis) for axis in axes]


def _transposed_sweep(
    size: Size, kernel: Size, stride: int, dilation: int, padding: Any, extra: int
) -> Sweep:
    if extra >= max(stride, dilation):
        raise ParameterError(
            f"output_padding must be below the stride {stride} or the dilation {dilation}, "
            f"found {extra}",
            "output_padding",
        )
    span = dilation * (kernel - 1) + 1
    before, after = windows.sides(padding, span + extra - stride)
    if before < 0:
        raise ParameterError(
            f"'same' padding needs a window of at least {stride - extra}, found {span}", "padding"
        )
    outputs = (size - 1) * stride + span - before - after + extra
    if outputs < 1:
        raise ShapeError(f"padding {before} and {after} leaves no output of an axis of size {size}")
    return Sweep(outputs, kernel, stride, dilation, before, after)

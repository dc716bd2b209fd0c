"""Pooling over 1 to 3 spatial axes, with `padding`, `dilation` and `layout` as for convolution."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import Counts, Flag, ImageLayout, OptionalCounts, Padding
from nnc.commands.framework.registry import register
from nnc.commands.geometry import windows
from nnc.commands.geometry.windows import Slide, Sweep
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError
from nnc.core.shapes import Shape, Spec

__all__ = ["argmax_pool", "average_pool", "max_pool"]


class Pool(Forward):
    kernel: Counts
    stride: OptionalCounts = None
    padding: Padding = 0
    ceil_mode: Flag = False

    def slides(self, x: Shape) -> list[Slide]:
        """Returns the window geometry of each spatial axis, for an input of this shape."""
        return [sweep.slide() for sweep in self.sweeps(x)]

    def infer(self, x: Spec) -> Spec:
        dtype, layout = rules.common_dtype(x=x), self.params["layout"]
        batch, channels, _ = windows.split_nonempty(layout, x)
        outputs = [sweep.outputs for sweep in self.sweeps(x.shape)]
        return Spec(windows.join(layout, batch, channels, outputs), dtype)

    def count_flops(self, known: Mapping[str, Any]) -> int:
        y: Spec = known["y"]
        return y.size * int(math.prod(windows.per_axis("kernel", self.kernel, y.rank - 2)))

    def sweeps(self, x: Shape) -> list[Sweep]:
        sizes = windows.split(self.params["layout"], x)[2]
        kernels = windows.per_axis("kernel", self.kernel, len(sizes))
        stride = self.kernel if self.stride is None else self.stride
        strides = windows.per_axis("stride", stride, len(sizes))
        paddings = windows.per_axis("padding", self.padding, len(sizes))
        dilations = windows.per_axis("dilation", self.params["dilation"], len(sizes))
        for kernel, dilation, padding in zip(kernels, dilations, paddings, strict=True):
            span = dilation * (kernel - 1) + 1
            if any(side >= span for side in windows.sides(padding, 0)):
                raise ParameterError(
                    f"padding must be smaller than the kernel's span {span}, found {padding}",
                    "padding",
                )
        axes = zip(sizes, kernels, strides, dilations, paddings, strict=True)
        return [windows.sweep(*axis, self.ceil_mode) for axis in axes]


@register
class max_pool(Pool):
    """The maximum of each window. `stride` defaults to `kernel`.

    Padding is never the maximum. A window's gradient goes to its first maximum in row-major order.
    """

    layout: ImageLayout = "nchw"
    dilation: Counts = 1
    backward_reads = "dy, x, y"


@register
class argmax_pool(Pool):
    """The position of each window's first maximum, as an int64 index into the flattened channel.

    The windows are those of `max_pool`. One whose dilation makes it miss every pixel gives -1.
    """

    layout: ImageLayout = "nchw"
    dilation: Counts = 1
    no_gradient = "y"

    def infer(self, x: Spec) -> Spec:
        return Spec(super().infer(x).shape, DType.INT64)


@register
class average_pool(Pool):
    """The mean of each window. `stride` defaults to `kernel`.

    With `count_include_pad`, padding counts towards the divisor. The part of a window that
    `ceil_mode` lets extend beyond the padding never counts.
    """

    count_include_pad: Flag = True
    layout: ImageLayout = "nchw"
    dilation: Counts = 1
    backward_reads = "dy"

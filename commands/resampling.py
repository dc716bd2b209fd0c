"""Commands that read an image at other positions than its own pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from nnc.commands import rules, windows
from nnc.commands.base import Forward
from nnc.commands.parameters import (
    Counts,
    Flag,
    ImageLayout,
    OptionalCounts,
    Positive,
    between,
    integer,
    one_of,
    one_or_list,
    optional,
    positive,
)
from nnc.commands.registry import register
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.errors import ParameterError, ShapeError
from nnc.core.shapes import MAX_ELEMENTS, Spec, spell

__all__ = ["roi_align", "upsample"]

# A cell takes the square of this in samples, so more would only look like a hang.
_MOST_SAMPLES = 4096


class Sampling(NamedTuple):
    """One axis, whose output `i` reads position `(i·step + shift) / divisor`, clamped.

    These are whole numbers where they can be, so that no position just misses a pixel.
    """

    inputs: int
    outputs: int
    step: float
    shift: float
    divisor: float
    blends: bool
    """Whether a position between two inputs reads both, and not only the lower."""


def _as_ratio(scale: float) -> tuple[int, int]:
    """The fraction that a scale such as 0.7 stands for."""
    import fractions  # it brings in `decimal`, which takes 2 ms

    simple = fractions.Fraction(scale).limit_denominator(10**6)
    return simple.as_integer_ratio() if float(simple) == scale else float(scale).as_integer_ratio()


def _scaled(size: Size, scale: float) -> Size:
    if isinstance(size, int) and not 1 <= size * scale <= MAX_ELEMENTS:
        raise ShapeError(f"scale {scale} makes an axis of x of size {size} empty or too long")
    return dims.scaled(size, scale)


@register
class upsample(Forward):
    """Resizes 1 to 3 spatial axes to `size`, or by `scale`, with PyTorch's coordinates.

    `mode` is "nearest", "nearest_exact" or "linear". An axis that keeps its size is copied.
    """

    size: OptionalCounts = None
    scale: Annotated[float | Sequence[float] | None, optional(one_or_list(positive))] = None
    mode: Annotated[str, one_of("nearest", "nearest_exact", "linear")] = "nearest"
    align_corners: Flag = False
    layout: ImageLayout = "nchw"
    backward_reads = "dy"

    def check_parameters(self) -> None:
        if (self.size is None) == (self.scale is None):
            raise ParameterError("give exactly one of size and scale")
        if self.align_corners and self.mode != "linear":
            message = f"align_corners needs mode 'linear', found {self.mode!r}"
            raise ParameterError(message, "align_corners")

    def infer(self, x: Spec) -> Spec:
        dtype = rules.common_dtype(x=x)
        batch, channels, spatial = windows.split_nonempty(self.layout, x)
        if self.size is None:
            sizes = tuple(
                map(_scaled, spatial, windows.per_axis("scale", self.scale, len(spatial)))
            )
        else:
            sizes = windows.per_axis("size", self.size, len(spatial))
        return Spec(windows.join(self.layout, batch, channels, sizes), dtype)

    def samplings(self, x: Sequence[int], y: Sequence[int]) -> dict[int, Sampling]:
        """The axes that change their size between these shapes."""
        axes = windows.channels_first(self.layout, len(x))[2:]
        scales = windows.per_axis("scale", self.scale, len(axes))
        return {
            axis: self._sampling(x[axis], y[axis], scale)
            for axis, scale in zip(axes, scales, strict=True)
            if x[axis] != y[axis]
        }

    def _sampling(self, inputs: int, outputs: int, scale: float | None) -> Sampling:
        if self.align_corners:
            return Sampling(inputs, outputs, inputs - 1, 0, max(outputs - 1, 1), True)
        above, below = (outputs, inputs) if scale is None else _as_ratio(scale)
        shift = {"nearest": 0, "nearest_exact": below, "linear": below - above}[self.mode]
        terms = (2.0 * below, float(shift), 2.0 * above)
        return Sampling(inputs, outputs, *terms, self.mode == "linear")


@register
class roi_align(Forward):
    """Pools each region of a 2-D image into `size` cells, as torchvision does.

    A row of `rois` is a batch index, x1, y1, x2, y2. A cell is the mean of a grid of bilinear
    samples, `sampling_ratio` to a side, or about one to a pixel if that is 0.
    """

    size: Counts
    spatial_scale: Positive = 1
    sampling_ratio: Annotated[int, between(0, _MOST_SAMPLES, integer)] = 0
    aligned: Flag = False
    layout: ImageLayout = "nchw"
    inputs = "x, rois"
    backward_reads = "dy, rois"
    no_gradient = "rois"
    checks_values = True

    def infer(self, x: Spec, rois: Spec) -> Spec:
        dtype = rules.common_dtype(x=x, rois=rois)
        if x.rank != 4:
            raise ShapeError(f"x must have 2 spatial axes, found shape {spell(x.shape)}")
        _, channels, _ = windows.split_nonempty(self.layout, x)
        count = rois.shape[0] if rois.rank else 1
        rules.require_shape("rois", rois, (count, 5))
        cells = windows.per_axis("size", self.size, 2)
        return Spec(windows.join(self.layout, count, channels, cells), dtype)

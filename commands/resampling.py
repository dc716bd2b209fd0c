"""Resampling: resizing images, and pooling their regions of interest."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import (
    Counts,
    Expected,
    Flag,
    ImageLayout,
    Number,
    Positive,
    accepts,
    between,
    count,
    finite,
    integer,
    list_of,
    list_schema,
    one_of,
    one_or_list,
    optional,
    or_size,
    positive,
    schema_of,
)
from nnc.commands.framework.registry import register
from nnc.commands.geometry import windows
from nnc.core import dims, shapes
from nnc.core.dims import Size, floats
from nnc.core.errors import ParameterError, ShapeError
from nnc.core.shapes import MAX_ELEMENTS, Spec, format_shape, listed

__all__ = ["roi_align", "roi_pool", "upsample"]

COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("asymmetric", "align_corners"),
)
ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
# The largest `sampling_ratio`. A cell takes its square in samples, so more would seem to hang.
_MOST_SAMPLES = 4096
# A region of interest reaches at most this many image widths away, which keeps positions finite.
_FURTHEST = 2**20


class AxisSampling(NamedTuple):
    """Output `i` reads position `(i·step + shift) / divisor`.

    It interpolates between the two nearest inputs if it `blends`, and else copies the lower one.
    """

    inputs: int
    outputs: int
    step: float
    shift: float
    divisor: float
    blends: bool


@accepts(**list_schema(list_schema(schema_of(finite), minItems=2, maxItems=2)))
def _extents(value: object) -> object:
    pairs = tuple(map(list_of(between(-_FURTHEST, _FURTHEST)), listed(value)))
    if not all(len(pair) == 2 and pair[0] <= pair[1] for pair in pairs):
        raise Expected("a rising [start, end] pair for each spatial axis")
    return pairs


@register
class upsample(Forward):
    """Resizes 1 to 3 spatial axes to `size`, or by `scale`.

    `mode` is "nearest", "nearest_exact", "linear" or "cubic". By default, outputs are placed as in
    PyTorch, and an axis that keeps its size is copied. `coordinates` chooses a rule of ONNX's
    Resize instead: "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
    "tf_half_pixel_for_nn", "asymmetric" or "align_corners". Alternatively, `roi` gives the [start,
    end] that the outputs span on each axis, where 0 and 1 are the first and last pixel. Outputs
    that then fall outside the image hold `extrapolation`.

    Mode "nearest" rounds a position by `rounding`: "floor", "ceil", "round_prefer_floor" or
    "round_prefer_ceil". `cubic_a` is the cubic filter's slope at 1. `antialias` widens the filter
    by the factor by which its axis shrinks. Taps beyond the image read its edge, or are dropped
    with `exclude_outside`. With `aspect` "not_larger" or "not_smaller", all axes get one scale, so
    that the result fits within `size` or covers it.

    With `precision="float32"`, output sizes and the positions that "nearest" rounds are computed in
    float32, as in ONNX Runtime. For example, a scale of 0.7 then turns 90 pixels into 63, and
    otherwise into 62.
    """

    size: Annotated[int | Sequence[Any] | None, optional(one_or_list(or_size(count)))] = None
    scale: Annotated[
        float | Sequence[Any] | None, optional(one_or_list(or_size(positive, floats=True)))
    ] = None
    mode: Annotated[str, one_of("nearest", "nearest_exact", "linear", "cubic")] = "nearest"
    align_corners: Flag = False
    layout: ImageLayout = "nchw"
    coordinates: Annotated[str | None, optional(one_of(*COORDINATES))] = None
    rounding: Annotated[str, one_of(*ROUNDINGS)] = "floor"
    cubic_a: Annotated[float, between(-2, 0)] = -0.75
    antialias: Flag = False
    exclude_outside: Flag = False
    aspect: Annotated[str, one_of("stretch", "not_larger", "not_smaller")] = "stretch"
    roi: Annotated[Sequence[Sequence[float]] | None, optional(_extents)] = None
    extrapolation: Number = 0
    precision: Annotated[str, one_of("float64", "float32")] = "float64"
    backward_reads = "dy"

    @property
    def blends(self) -> bool:
        return self.mode in ("linear", "cubic")

    def check_parameters(self) -> None:
        if (self.size is None) == (self.scale is None):
            raise ParameterError("give exactly one of size and scale")
        for name in ("align_corners", "antialias"):
            if self.params[name] and not self.blends:
                message = f"{name} needs mode 'linear' or 'cubic', found {self.mode!r}"
                raise ParameterError(message, name)
        if self.align_corners + (self.coordinates is not None) + (self.roi is not None) > 1:
            raise ParameterError("give at most one of align_corners, coordinates and roi")
        if self.rounding != "floor" and self.mode != "nearest":
            raise ParameterError(f"rounding needs mode 'nearest', found {self.mode!r}", "rounding")
        if self.aspect != "stretch" and self.size is None:
            raise ParameterError(f"aspect {self.aspect!r} needs a size", "aspect")
        if self.precision != "float64" and self.scale is None:
            raise ParameterError(f"precision {self.precision!r} needs a scale", "precision")

    def infer(self, x: Spec) -> Spec:
        dtype = rules.common_dtype(x=x)
        batch, channels, spatial = windows.split_nonempty(self.layout, x)
        windows.per_axis("roi", self.roi, len(spatial))
        sizes: Iterable[Size]
        if self.size is None:
            sizes = map(self._scaled, spatial, windows.per_axis("scale", self.scale, len(spatial)))
        elif self.aspect == "stretch":
            sizes = windows.per_axis("size", self.size, len(spatial))
        else:
            sizes = (self._in_aspect(size, spatial) for size in spatial)
        return Spec(windows.join(self.layout, batch, channels, tuple(sizes)), dtype)

    def _scaled(self, size: Size, scale: Any) -> Size:
        def refusal() -> ShapeError:
            return ShapeError(f"scale {scale} makes an axis of x of size {size} empty or too long")

        is_named = dims.mentioned((size, scale))
        if not is_named and size * scale > MAX_ELEMENTS:
            raise refusal()
        scaled: Size
        if self.precision == "float32":
            scaled = size if scale == 1 else floats.scaled_in_float32(size, scale)
        elif isinstance(scale, dims.Dim):
            scaled = floats.call("int", floats.call("mul", size, scale))
        else:
            scaled = dims.scaled(size, scale)
        if scaled < 1:
            raise refusal()
        return scaled

    def _in_aspect(self, size: Size, spatial: Sequence[Size]) -> Size:
        """Returns `size` times the least or greatest of the axes' scales, rounded to nearest."""
        ratios = zip(windows.per_axis("size", self.size, len(spatial)), spatial, strict=True)
        scaled = ((2 * size * top + bottom) // (2 * bottom) for top, bottom in ratios)
        pick = dims.smaller if self.aspect == "not_larger" else dims.larger
        return dims.larger(functools.reduce(pick, scaled), 1)

    def samplings(self, x: Sequence[int], y: Sequence[int]) -> dict[int, AxisSampling]:
        """Returns `samplings_of` in the first release's form, which has no filters and no `roi`."""
        from nnc.commands.geometry.sampling import samplings_of

        return {
            axis: AxisSampling(s.inputs, len(s.outputs), s.step, s.shift, s.divisor, self.blends)
            for axis, s in samplings_of(self, x, y).items()
        }

    def ratios(self, spatial: Sequence[Size]) -> list[tuple[int, int]]:
        """Returns the scales that `size` and `aspect` imply, as numerators and denominators."""
        sizes = shapes.concrete(windows.per_axis("size", self.size, len(spatial)))
        ratios = list(zip(sizes, shapes.concrete(spatial), strict=True))
        if self.aspect == "stretch":
            return ratios
        rising = sorted(ratios, key=lambda ratio: ratio[0] / ratio[1])
        return [rising[0 if self.aspect == "not_larger" else -1]] * len(ratios)


@register
class roi_align(Forward):
    """Pools each region of a 2-D image into `size` cells, as torchvision does.

    A row of `rois` is a batch index, x1, y1, x2, y2. A cell is the mean of a grid of
    bilinear samples, with `sampling_ratio` samples on each side. If that is 0, there is about one
    sample for each pixel.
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
        return _cells_of(x, rois, self.size, self.layout)


@register
class roi_pool(Forward):
    """Takes the maximum in each of the `size` cells of each region, as torchvision does.

    `x` and `rois` are as for `roi_align`. A region is rounded to whole pixels, and a cell that has
    none gives 0. The first of equal maxima gets the gradient.

    With a `sampling_ratio`, this is the mode "max" of ONNX's RoiAlign instead. A cell then has the
    samples that `roi_align` would take with this ratio and `aligned`, and gives the greatest of the
    weighted pixels that they add up.
    """

    size: Counts
    spatial_scale: Positive = 1
    sampling_ratio: Annotated[int | None, optional(between(0, _MOST_SAMPLES, integer))] = None
    aligned: Flag = False
    inputs = "x, rois"
    backward_reads = "dy, x, rois"
    no_gradient = "rois"
    checks_values = True

    def check_parameters(self) -> None:
        if self.aligned and self.sampling_ratio is None:
            raise ParameterError("aligned needs a sampling_ratio", "aligned")

    def infer(self, x: Spec, rois: Spec) -> Spec:
        return _cells_of(x, rois, self.size, "nchw")


def _cells_of(x: Spec, rois: Spec, size: Counts, layout: str) -> Spec:
    dtype = rules.common_dtype(x=x, rois=rois)
    if x.rank != 4:
        raise ShapeError(f"x must have 2 spatial axes, found shape {format_shape(x.shape)}")
    _, channels, _ = windows.split_nonempty(layout, x)
    regions = rois.shape[0] if rois.rank else 1
    rules.require_shape("rois", rois, (regions, 5))
    cells = windows.per_axis("size", size, 2)
    return Spec(windows.join(layout, regions, channels, cells), dtype)

"""Warping: sampling an image at positions that a tensor gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import Flag, one_of
from nnc.commands.framework.registry import register
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, format_shape

__all__ = ["grid_sample"]

PADDINGS = ("zeros", "border", "reflection")
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


@register
class grid_sample(Forward):
    """Interpolates `x` at the points of `grid`, as in PyTorch, on any number of spatial axes.

    `x` is `[N, C, *spatial]`, `grid` is `[N, *points, len(spatial)]` and `y` is `[N, C, *points]`.
    A point lists its coordinates from the last spatial axis to the first, so as (x, y) in 2-D.
    -1 and 1 are the outer edges of the image, or the centres of its outer pixels with
    `align_corners`. Without `normalized`, coordinates are indices of pixels instead.

    `mode` is "linear", "cubic" or "nearest", which finds its pixel in float32 and rounds a tie to
    even. `padding` extends the image with "zeros", its "border" or its "reflection". A NaN
    coordinate gives NaN, unless another coordinate lies in a padding of zeros.
    """

    mode: Annotated[str, one_of(*_TAPS)] = "linear"
    padding: Annotated[str, one_of(*PADDINGS)] = "zeros"
    align_corners: Flag = False
    normalized: Flag = True
    inputs = "x, grid"
    backward_reads = "dy, x, grid"

    @property
    def taps(self) -> int:
        """The number of pixels that a point reads on each axis."""
        return _TAPS[self.mode]

    def infer(self, x: Spec, grid: Spec) -> Spec:
        dtype = rules.common_dtype(x=x, grid=grid)
        if x.rank < 3 or 0 in x.shape[2:]:
            found = format_shape(x.shape)
            raise ShapeError(f"x must be [N, C, *spatial] with at least one pixel, found {found}")
        points = grid.shape[1:-1]
        rules.require_shape("grid", grid, (x.shape[0], *points, x.rank - 2))
        return Spec((*x.shape[:2], *points), dtype)

    def count_flops(self, known: Mapping[str, Any]) -> int:
        return int(2 * known["y"].size * self.taps ** known["grid"].shape[-1])

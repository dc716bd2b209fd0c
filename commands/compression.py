"""Lossy compression of activations."""

from __future__ import annotations

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.registry import register
from nnc.core.dtypes import DType
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, format_shape

__all__ = ["compression_lssc"]


@register
class compression_lssc(Forward):
    """Packs finite float16 [..., H, W] into uint8 [..., ceil(H/4), ceil(W/4), 8].

    Each 4 by 4 tile becomes 8 little-endian bytes: its minimum, its maximum, and a 2-bit code for
    each element. A code picks one of four evenly spaced levels from the minimum to the maximum. The
    backward decompresses: give it `y` as `dy`.
    """

    backward_reads = "dy"
    accepted_dtypes = (DType.FLOAT16,)

    def infer(self, x: Spec) -> Spec:
        rules.common_dtype(self.accepted_dtypes, x=x)
        if x.rank < 2:
            raise ShapeError(
                f"x must have a height and a width, found shape {format_shape(x.shape)}"
            )
        return Spec((*x.shape[:-2], *((size + 3) // 4 for size in x.shape[-2:]), 8), DType.UINT8)

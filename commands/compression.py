"""Lossy compression of activations."""

from __future__ import annotations

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.registry import register
from nnc.core.dtypes import DType
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, spell

__all__ = ["compression_lssc"]


@register
class compression_lssc(Forward):
    """Packs finite float16 [..., H, W] into uint8 [..., ceil(H/4), ceil(W/4), 8].

    Each 4 by 4 tile stores, little-endian, its minimum, its maximum, and 2 bits for each cell that
    pick one of four even levels between them. The backward takes `y` as `dy`, and unpacks it.
    """

    backward_reads = "dy"
    accepted_dtypes = (DType.FLOAT16,)

    def infer(self, x: Spec) -> Spec:
        rules.common_dtype(self.accepted_dtypes, x=x)
        if x.rank < 2:
            raise ShapeError(f"x must have a height and a width, found shape {spell(x.shape)}")
        return Spec((*x.shape[:-2], *((size + 3) // 4 for size in x.shape[-2:]), 8), DType.UINT8)

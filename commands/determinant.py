"""Determinants."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.registry import register
from nnc.core import dims
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, format_shape

__all__ = ["det"]


@register
class det(Forward):
    """The determinant of each square matrix in `x [..., n, n]`, computed in float64.

    The gradient is correct for a singular matrix, too.
    """

    backward_reads = "dy, x"

    def infer(self, x: Spec) -> Spec:
        if x.rank < 2 or dims.differ(*x.shape[-2:]):
            raise ShapeError(f"x must hold square matrices, found shape {format_shape(x.shape)}")
        return Spec(x.shape[:-2], rules.common_dtype(x=x))

    def count_flops(self, known: Mapping[str, Any]) -> int:
        return int(2 * known["x"].size * known["x"].shape[-1] // 3)

"""Matrix products."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import Flag
from nnc.commands.framework.registry import register
from nnc.core import dims, shapes
from nnc.core.errors import ShapeError
from nnc.core.shapes import Shape, Spec, format_shape

__all__ = ["gemm"]


@register
class gemm(Forward):
    """The matrix product `a @ b + bias`, as in `numpy.matmul`.

    `transpose_a` and `transpose_b` swap their operand's last two axes first. Batch axes broadcast,
    a 1-D operand is a vector, and `bias` broadcasts to the result.
    """

    transpose_a: Flag = False
    transpose_b: Flag = False
    inputs = "a, b, bias?"
    backward_reads = "dy, a, b"

    def infer(self, a: Spec, b: Spec, bias: Spec | None) -> Spec:
        dtype = rules.common_dtype(a=a, b=b, bias=bias)

        def both() -> str:
            return f"a {format_shape(a.shape)} and b {format_shape(b.shape)}"

        if not (a.rank and b.rank):
            raise ShapeError(f"a and b must have an axis each, found {both()}")
        left, right = _last_two(a, self.transpose_a), _last_two(b, self.transpose_b)
        if dims.differ(left[-1], right[0]):
            raise ShapeError(
                f"the inner sizes of {both()} must agree: {left[-1]} is not {right[0]}"
            )
        batch = shapes.broadcast(a.shape[:-2], b.shape[:-2])
        if batch is None:
            raise ShapeError(f"the batch axes of {both()} do not broadcast together")
        shape = (*batch, *left[:-1], *right[1:])
        if bias is not None and not shapes.broadcasts_to(bias.shape, shape):
            raise ShapeError(
                f"bias must broadcast to {format_shape(shape)}, found {format_shape(bias.shape)}"
            )
        return Spec(shape, dtype)

    def count_flops(self, known: Mapping[str, Any]) -> int:
        return int(2 * known["y"].size * _last_two(known["a"], self.transpose_a)[-1])

    def count_backward_passes(self, known: Mapping[str, Any]) -> int:
        return bool(known["da"]) + bool(known["db"])


def _last_two(operand: Spec, transposed: bool) -> Shape:
    return operand.shape[-2:][:: -1 if transposed else 1]

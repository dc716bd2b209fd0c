"""Reductions."""

from __future__ import annotations

from nnc import cmd
from nnc.formats.onnx.operator import Op, operator
from nnc.graph.symbols import Symbol


@operator("ReduceMean")
def _reduce_mean(op: Op, x: Symbol, axes: Symbol | None = None) -> Symbol:
    default: list[int] | None = [] if op.attribute("noop_with_empty_axes") else None
    chosen = op.integers_of("axes", axes) or default
    return op.apply(cmd.reduce_mean(chosen, bool(op.attribute("keepdims"))), x)

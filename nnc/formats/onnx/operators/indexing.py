"""Operators that pick elements by index."""

from __future__ import annotations

from nnc import cmd
from nnc.commands import rules
from nnc.core import shapes
from nnc.core.dtypes import INDICES
from nnc.formats.onnx.operator import Op, operator
from nnc.formats.onnx.operators.arranging import sliced
from nnc.graph.symbols import Symbol


@operator("Gather")
def _gather(op: Op, x: Symbol, indices: Symbol) -> Symbol:
    rules.common_dtype(INDICES, indices=indices.spec)
    axis = shapes.axis_of(op.attribute("axis"), x.ndim)
    if indices.ndim == 0 and (index := op.fixed(indices)) is not None:
        return sliced(x, axis, int(index))
    return op.apply(cmd.index_select(axis), x, indices)

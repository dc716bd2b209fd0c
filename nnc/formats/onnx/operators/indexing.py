"""Operators that pick elements by index."""

from __future__ import annotations

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core import shapes
from nnc.core.dtypes import INDICES, DType
from nnc.core.errors import DTypeError
from nnc.formats.onnx.converter import Op, operator, with_attributes
from nnc.formats.onnx.operators.reshaping import sliced
from nnc.ir.symbols import Symbol

with_attributes("GatherElements", cmd.gather_elements, "axis")


@operator("Gather")
def _gather(op: Op, x: Symbol, indices: Symbol) -> Symbol:
    rules.common_dtype(INDICES, indices=indices.spec)
    axis = shapes.axis_of(op.attribute("axis"), x.ndim)
    if indices.ndim == 0 and (index := op.fixed(indices)) is not None:
        return sliced(x, axis, int(index))
    return op.apply(cmd.index_select(axis), x, indices)


@operator("GatherND")
def _gather_nd(op: Op, x: Symbol, indices: Symbol) -> Symbol:
    return op.apply(cmd.gather_nd(op.attribute("batch_dims", 0)), x, indices)


@operator("Scatter", "ScatterElements", "ScatterND")
def _scatter(op: Op, x: Symbol, indices: Symbol, updates: Symbol) -> Symbol:
    is_nd = op.type == "ScatterND"
    command = cmd.scatter_nd() if is_nd else cmd.scatter_elements(op.attribute("axis"))
    reduction = op.choice("reduction", "none", "add", "mul", "min", "max", "mean", default="none")
    if reduction != "mean":
        return op.apply(command.replace(reduction=reduction), x, indices, updates)
    if x.dtype is DType.UINT64:
        raise DTypeError("the mean of uint64 is not supported")
    add, wide = command.replace(reduction="add"), DType.FLOAT64 if x.dtype.is_float else DType.INT64
    total = op.apply(add, op.cast(x, wide), indices, op.cast(updates, wide))
    one = op.constant(1, wide)
    counts = op.apply(add, one.expand(x.shape), indices, one.expand(updates.shape))
    if x.dtype.is_float:
        return op.cast(op.apply(cmd.ewdiv(), total, counts), x.dtype)
    floored = op.apply(cmd.sub(), total, op.apply(cmd.mod(), total, counts))
    return op.cast(op.apply(cmd.trunc_div(), floored, counts), x.dtype)


@operator("TopK")
def _top_k(op: Op, x: Symbol, k: Symbol | None = None) -> tuple[Symbol, Symbol]:
    op.attribute("sorted")  # sorted results are valid for either setting
    count = op.number_or_size(k, "k") if k else op.attribute("k")
    command = cmd.top_k(count, op.attribute("axis"), bool(op.attribute("largest", 1)))
    values, indices = op.graph.add(command, [x], [{}, {}])
    return values, indices


@operator("OneHot")
def _one_hot(op: Op, indices: Symbol, depth: Symbol, values: Symbol) -> Symbol:
    classes = op.number_or_size(op.cast(depth, DType.INT64), "the depth")
    indices = indices if indices.dtype in INDICES else op.cast(indices, DType.INT64)
    if (pair := values.variable and op.array(values, "values")) is not None:
        values = op.constant(pair)  # one_hot gives them no gradient, so they are no parameter
    return op.apply(cmd.one_hot(classes, op.attribute("axis")), indices, values)

"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Callable

from nnc import cmd
from nnc.commands.elementwise import range_of
from nnc.commands.reduction import Reduction
from nnc.core import dims, shapes
from nnc.core.dtypes import DType
from nnc.formats.onnx.converter import Op, operator, with_attributes
from nnc.formats.onnx.operators.reshaping import sliced
from nnc.ir.dimensions import definitions
from nnc.ir.symbols import Symbol


def _command(op: Op, declaration: Callable[..., Reduction], axes: Symbol | None) -> Reduction:
    default: list[int] | None = [] if op.attribute("noop_with_empty_axes") else None
    return declaration(op.integers_of("axes", axes) or default, bool(op.attribute("keepdims")))


@operator("ReduceSum", "ReduceProd")
def _reduce(op: Op, x: Symbol, axes: Symbol | None = None) -> Symbol:
    declaration = cmd.reduce_sum if op.type == "ReduceSum" else cmd.reduce_prod
    return op.apply(_command(op, declaration, axes), x)


@operator("ReduceMean")
def _reduce_mean(op: Op, x: Symbol, axes: Symbol | None = None) -> Symbol:
    if x.dtype.is_float:
        return op.apply(_command(op, cmd.reduce_mean, axes), x)
    command = _command(op, cmd.reduce_sum, axes)
    wide = DType.UINT64 if x.dtype is DType.UINT64 else DType.INT64
    count = op.constant(dims.product(x.shape[axis] for axis in command.axes(x.ndim)), wide)
    if wide is DType.INT64:
        total = op.apply(command, op.cast(x, wide))
        return op.cast(op.apply(cmd.trunc_div(), total, count), x.dtype)
    # Quotients and remainders are summed apart, since the plain sum may pass 2^64.
    whole, rest = (op.apply(command, op.apply(c, x, count)) for c in (cmd.trunc_div(), cmd.mod()))
    return op.apply(cmd.add(), whole, op.apply(cmd.trunc_div(), rest, count))


@operator("ReduceMax", "ReduceMin")
def _reduce_extreme(op: Op, x: Symbol, axes: Symbol | None = None) -> Symbol:
    is_max = op.type == "ReduceMax"
    command = _command(op, cmd.reduce_max if is_max else cmd.reduce_min, axes)
    # ONNX defines the maximum of no elements as the dtype's lowest value, and vice versa.
    neutral = range_of(x.dtype)[not is_max]
    # A selection is often empty, which is worth the copy that one more element takes.
    computed = definitions(op.graph.nodes).keys() if dims.mentioned(x.shape) else set()
    if selected := [axis for axis in command.axes(x.ndim) if dims.names(x.shape[axis]) & computed]:
        x = op.apply(cmd.pad([(0, int(a in selected)) for a in range(x.ndim)], value=neutral), x)
    if all(x.shape[axis] != 0 for axis in command.axes(x.ndim)):
        return op.apply(command, x)
    shape = cmd.reduce_sum(**command.params).infer(x.spec._replace(dtype=DType.INT64)).shape
    return op.constant(neutral, x.dtype).expand(shape)


@operator("ReduceL1")
def _reduce_l1(op: Op, x: Symbol, axes: Symbol | None = None) -> Symbol:
    if x.dtype.is_float:
        return op.apply(_command(op, cmd.reduce_norm1, axes), x)
    return op.apply(_command(op, cmd.reduce_sum, axes), op.apply(cmd.abs(), x))


@operator("ReduceL2", "ReduceLogSumExp")
def _reduce_in_floats(op: Op, x: Symbol, axes: Symbol | None = None) -> Symbol:
    command = _command(
        op, cmd.reduce_norm2 if op.type == "ReduceL2" else cmd.reduce_logsumexp, axes
    )
    return op.cast(op.apply(command, x if x.dtype.is_float else op.widened(x)), x.dtype)


@operator("ReduceLogSum")
def _reduce_log_sum(op: Op, x: Symbol, axes: Symbol | None = None) -> Symbol:
    total = op.apply(_command(op, cmd.reduce_sum, axes), op.widened(x))
    return op.cast(op.apply(cmd.ewlog(), total), x.dtype)


@operator("ReduceSumSquare")
def _reduce_sum_square(op: Op, x: Symbol, axes: Symbol | None = None) -> Symbol:
    wide = op.widened(x) if x.dtype.is_float else x
    total = op.apply(_command(op, cmd.reduce_sum, axes), op.apply(cmd.mul(), wide, wide))
    return op.cast(total, x.dtype)


@operator("ArgMax", "ArgMin")
def _extreme_position(op: Op, x: Symbol) -> Symbol:
    axis = shapes.axis_of(op.attribute("axis"), x.ndim)
    declaration = cmd.argmax if op.type == "ArgMax" else cmd.argmin
    command = declaration(axis=axis, keepdims=bool(op.attribute("keepdims")))
    if not op.attribute("select_last_index"):
        return op.apply(command, x)
    from_the_end = op.apply(command, sliced(x, axis, slice(None, None, -1)))
    return op.apply(cmd.sub(), op.constant(x.shape[axis] - 1, DType.INT64), from_the_end)


with_attributes("LogCumSumExp", cmd.logcumsumexp, "axis")


@operator("CumSum", "CumProd")
def _scan(op: Op, x: Symbol, axis: Symbol) -> Symbol:
    exclusive, reverse = bool(op.attribute("exclusive")), bool(op.attribute("reverse"))
    declaration = cmd.cumsum if op.type == "CumSum" else cmd.cumprod
    return op.apply(declaration(op.number(axis, "the axis"), exclusive, reverse), x)

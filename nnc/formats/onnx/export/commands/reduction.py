"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnc import cmd
from nnc.commands.framework.base import Forward
from nnc.core import dims, shapes
from nnc.core.dtypes import DType
from nnc.formats.onnx.export.commands.elementwise import log1p
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue

_OPERATORS: dict[type[Forward], str] = {
    cmd.reduce_logsumexp: "ReduceLogSumExp",
    cmd.reduce_max: "ReduceMax",
    cmd.reduce_mean: "ReduceMean",
    cmd.reduce_min: "ReduceMin",
    cmd.reduce_norm1: "ReduceL1",
    cmd.reduce_norm2: "ReduceL2",
    cmd.reduce_prod: "ReduceProd",
    cmd.reduce_sum: "ReduceSum",
}


def _axes(command: Forward, x: OnnxValue) -> tuple[int, ...]:
    axis = command.params["axis"]
    return tuple(range(x.ndim)) if axis is None else shapes.axes_of(shapes.listed(axis), x.ndim)


@converts(*_OPERATORS)
def _reduce(op: Op, command: Forward, x: OnnxValue) -> OnnxValue:
    axes, keepdims = _axes(command, x), command.params["keepdims"]
    if isinstance(command, cmd.reduce_mean) and any(x.shape[axis] == 0 for axis in axes):
        return op.full(op.result.shape, math.nan, x.dtype)
    if isinstance(command, cmd.reduce_sum | cmd.reduce_prod) and not x.dtype.is_float:
        return _reduce_integers(op, command, x, axes)
    return op.reduce(_OPERATORS[type(command)], x, axes, keepdims)


def _reduce_integers(op: Op, command: Forward, x: OnnxValue, axes: Sequence[int]) -> OnnxValue:
    """ONNX Runtime reduces integers in floats, which neither stay exact nor wrap around."""
    is_sum = isinstance(command, cmd.reduce_sum)
    if is_sum and x.dtype.itemsize < 4:  # these sums stay far below 2**53
        return op.reduce("ReduceSum", x.to(DType.INT64), axes, command.params["keepdims"])
    others = [axis for axis in range(x.ndim) if axis not in axes]
    sizes = [dims.product([x.shape[axis] for axis in part]) for part in (axes, others)]
    rows = op.reshape(op.permute(x, [*axes, *others]), sizes)
    if is_sum:
        y = op("Gather", op("CumSum", op.pad(rows, [(1, 0), (0, 0)]), 0), -1)
    else:
        (y,) = op.repeat(
            sizes[0],
            [op.full(sizes[1:], 1, x.dtype)],
            lambda row, product: [(product * op("Gather", rows, row)).shaped(product.shape)],
        )
    return op.reshape(y, op.result.shape)


@converts(cmd.reduce_isnan)
def _reduce_isnan(op: Op, command: cmd.reduce_isnan, x: OnnxValue) -> OnnxValue:
    flags = op("IsNaN", x).to(DType.INT64)
    return op.reduce("ReduceSum", flags, _axes(command, x), command.keepdims) > 0


@converts(cmd.reduce_var, cmd.reduce_std)
def _reduce_var(op: Op, command: cmd.reduce_var | cmd.reduce_std, x: OnnxValue) -> OnnxValue:
    axes = _axes(command, x)
    count = op.tensor(dims.product([x.shape[axis] for axis in axes]), DType.FLOAT64)
    centred = x - op.reduce("ReduceMean", x, axes)
    total = op.reduce("ReduceSum", centred * centred, axes, command.keepdims)
    variance = total / op("Relu", count - command.correction)
    return op("Sqrt", variance) if isinstance(command, cmd.reduce_std) else variance


@converts(cmd.argmax, cmd.argmin)
def _arg_extreme(op: Op, command: cmd.argmax | cmd.argmin, x: OnnxValue) -> OnnxValue:
    name = "ArgMax" if isinstance(command, cmd.argmax) else "ArgMin"
    return op(name, x, axis=shapes.axis_of(command.axis, x.ndim), keepdims=command.keepdims)


@converts(cmd.cumsum)
def _cumsum(op: Op, command: cmd.cumsum, x: OnnxValue) -> OnnxValue:
    return op("CumSum", x, command.axis, exclusive=command.exclusive, reverse=command.reverse)


@converts(cmd.cumprod, cmd.logcumsumexp)
def _scan(op: Op, command: cmd.cumprod | cmd.logcumsumexp, x: OnnxValue) -> OnnxValue:
    is_product, axis = isinstance(command, cmd.cumprod), shapes.axis_of(command.axis, x.ndim)
    row_shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    rows = op.flip(x, axis) if command.reverse else x
    rows = rows.to(DType.FLOAT64) if x.dtype.is_float else rows

    def step(position: OnnxValue, old: OnnxValue) -> list[OnnxValue]:
        row = op("Gather", rows, position, axis=axis)
        new = (old * row if is_product else _logaddexp(op, old, row)).shaped(row_shape)
        return [new, old if command.exclusive else new]

    start = op.full(row_shape, 1 if is_product else -math.inf, rows.dtype)
    _, stack = op.repeat(x.shape[axis], [start], step)
    y = op.permute(stack, [*range(1, axis + 1), 0, *range(axis + 1, x.ndim)])
    return op.flip(y, axis) if command.reverse else y


def _logaddexp(op: Op, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    distance = op("Where", a.equals(b), 0, abs(a - b))  # equal infinities have no difference
    return op("Max", a, b) + log1p(op, op("Exp", -distance))

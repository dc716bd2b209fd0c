"""Gathers, scatters and sorting."""

from __future__ import annotations

from nnc import cmd
from nnc.core import shapes
from nnc.core.dtypes import DType
from nnc.formats.onnx.export.commands.quantized_weights import quantized_lookup
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


@converts(cmd.index_select, widens=False)
def _index_select(op: Op, command: cmd.index_select, x: OnnxValue, indices: OnnxValue) -> OnnxValue:
    axis = shapes.axis_of(command.axis, x.ndim)
    if not indices.dtype.is_float:
        return quantized_lookup(op, axis, indices) or op("Gather", x, indices, axis=axis)
    whole = op("Floor", position := indices.widened())
    row = whole.to(DType.INT64)
    below, above = (
        op("Gather", x, each, axis=axis).widened()
        for each in (row, op("Min", row + 1, x.shape[axis] - 1))
    )
    share = op.reshape(position - whole, (*indices.shape, *[1] * (x.ndim - 1 - axis)))
    return below * (1 - share) + above * share


@converts(cmd.gather_elements, widens=False)
def _gather_elements(
    op: Op, command: cmd.gather_elements, x: OnnxValue, indices: OnnxValue
) -> OnnxValue:
    return op("GatherElements", x, indices, axis=command.axis)


@converts(cmd.gather_nd, widens=False)
def _gather_nd(op: Op, command: cmd.gather_nd, x: OnnxValue, indices: OnnxValue) -> OnnxValue:
    if indices.shape[-1] == 0:  # an empty tuple picks all of x, which GatherND refuses
        added = list(range(command.batch_dims, indices.ndim - 1))
        return op.expand(op("Unsqueeze", x, added) if added else x, op.result.shape)
    return op("GatherND", x, indices.to(DType.INT64), batch_dims=command.batch_dims)


@converts(cmd.scatter_elements, cmd.scatter_nd)
def _scatter(
    op: Op,
    command: cmd.scatter_elements | cmd.scatter_nd,
    x: OnnxValue,
    indices: OnnxValue,
    updates: OnnxValue,
) -> OnnxValue:
    reduction = command.params["reduction"]
    # The operator runs in int64, so the range of uint64 moves down to keep its order.
    shift = 2**63 if x.dtype is DType.UINT64 and reduction in ("min", "max") else 0
    x, updates = (each + shift if shift else each for each in (x, updates))
    attributes = {} if reduction == "none" else {"reduction": reduction}
    if isinstance(command, cmd.scatter_nd) and indices.shape[-1] == 0:
        # ScatterND refuses empty tuples, so they become the index of a new axis of size 1.
        zeros = op.full((*indices.shape[:-1], 1), 0, DType.INT64)
        y = op(
            "Squeeze", op("ScatterND", op("Unsqueeze", x, [0]), zeros, updates, **attributes), [0]
        )
    elif isinstance(command, cmd.scatter_nd):
        y = op("ScatterND", x, indices.to(DType.INT64), updates, **attributes)
    else:
        y = op("ScatterElements", x, indices, updates, axis=command.axis, **attributes)
    return y + shift if shift else y


@converts(cmd.top_k)
def _top_k(op: Op, command: cmd.top_k, x: OnnxValue) -> list[OnnxValue]:
    if command.k == 0:
        return [op.full(op.result.shape, 0, x.dtype), op.full(op.result.shape, 0, DType.INT64)]
    dtypes = [None, DType.INT64]
    return op.several("TopK", [x, [command.k]], dtypes, axis=command.axis, largest=command.largest)

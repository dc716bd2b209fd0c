"""Selecting rows by index."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.backend import lowerings
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.region import Region
from nnc.core.dtypes import DType


def _check(builder: Primitives, indices: Region, rows: int) -> None:
    builder.require_range("indices", indices, 0 if indices.dtype.is_float else -rows, rows)


def _neighbours(builder: Primitives, indices: Region, rows: int) -> tuple[Region, Region]:
    """The rows below and above each float index, and their weights, each along a new first axis."""
    around = builder.scratch((2, *indices.shape), DType.INT64)
    weights = builder.scratch(around.shape, WIDE)
    builder.copy(around[0], indices)
    builder.map("next_row", around[1], [around[0]], rows - 1)
    builder.map("add", weights[1], [indices, around[0]], 1, -1)
    builder.map("complement", weights[0], [weights[1]])
    return around, weights


@lowerings.forward(cmd.index_select)
def _index_select(
    builder: Primitives, command: cmd.index_select, x: Region, indices: Region, y: Region
) -> None:
    axis = command.axis % x.rank
    rows, row_stride, inner = x.shape[axis], x.strides[axis], (None,) * (x.rank - 1 - axis)
    _check(builder, indices, rows)
    if not y.size:
        return
    first_row = x.strided(
        (*x.shape[:axis], *[1] * indices.rank, *x.shape[axis + 1 :]),
        (*x.strides[:axis], *[0] * indices.rank, *x.strides[axis + 1 :]),
    )
    if not indices.dtype.is_float:
        wide = indices if indices.dtype is DType.INT64 else builder.copied(indices, DType.INT64)
        builder.emit_gather(y, first_row, wide[(..., *inner)], rows, row_stride)
        return
    around, weights = _neighbours(builder, indices, rows)
    sides = [builder.like(y), builder.like(y)]
    for side, gathered in enumerate(sides):
        builder.emit_gather(gathered, first_row, around[(side, ..., *inner)], rows, row_stride)
    fraction = builder.copied(weights[(1, ..., *inner)], compute_dtype(y.dtype))
    builder.map("blend", y, [*sides, fraction])


@lowerings.backward(cmd.index_select)
def _index_select_backward(
    builder: Primitives,
    command: cmd.index_select,
    dy: Region,
    indices: Region,
    dx: Region,
    dindices: None,
) -> None:
    axis = command.axis % dx.rank
    _check(builder, indices, dx.shape[axis])
    if not (dy.size and dx.size):
        builder.fill(dx, 0)
        return
    flat = (*dx.shape[:axis], indices.size, *dx.shape[axis + 1 :])
    dy = (dy if dy.layout.reshape(flat) else builder.copied(dy, dy.dtype)).reshape(flat)
    if indices.dtype.is_float:
        rows, weights = _neighbours(builder, indices, dx.shape[axis])
    else:
        rows, weights = builder.dense_input(indices, DType.INT64), None
    rows_first = (axis, *range(axis), *range(axis + 1, dx.rank))
    builder.emit_scatter(dx.permute(rows_first), dy.permute(rows_first), rows, weights)

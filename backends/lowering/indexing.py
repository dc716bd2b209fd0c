"""Gathers and scatters, and their gradients."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

from nnc import cmd
from nnc.backends.lowering.common.scans import scan
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.indexing import ByElements, Gather, Indexed, Scatter
from nnc.core.dtypes import DType
from nnc.native import lib

_UPDATES = {
    "none": lib.NNC_REPLACE,
    "add": lib.NNC_ADD,
    "mul": lib.NNC_MUL,
    "min": lib.NNC_MIN,
    "max": lib.NNC_MAX,
}


@dataclasses.dataclass(frozen=True)
class Selection:
    """The elements that indices select from a table, which are called its picks.

    The picks have `shape`. Its `axis` replaces the adjacent axes of the table that are indexed.
    """

    builder: Primitives
    shape: tuple[int, ...]
    axis: int
    indices: Sequence[Region]
    """The indices for each of the indexed axes. They broadcast to `shape`."""

    @classmethod
    def along(cls, builder: Primitives, axis: int, indices: Region) -> Self:
        # Exporters broadcast one index over a whole slice, and it need be checked only once.
        distinct = indices[tuple(slice(None if step else 1) for step in indices.strides)]
        return cls(builder, indices.shape, axis % indices.rank, [distinct])

    @classmethod
    def of(cls, builder: Primitives, command: Indexed, table: Region, indices: Region) -> Self:
        if isinstance(command, ByElements):
            return cls.along(builder, command.axis, indices).checked(table)
        axis, depth = command.params.get("batch_dims", 0), indices.shape[-1]
        outer = (*indices.shape[:axis], math.prod(indices.shape[axis:-1]))
        inner = table.shape[axis + depth :]
        tuples = builder.reshaped(indices, (*outer, depth))
        columns = [tuples[(..., column, *[None] * len(inner))] for column in range(depth)]
        return cls(builder, (*outer, *inner), axis, columns).checked(table)

    def checked(self, table: Region) -> Self:
        for index, size in zip(self.indices, table.shape[self.axis :], strict=False):
            self.builder.require_range("indices", index, -size, size)
        return self

    def gather(self, picks: Region, table: Region) -> None:
        if picks.size:
            target = picks if picks.layout.reshape(self.shape) else self.picks(picks.dtype)
            origin, offsets = self._locate(table)
            self.builder.emit_gather(target.reshape(self.shape), origin, offsets, 0, 1)
            if target is not picks:
                self.builder.copy(picks, target.reshape(picks.shape))

    def scatter(self, table: Region, picks: Region, reduction: str = "none") -> None:
        """Applies `picks` to `table` in order. They have its dtype, and may be a single number."""
        if math.prod(self.shape):
            picks = self.reshape_picks(picks) if picks.rank else picks.broadcast_to(self.shape)
            origin, offsets = self._locate(table)
            operands, update = (origin, picks, offsets), _UPDATES[reduction]
            scan(self.builder, "scatter_along_axis", self.axis, *operands, update=update)

    def scatter_reduce(self, y: Region, x: Region, picks: Region, reduction: str) -> None:
        """Copies `x` to `y` and scatters `picks` into it. Sums and products are rounded once."""
        rounds = reduction in ("add", "mul") and y.dtype.is_float and y.dtype is not WIDE
        table = self.builder.like(y, WIDE) if rounds else y
        self.builder.copy(table, x)
        self.scatter(table, self.builder.converted(picks, table.dtype), reduction)
        self.builder.copy(y, table)

    def gather_gradient(self, dx: Region, dy: Region) -> None:
        """Emits the gradient of `gather`, which is a scatter-add."""
        self.scatter_reduce(dx, self.builder.filled((), dx.dtype, 0), dy, "add")

    def picks(self, dtype: DType) -> Region:
        return self.builder.scratch(self.shape, dtype)

    def gathered(self, table: Region) -> Region:
        self.gather(picks := self.picks(table.dtype), table)
        return picks

    def reshape_picks(self, picks: Region) -> Region:
        return self.builder.reshaped(picks, self.shape)

    def _locate(self, table: Region) -> tuple[Region, Region]:
        """Returns a view of the table at index 0, and each pick's offset from that in elements."""
        builder, end = self.builder, self.axis + len(self.indices)
        origin = table.strided(self.shape, (*table.strides[: self.axis], 0, *table.strides[end:]))
        offsets = builder.filled((), DType.INT64, 0)
        for axis, index in enumerate(self.indices, self.axis):
            scalars = table.shape[axis], table.strides[axis]
            offsets = builder.mapped("offset_by_index", DType.INT64, [index, offsets], *scalars)
        return origin, offsets


@lowerings.forward(cmd.gather_elements, cmd.gather_nd)
def _gather(builder: Primitives, command: Gather, x: Region, indices: Region, y: Region) -> None:
    Selection.of(builder, command, x, indices).gather(y, x)


@lowerings.backward(cmd.gather_elements, cmd.gather_nd)
def _gather_backward(
    builder: Primitives, command: Gather, dy: Region, indices: Region, dx: Region, dindices: None
) -> None:
    Selection.of(builder, command, dx, indices).gather_gradient(dx, dy)


@lowerings.forward(cmd.scatter_elements, cmd.scatter_nd)
def _scatter(
    builder: Primitives, command: Scatter, x: Region, indices: Region, updates: Region, y: Region
) -> None:
    selection = Selection.of(builder, command, x, indices)
    selection.scatter_reduce(y, x, updates, command.params["reduction"])


@lowerings.backward(cmd.scatter_elements, cmd.scatter_nd)
def _scatter_backward(
    builder: Primitives,
    command: Scatter,
    dy: Region,
    x: Region | None,
    indices: Region,
    updates: Region | None,
    dx: Region | None,
    dindices: None,
    dupdates: Region | None,
) -> None:
    selection, reduction = Selection.of(builder, command, dy, indices), command.params["reduction"]
    if reduction == "add":
        gradients = dy, selection.gathered(dy)
    elif reduction == "none":
        gradients = _replacement_gradients(selection, dy)
    else:
        assert x is not None
        assert updates is not None
        gradients = _reduction_gradients(
            selection, reduction, dy, x, selection.reshape_picks(updates)
        )
    for target, gradient in zip((dx, dupdates), gradients, strict=True):
        if target:
            builder.copy(target, gradient.reshape(target.shape))


def _replacement_gradients(selection: Selection, dy: Region) -> tuple[Region, Region]:
    """Returns the gradients of a plain scatter. Only the last write to a position has one."""
    builder = selection.builder
    write_order = builder.arange(math.prod(selection.shape), DType.INT64).reshape(selection.shape)
    last = builder.filled(dy.shape, DType.INT64, -1)
    selection.scatter(last, write_order)
    written = builder.mapped("not_equal", DType.BOOL, [last, builder.filled((), DType.INT64, -1)])
    lost = builder.mapped("not_equal", DType.BOOL, [write_order, selection.gathered(last)])
    return (
        builder.mapped("masked_fill", dy.dtype, [dy, written], 0),
        builder.mapped("masked_fill", dy.dtype, [selection.gathered(dy), lost], 0),
    )


def _reduction_gradients(
    selection: Selection, reduction: str, dy: Region, x: Region, updates: Region
) -> tuple[Region, Region]:
    """Returns the gradients of a scatter by "mul", "min" or "max".

    Each element of `x` and its updates are the terms of one `reduce_prod` or extreme.
    """
    builder = selection.builder

    def combined(reduction: str, own: Region, others: Region) -> Region:
        selection.scatter_reduce(total := builder.like(own, WIDE), own, others, reduction)
        return total

    def wide(formula: str, *inputs: Region) -> Region:
        return builder.mapped(formula, WIDE, inputs)

    if reduction == "mul":
        zero, one = (builder.filled((), WIDE, value) for value in (0, 1))
        nonzero = combined("mul", *(wide("where", each, each, one) for each in (x, updates)))
        zeros = combined("add", *(wide("equal", each, zero) for each in (x, updates)))
        picked = (
            selection.gathered(dy),
            updates,
            selection.gathered(nonzero),
            selection.gathered(zeros),
        )
        return wide("prod_gradient", dy, x, nonzero, zeros), wide("prod_gradient", *picked)
    y, one = combined(reduction, x, updates), builder.filled((), WIDE, 1)
    sides = (x, y), (updates, selection.gathered(y))
    ones = [one.broadcast_to(side[0].shape) for side in sides]
    ties = [wide("extreme_gradient", unit, *side) for unit, side in zip(ones, sides, strict=True)]
    share = wide("divide", dy, combined("add", *ties))
    return (
        wide("extreme_gradient", share, *sides[0]),
        wide("extreme_gradient", selection.gathered(share), *sides[1]),
    )


def _check_rows(builder: Primitives, indices: Region, rows: int) -> None:
    builder.require_range("indices", indices, 0 if indices.dtype.is_float else -rows, rows)


def _interpolation_rows(builder: Primitives, indices: Region, rows: int) -> tuple[Region, Region]:
    """Returns the two rows around each float index and their weights, along a new first axis."""
    around = builder.scratch((2, *indices.shape), DType.INT64)
    weights = builder.scratch(around.shape, WIDE)
    builder.copy(around[0], indices)
    builder.map("next_row", around[1], [around[0]], rows - 1)
    builder.map("add", weights[1], [indices, around[0]], 1, -1)
    builder.map("affine", weights[0], [weights[1]], -1, 1)
    return around, weights


@lowerings.forward(cmd.index_select)
def _index_select(
    builder: Primitives, command: cmd.index_select, x: Region, indices: Region, y: Region
) -> None:
    axis = command.axis % x.rank
    rows, row_stride, inner = x.shape[axis], x.strides[axis], (None,) * (x.rank - 1 - axis)
    if rows and not indices.dtype.is_float:
        builder.require_range("indices", indices, -rows, rows, kernel=builder.row_check)
    else:
        _check_rows(builder, indices, rows)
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
    around, weights = _interpolation_rows(builder, indices, rows)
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
    _check_rows(builder, indices, dx.shape[axis])
    if not (dy.size and dx.size):
        builder.fill(dx, 0)
        return
    flat = (*dx.shape[:axis], indices.size, *dx.shape[axis + 1 :])
    dy = builder.reshaped(dy, flat)
    if indices.dtype.is_float:
        rows, weights = _interpolation_rows(builder, indices, dx.shape[axis])
    else:
        rows, weights = builder.dense_input(indices, DType.INT64), None
    rows_first = (axis, *range(axis), *range(axis + 1, dx.rank))
    builder.emit_scatter(dx.permute(rows_first), dy.permute(rows_first), rows, weights)

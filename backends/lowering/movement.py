"""Commands that move or make data: gathers, and copies between views."""

from __future__ import annotations

from collections.abc import Iterator

from nnc import cmd
from nnc.backends.lowering.backend import lowerings
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.region import Region
from nnc.commands.movement import Rearrangement
from nnc.core.dtypes import DType


def _check_rows(builder: Primitives, indices: Region, rows: int) -> None:
    builder.require_range("indices", indices, 0 if indices.dtype.is_float else -rows, rows)


def _neighbours(builder: Primitives, indices: Region, rows: int) -> tuple[Region, Region]:
    """The rows below and above each float index, and their weights, each along a new first axis."""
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
    _check_rows(builder, indices, dx.shape[axis])
    if not (dy.size and dx.size):
        builder.fill(dx, 0)
        return
    flat = (*dx.shape[:axis], indices.size, *dx.shape[axis + 1 :])
    dy = builder.reshaped(dy, flat)
    if indices.dtype.is_float:
        rows, weights = _neighbours(builder, indices, dx.shape[axis])
    else:
        rows, weights = builder.dense_input(indices, DType.INT64), None
    rows_first = (axis, *range(axis), *range(axis + 1, dx.rank))
    builder.emit_scatter(dx.permute(rows_first), dy.permute(rows_first), rows, weights)


@lowerings.forward(cmd.transpose, cmd.format_transform, cmd.permute)
def _rearrange(builder: Primitives, command: Rearrangement, x: Region, y: Region) -> None:
    builder.copy(y, x.permute(command.order(x.rank)))


@lowerings.backward(cmd.transpose, cmd.format_transform, cmd.permute)
def _rearrange_backward(
    builder: Primitives, command: Rearrangement, dy: Region, dx: Region
) -> None:
    builder.copy(dx.permute(command.order(dx.rank)), dy)


@lowerings.forward(cmd.datatype_conversion)
def _convert(builder: Primitives, command: cmd.datatype_conversion, x: Region, y: Region) -> None:
    builder.copy(y, x)


@lowerings.backward(cmd.datatype_conversion)
def _convert_backward(
    builder: Primitives, command: cmd.datatype_conversion, dy: Region, dx: Region
) -> None:
    builder.copy(dx, dy)


@lowerings.forward(cmd.noop)
def _noop(builder: Primitives, command: cmd.noop) -> None:
    pass


@lowerings.forward(cmd.set)
def _set(builder: Primitives, command: cmd.set, y: list[Region]) -> None:
    for target in y:
        builder.fill(target, command.value)


def _cropped(command: cmd.pad, padded: Region, axes: int) -> Region:
    """Without the padding of the first `axes` axes."""
    for axis, (before, after) in enumerate(command.padding[:axes]):
        padded = padded.along(axis, before, padded.shape[axis] - after)
    return padded


def _periods(region: Region, axis: int, period: int) -> Iterator[tuple[Region, Region]]:
    """As `_borders`, to repeat the first `period` elements. Each copy doubles what there is."""
    size = region.shape[axis]
    for doubling in reversed(range(((size - 1) // period).bit_length() if region.size else 0)):
        start = period << doubling
        count = min(start, size - start)
        yield region.along(axis, start, start + count), region.along(axis, 0, count)


def _borders(command: cmd.pad, padded: Region) -> Iterator[tuple[Region, Region]]:
    """Each slab of padding, and the view that it copies. Earlier slabs copy from later ones."""
    for axis, (before, after) in enumerate(command.padding):
        part = _cropped(command, padded, axis)
        end = part.shape[axis] - after
        if command.mode == "wrap":
            yield from _periods(part.along(axis, before, end + after), axis, end - before)
            yield from _periods(part.along(axis, 0, end).flipped(axis), axis, end - before)
            continue
        for start, stop, edge in ((0, before, before), (end, end + after, end - 1)):
            border, source = part.along(axis, start, stop), part.along(axis, edge, edge + 1)
            if command.mode == "reflect":
                source = part.along(axis, 2 * edge - stop + 1, 2 * edge - start + 1).flipped(axis)
            if border.size:
                yield border, source


@lowerings.forward(cmd.pad)
def _pad(builder: Primitives, command: cmd.pad, x: Region, y: Region) -> None:
    builder.copy(_cropped(command, y, y.rank), x)
    for border, source in reversed(list(_borders(command, y))):
        if command.mode == "constant":
            builder.fill(border, command.value)
        else:
            builder.copy(border, source)


@lowerings.backward(cmd.pad)
def _pad_backward(builder: Primitives, command: cmd.pad, dy: Region, dx: Region) -> None:
    if command.mode != "constant":
        dy = builder.copied(dy, compute_dtype(dy.dtype), dy.layout.order)
        for border, source in _borders(command, dy):
            with builder.scope():
                share = border
                if border.shape != source.shape:
                    share = builder.reduced("sum", source.shape, dy.dtype, border)
                builder.map("add", source, [source, share], 1, 1)
    builder.copy(dx, _cropped(command, dy, dy.rank))

"""Joining, repeating, reordering and numbering."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nnc import cmd
from nnc.backends.lowering.backend import lowerings
from nnc.backends.lowering.primitives import WIDE, Primitives
from nnc.backends.region import Region
from nnc.core.dtypes import DType


def _places(whole: Region, parts: Sequence[Region], axis: int) -> Iterator[Region]:
    axis, start = axis % whole.rank, 0
    for part in parts:
        yield whole.along(axis, start, start := start + part.shape[axis])


@lowerings.forward(cmd.concat)
def _concat(builder: Primitives, command: cmd.concat, x: list[Region], y: Region) -> None:
    for part, place in zip(x, _places(y, x, command.axis), strict=True):
        builder.copy(place, part)


@lowerings.backward(cmd.concat)
def _concat_backward(
    builder: Primitives, command: cmd.concat, dy: Region, x: list[Region], dx: list[Region | None]
) -> None:
    for gradient, place in zip(dx, _places(dy, x, command.axis), strict=True):
        if gradient:
            builder.copy(gradient, place)


def _copies(whole: Region, axis: int, size: int) -> Region:
    """With a new first axis that counts the pieces of `size` along `axis`."""
    piece = whole.along(axis, 0, size)
    count, stride = whole.shape[axis] // size, size * whole.strides[axis]
    return whole.strided((count, *piece.shape), (stride, *piece.strides))


@lowerings.forward(cmd.tile)
def _tile(builder: Primitives, command: cmd.tile, x: Region, y: Region) -> None:
    if not y.size:
        return
    builder.copy(y.strided(x.shape, y.strides), x)
    for axis in reversed(range(y.rank)):
        grown = y.strided((*x.shape[:axis], *y.shape[axis:]), y.strides)
        copies = _copies(grown, axis, x.shape[axis])
        builder.copy(copies.along(0, 1, copies.shape[0]), copies.along(0, 0, 1))


@lowerings.backward(cmd.tile)
def _tile_backward(builder: Primitives, command: cmd.tile, dy: Region, dx: Region) -> None:
    if not dy.size:
        builder.fill(dx, 0)
        return
    for axis, size in enumerate(dx.shape):
        if size < dy.shape[axis]:
            total = builder.like(dy.along(axis, 0, size), WIDE)
            builder.reduce("sum", _copies(total, axis, size), _copies(dy, axis, size))
            dy = total
    builder.copy(dx, dy)


@lowerings.forward(cmd.flip)
def _flip(builder: Primitives, command: cmd.flip, x: Region, y: Region) -> None:
    builder.copy(y, x.flipped(*command.axes(x.rank)))


@lowerings.backward(cmd.flip)
def _flip_backward(builder: Primitives, command: cmd.flip, dy: Region, dx: Region) -> None:
    _flip(builder, command, dy, dx)


@lowerings.forward(cmd.trilu)
def _trilu(builder: Primitives, command: cmd.trilu, x: Region, y: Region) -> None:
    if not y.size:
        return
    rows, columns = x.shape[-2:]
    # A flag for each diagonal, from the lowest on, seen with each row one place further back.
    dropped = builder.filled((rows + columns,), DType.BOOL, command.upper)
    boundary = max(command.k + rows - 1 + (not command.upper), 0)
    builder.fill(dropped[min(boundary, dropped.size) :], not command.upper)
    builder.map("masked_fill", y, [x, dropped.strided((rows, columns), (-1, 1), rows - 1)], 0)


@lowerings.backward(cmd.trilu)
def _trilu_backward(builder: Primitives, command: cmd.trilu, dy: Region, dx: Region) -> None:
    _trilu(builder, command, dy, dx)


@lowerings.forward(cmd.arange)
def _arange(builder: Primitives, command: cmd.arange, y: Region) -> None:
    numbers = builder.arange(y.size, WIDE if y.dtype.is_float else DType.INT64)
    builder.map("affine", y, [numbers], command.step, command.start)


@lowerings.forward(cmd.one_hot)
def _one_hot(
    builder: Primitives, command: cmd.one_hot, indices: Region, values: Region | None, y: Region
) -> None:
    axis = command.axis % y.rank
    y = y.permute((*range(axis), *range(axis + 1, y.rank), axis))
    origin, classes = builder.filled((), DType.INT64, 0), builder.arange(y.shape[-1], DType.INT64)
    marked = builder.mapped("offset_by_index", DType.INT64, [indices, origin], y.shape[-1], 1)
    is_marked = builder.like(y, DType.BOOL)
    builder.map("equal", is_marked, [marked[..., None], classes])
    if values:
        builder.map("where", y, [is_marked, values[1], values[0]])
    else:
        builder.copy(y, is_marked)

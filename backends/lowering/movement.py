"""Data movement, as copies between views."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nnc import cmd
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings, self_adjoint
from nnc.backends.region import Region
from nnc.commands.movement import Rearrangement
from nnc.core.dtypes import DType


@lowerings.forward(cmd.transpose, cmd.format_transform, cmd.permute)
def _rearrange(builder: Primitives, command: Rearrangement, x: Region, y: Region) -> None:
    builder.copy(y, x.permute(command.order(x.rank)))


@lowerings.backward(cmd.transpose, cmd.format_transform, cmd.permute)
def _rearrange_backward(
    builder: Primitives, command: Rearrangement, dy: Region, dx: Region
) -> None:
    builder.copy(dx.permute(command.order(dx.rank)), dy)


@lowerings.forward(cmd.detach)
def _detach(builder: Primitives, command: cmd.detach, x: Region, y: Region) -> None:
    builder.copy(y, x)


@lowerings.forward(cmd.noop)
def _noop(builder: Primitives, command: cmd.noop) -> None:
    pass


def _cropped(command: cmd.pad, padded: Region, axes: int) -> Region:
    """Views `padded` without the padding of its first `axes` axes."""
    for axis, (before, after) in enumerate(command.padding[:axes]):
        padded = padded.along(axis, before, padded.shape[axis] - after)
    return padded


def _periods(region: Region, axis: int, period: int) -> Iterator[tuple[Region, Region]]:
    """Yields borders that repeat the first `period` elements. Each copy doubles the filled part."""
    size = region.shape[axis]
    for doubling in reversed(range(((size - 1) // period).bit_length() if region.size else 0)):
        start = period << doubling
        count = min(start, size - start)
        yield region.along(axis, start, start + count), region.along(axis, 0, count)


def _borders(command: cmd.pad, padded: Region) -> Iterator[tuple[Region, Region]]:
    """Yields each border and the view that it copies. Fill them in reverse order.

    An earlier border may copy from a later one.
    """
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


def _concat_slices(whole: Region, parts: Sequence[Region], axis: int) -> Iterator[Region]:
    axis, start = axis % whole.rank, 0
    for part in parts:
        yield whole.along(axis, start, start := start + part.shape[axis])


@lowerings.forward(cmd.concat)
def _concat(builder: Primitives, command: cmd.concat, x: list[Region], y: Region) -> None:
    for part, piece in zip(x, _concat_slices(y, x, command.axis), strict=True):
        builder.copy(piece, part)


@lowerings.backward(cmd.concat)
def _concat_backward(
    builder: Primitives, command: cmd.concat, dy: Region, x: list[Region], dx: list[Region | None]
) -> None:
    for gradient, piece in zip(dx, _concat_slices(dy, x, command.axis), strict=True):
        if gradient:
            builder.copy(gradient, piece)


def _repetitions(whole: Region, axis: int, size: int) -> Region:
    """Views `whole` as its pieces of `size` along `axis`, indexed by a new first axis."""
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
        copies = _repetitions(grown, axis, x.shape[axis])
        builder.copy(copies.along(0, 1, copies.shape[0]), copies.along(0, 0, 1))


@lowerings.backward(cmd.tile)
def _tile_backward(builder: Primitives, command: cmd.tile, dy: Region, dx: Region) -> None:
    if not dy.size:
        builder.fill(dx, 0)
        return
    for axis, size in enumerate(dx.shape):
        if size < dy.shape[axis]:
            total = builder.like(dy.along(axis, 0, size), WIDE)
            builder.reduce("sum", _repetitions(total, axis, size), _repetitions(dy, axis, size))
            dy = total
    builder.copy(dx, dy)


@self_adjoint(cmd.flip)
def _flip(builder: Primitives, command: cmd.flip, x: Region, y: Region) -> None:
    builder.copy(y, x.flipped(*command.axes(x.rank)))


@self_adjoint(cmd.trilu)
def _trilu(builder: Primitives, command: cmd.trilu, x: Region, y: Region) -> None:
    if not y.size:
        return
    rows, columns = x.shape[-2:]
    # The mask has one flag for each diagonal, from the lowest up. A row stride of -1 views it as a
    # matrix.
    dropped = builder.filled((rows + columns,), DType.BOOL, command.upper)
    boundary = max(command.k + rows - 1 + (not command.upper), 0)
    builder.fill(dropped[min(boundary, dropped.size) :], not command.upper)
    builder.map("masked_fill", y, [x, dropped.strided((rows, columns), (-1, 1), rows - 1)], 0)

"""Rearranging, padding and converting: all of them copies between views."""

from __future__ import annotations

from collections.abc import Iterator

from nnc import cmd
from nnc.backends.lowering.backend import lowerings
from nnc.backends.lowering.primitives import Primitives, compute_dtype
from nnc.backends.region import Region
from nnc.commands.movement import Rearrangement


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

"""Commands that move or make data."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.ranges import within
from nnc.commands import movement
from nnc.commands.movement import Rearrangement, index_select, pad
from nnc.core.dtypes import Array

_NUMPY_MODES: dict[str, Any] = {"replicate": "edge", "reflect": "reflect", "wrap": "wrap"}


def _sources(indices: Array, size: int) -> list[tuple[Array, Array | None]]:
    """The rows that each index reads, with their weights if they are blended."""
    blends = indices.dtype.kind == "f"
    within("indices", indices, 0 if blends else -size, size)
    if not blends:
        return [(indices.ravel(), None)]
    fraction, whole = np.modf(indices.ravel())
    row = whole.astype(np.int64)
    return [(row, 1 - fraction), (np.minimum(row + 1, size - 1), fraction)]


def _picks_last(picked: Array, shape: tuple[int, ...], axis: int, count: int) -> Array:
    """A view of what was picked from a tensor of `shape`, with one last axis for the picks."""
    axis %= len(shape)
    return np.moveaxis(picked.reshape(*shape[:axis], count, *shape[axis + 1 :]), axis, -1)


@forward(index_select)
def _index_select(command: index_select, x: Array, indices: Array, y: Array) -> None:
    table = np.moveaxis(x, command.axis, -1)
    first, *others = (
        table[..., row] if weight is None else table[..., row] * weight
        for row, weight in _sources(indices, table.shape[-1])
    )
    _picks_last(y, x.shape, command.axis, indices.size)[...] = sum(others, first)


@backward(index_select)
def _index_select_backward(
    command: index_select, dy: Array, indices: Array, dx: Array, dindices: None
) -> None:
    table = np.moveaxis(dx, command.axis, -1)
    dy = _picks_last(dy, dx.shape, command.axis, indices.size)
    table[...] = 0
    for row, weight in _sources(indices, table.shape[-1]):
        shares = dy if weight is None else dy * weight
        np.add.at(table.T, row, shares.T)


@forward(movement.set)
def _set(command: movement.set, y: list[Array]) -> None:
    for target in y:
        target[...] = command.value


@forward(movement.transpose, movement.format_transform, movement.permute)
def _rearrange(command: Rearrangement, x: Array, y: Array) -> None:
    y[...] = x.transpose(command.order(x.ndim))


@backward(movement.transpose, movement.format_transform, movement.permute)
def _rearrange_backward(command: Rearrangement, dy: Array, dx: Array) -> None:
    dx.transpose(command.order(dx.ndim))[...] = dy


def _origins(command: pad, x: Array) -> Array:
    """The flat index in `x` of each padded element, or `x.size` for the constant."""
    origins = np.arange(x.size).reshape(x.shape)
    if not x.ndim:
        return origins
    if command.mode == "constant":
        return np.pad(origins, command.padding, constant_values=x.size)
    return np.pad(origins, command.padding, _NUMPY_MODES[command.mode])


@forward(pad)
def _pad(command: pad, x: Array, y: Array) -> None:
    constant = np.array(command.value if command.mode == "constant" else 0, x.dtype)
    y[...] = np.append(x, constant)[_origins(command, x)]


@backward(pad)
def _pad_backward(command: pad, dy: Array, dx: Array) -> None:
    sums = np.bincount(_origins(command, dx).ravel(), dy.ravel(), dx.size + 1)
    dx[...] = sums[:-1].reshape(dx.shape)


@forward(movement.noop)
def _noop(command: movement.noop) -> None:
    pass

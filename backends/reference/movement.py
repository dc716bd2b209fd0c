"""Data movement."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.sums import sum_into
from nnc.backends.reference.elementwise import unary
from nnc.commands.movement import Rearrangement
from nnc.core.dtypes import Array

_NUMPY_MODES: dict[str, Any] = {"replicate": "edge", "reflect": "reflect", "wrap": "wrap"}


@forward(cmd.transpose, cmd.format_transform, cmd.permute)
def _rearrange(command: Rearrangement, x: Array, y: Array) -> None:
    y[...] = x.transpose(command.order(x.ndim))


@backward(cmd.transpose, cmd.format_transform, cmd.permute)
def _rearrange_backward(command: Rearrangement, dy: Array, dx: Array) -> None:
    dx.transpose(command.order(dx.ndim))[...] = dy


def _origins(command: cmd.pad, x: Array) -> Array:
    """Returns each padded element's flat index in `x`, or `x.size` for the constant."""
    origins = np.arange(x.size).reshape(x.shape)
    if not x.ndim:
        return origins
    if command.mode == "constant":
        return np.pad(origins, command.padding, constant_values=x.size)
    return np.pad(origins, command.padding, _NUMPY_MODES[command.mode])


@forward(cmd.pad)
def _pad(command: cmd.pad, x: Array, y: Array) -> None:
    constant = np.array(command.value if command.mode == "constant" else 0, x.dtype)
    y[...] = np.append(x, constant)[_origins(command, x)]


@backward(cmd.pad)
def _pad_backward(command: cmd.pad, dy: Array, dx: Array) -> None:
    sums = np.bincount(_origins(command, dx).ravel(), dy.ravel(), dx.size + 1)
    dx[...] = sums[:-1].reshape(dx.shape)


@forward(cmd.detach)
def _detach(command: cmd.detach, x: Array, y: Array) -> None:
    y[...] = x


@forward(cmd.noop)
def _noop(command: cmd.noop) -> None:
    pass


@forward(cmd.concat)
def _concat(command: cmd.concat, x: list[Array], y: Array) -> None:
    y[...] = np.concatenate(x, command.axis)


@backward(cmd.concat)
def _concat_backward(
    command: cmd.concat, dy: Array, x: list[Array], dx: list[Array | None]
) -> None:
    ends = np.cumsum([part.shape[command.axis] for part in x])
    for gradient, part in zip(dx, np.split(dy, ends[:-1], command.axis), strict=True):
        sum_into(gradient, part)


@forward(cmd.tile)
def _tile(command: cmd.tile, x: Array, y: Array) -> None:
    y[...] = np.tile(x, command.repeats)


@backward(cmd.tile)
def _tile_backward(command: cmd.tile, dy: Array, dx: Array) -> None:
    origins = np.tile(np.arange(dx.size).reshape(dx.shape), command.repeats)
    dx[...] = np.bincount(origins.ravel(), dy.ravel(), dx.size).reshape(dx.shape)


def _triangle(x: Array, upper: bool, k: int) -> Array:
    diagonals = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return np.where(diagonals >= k if upper else diagonals <= k, x, np.zeros_like(x))


unary(cmd.flip, np.flip, np.flip)
unary(cmd.trilu, _triangle, _triangle)

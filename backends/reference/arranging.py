"""Commands that join, repeat, reorder or number elements."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.elementwise import unary
from nnc.backends.reference.sums import sum_into
from nnc.core.dtypes import Array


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


@forward(cmd.arange)
def _arange(command: cmd.arange, y: Array) -> None:
    start, step = np.array([command.start, command.step], float if y.dtype.kind == "f" else int)
    y[...] = start + np.arange(y.size) * step


@forward(cmd.one_hot)
def _one_hot(command: cmd.one_hot, indices: Array, values: Array | None, y: Array) -> None:
    classes, indices = np.arange(command.depth), indices[..., None]
    is_marked = (indices == classes) | (indices == classes - command.depth)
    np.moveaxis(y, command.axis, -1)[...] = is_marked if values is None else values[is_marked * 1]

"""Lossy compression of activations."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.core.dtypes import Array

_TILE = np.dtype([("low", "<f2"), ("high", "<f2"), ("codes", "<u4")])


@forward(cmd.compression_lssc)
def _compress(command: cmd.compression_lssc, x: Array, y: Array) -> None:
    height, width = x.shape[-2:]
    down, across, row, column = np.indices((*y.shape[-3:-1], 4, 4)).reshape(4, *y.shape[-3:-1], 16)
    inside = (4 * down + row < height) & (4 * across + column < width)
    cells = x[..., 4 * down + row * inside, 4 * across + column * inside]
    low, high = cells.min(-1, keepdims=True), cells.max(-1, keepdims=True)
    codes = np.nan_to_num(np.floor(3 * (cells - low) / np.maximum(high - low, 1e-6) + 0.5))
    tiles = y.view(_TILE)
    tiles["low"], tiles["high"] = low, high
    tiles["codes"] = (codes * 4.0 ** np.arange(16)).sum(-1, keepdims=True)


@backward(cmd.compression_lssc)
def _expand(command: cmd.compression_lssc, dy: Array, dx: Array) -> None:
    row, column = np.indices(dx.shape[-2:])
    tiles = dy.view(_TILE)[..., row // 4, column // 4, 0]
    low, high = (tiles[end].astype(np.float64) for end in ("low", "high"))
    codes = tiles["codes"] >> 2 * (row % 4 * 4 + column % 4) & 3
    dx[...] = low + codes * (high - low) / 3

"""Counting values by range."""

from __future__ import annotations

import math

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import forward
from nnc.core.dtypes import Array
from nnc.core.errors import BoundsError


def _cells(command: cmd.histogram, x: Array, edges: Array | None, count: int) -> Array:
    low, high = command.bounds
    if edges is not None:
        for step in np.diff(edges)[~(edges[1:] > edges[:-1])]:
            raise BoundsError(f"edges must increase by steps above 0, found {step}")
        return np.asarray(np.searchsorted(edges, x, "right") - (x == edges[-1]))
    if command.mode == "even":
        bins = np.minimum(np.floor((x - low) * command.bins / (high - low)), command.bins - 1)
        return np.select([x < low, x > high], [0, command.bins + 1], 1 + bins)
    middle, steps = count // 2 - 1, np.ceil(np.log(abs(x) / low) / math.log(command.rate))
    return np.asarray(middle + np.sign(x) * np.clip(steps, 0, middle))


@forward(cmd.histogram)
def _histogram(
    command: cmd.histogram, x: Array, edges: Array | None, counts: Array, stats: Array | None
) -> None:
    x = x.ravel()
    cells = np.where(np.isnan(x), counts.size - 1, _cells(command, x, edges, counts.size))
    counts[...] = np.bincount(cells.astype(np.int64), minlength=counts.size)
    if stats is not None:
        stats[...] = x.min(), x.max(), x.sum(), (x * x).sum()

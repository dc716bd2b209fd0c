"""Sorting, and selection by rank."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.indexing import gather_backward
from nnc.core.dtypes import Array


@forward(cmd.top_k)
def _top_k(command: cmd.top_k, x: Array, y: Array, indices: Array) -> None:
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if command.largest else ranks, command.axis, kind="stable")
    indices[...] = order.take(np.arange(command.k), command.axis)
    y[...] = np.take_along_axis(x, indices, command.axis)


@backward(cmd.top_k)
def _top_k_backward(command: cmd.top_k, dy: Array, indices: Array, dx: Array) -> None:
    gather_backward(cmd.gather_elements(command.axis), dy, indices, dx, None)

"""Copies of strided views."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.core.dtypes import Array, DType


def _positions(command: cmd.strided_copy) -> Array:
    """Returns the row-major position in `x` of each element of the view."""
    layout, start = command.window(DType.INT64)
    strides = np.array(layout.strides, np.int64)
    return np.asarray(start + np.tensordot(strides, np.indices(layout.shape), 1))


@forward(cmd.strided_copy)
def _strided_copy(command: cmd.strided_copy, x: Array, y: Array) -> None:
    y[...] = x.ravel()[_positions(command)]


@backward(cmd.strided_copy)
def _strided_copy_backward(command: cmd.strided_copy, dy: Array, dx: Array) -> None:
    dx[...] = np.bincount(_positions(command).ravel(), dy.ravel(), dx.size).reshape(dx.shape)


@forward(cmd.strided_sum)
def _strided_sum(command: cmd.strided_sum, x: list[Array], y: Array) -> None:
    total = np.zeros(y.size)
    for copy, term in zip(command.copies([term.shape for term in x]), x, strict=True):
        np.add.at(total, _positions(copy).ravel(), term.ravel())
    y[...] = total.reshape(y.shape)

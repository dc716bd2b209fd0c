"""Matrix products."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.sums import sum_into
from nnc.core.dtypes import Array


def _left(command: cmd.gemm, a: Array) -> Array:
    """A view of `a`, or of its gradient, as [..., rows, depth]."""
    if a.ndim == 1:
        return a[None, :]
    return a.mT if command.transpose_a else a


def _right(command: cmd.gemm, b: Array) -> Array:
    """A view of `b`, or of its gradient, as [..., depth, columns]."""
    if b.ndim == 1:
        return b[:, None]
    return b.mT if command.transpose_b else b


@forward(cmd.gemm)
def _gemm(command: cmd.gemm, a: Array, b: Array, bias: Array | None, y: Array) -> None:
    y[...] = (_left(command, a) @ _right(command, b)).reshape(y.shape)
    if bias is not None:
        y += bias


@backward(cmd.gemm)
def _gemm_backward(
    command: cmd.gemm,
    dy: Array,
    a: Array,
    b: Array,
    da: Array | None,
    db: Array | None,
    dbias: Array | None,
) -> None:
    sum_into(dbias, dy)
    left, right = _left(command, a), _right(command, b)
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    dy = dy.reshape(*batch, left.shape[-2], right.shape[-1])
    if da is not None:
        sum_into(_left(command, da), dy @ right.mT)
    if db is not None:
        sum_into(_right(command, db), left.mT @ dy)

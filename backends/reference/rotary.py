"""Rotary position embeddings (RoPE)."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.sums import sum_into
from nnc.core.dtypes import Array
from nnc.core.shapes import concrete


def _tables(
    command: cmd.rotary_embedding,
    x: Array,
    positions: Array | None,
    cos: Array | None,
    sin: Array | None,
) -> list[Array]:
    """Returns the cosines for the first and the second features of the pairs, then the sines."""
    width = command.width(x.shape[-1])
    if cos is None or sin is None:
        if positions is None:
            positions = command.offset + np.arange(x.shape[-2], dtype=float)
        angles = positions[..., None] * float(command.base) ** (-np.arange(0, width, 2) / width)
        angles = angles.reshape(concrete(command.table_shape(x.shape, positions.shape)))
        cos, sin = np.cos(angles), np.sin(angles)
    halves = command.halves(width) if cos.shape[-1] == width else [slice(None)] * 2
    return [table[..., half] for table in (cos, sin) for half in halves]


@forward(cmd.rotary_embedding)
def _rotary_embedding(
    command: cmd.rotary_embedding,
    x: Array,
    positions: Array | None,
    cos: Array | None,
    sin: Array | None,
    y: Array,
) -> None:
    a, b = command.halves(command.width(x.shape[-1]))
    cos_a, cos_b, sin_a, sin_b = _tables(command, x, positions, cos, sin)
    y[...] = x
    y[..., a] = x[..., a] * cos_a - x[..., b] * sin_a
    y[..., b] = x[..., b] * cos_b + x[..., a] * sin_b


@backward(cmd.rotary_embedding)
def _rotary_embedding_backward(
    command: cmd.rotary_embedding,
    dy: Array,
    x: Array,
    positions: Array | None,
    cos: Array | None,
    sin: Array | None,
    dx: Array | None,
    dpositions: None,
    dcos: Array | None,
    dsin: Array | None,
) -> None:
    width = command.width(x.shape[-1])
    a, b = command.halves(width)
    if dx is not None:
        cos_a, cos_b, sin_a, sin_b = _tables(command, x, positions, cos, sin)
        dx[...] = dy
        dx[..., a] = dy[..., a] * cos_a + dy[..., b] * sin_b
        dx[..., b] = dy[..., b] * cos_b - dy[..., a] * sin_a
    for gradient, of_a, of_b in (
        (dcos, dy[..., a] * x[..., a], dy[..., b] * x[..., b]),
        (dsin, -dy[..., a] * x[..., b], dy[..., b] * x[..., a]),
    ):
        if gradient is not None and gradient.shape[-1] == width:
            sum_into(gradient[..., a], of_a)
            sum_into(gradient[..., b], of_b)
        else:
            sum_into(gradient, of_a + of_b)

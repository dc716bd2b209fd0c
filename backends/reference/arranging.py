"""Commands that join, repeat, reorder or number elements."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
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

"""Commands that fill a tensor with values that they generate."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import forward
from nnc.core.dtypes import Array


@forward(cmd.set)
def _set(command: cmd.set, y: list[Array]) -> None:
    for target in y:
        target[...] = command.value


@forward(cmd.arange)
def _arange(command: cmd.arange, y: Array) -> None:
    if y.dtype.kind == "f":
        y[...] = float(command.start) + np.arange(y.size) * float(command.step)
    else:  # in 64 bits, which wrap around when stored
        start, step = (np.uint64(int(each) % 2**64) for each in (command.start, command.step))
        y[...] = start + np.arange(y.size, dtype=np.uint64) * step


@forward(cmd.one_hot)
def _one_hot(command: cmd.one_hot, indices: Array, values: Array | None, y: Array) -> None:
    classes, indices = np.arange(command.depth), indices[..., None]
    is_marked = (indices == classes) | (indices == classes - command.depth)
    np.moveaxis(y, command.axis, -1)[...] = is_marked if values is None else values[is_marked * 1]

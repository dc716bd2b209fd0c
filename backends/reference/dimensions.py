"""The definition of a dimension. It only copies, since the runtime is what reads the size."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.reference.adapter import forward
from nnc.core.dtypes import Array


@forward(cmd.dimension)
def _dimension(command: cmd.dimension, x: Array, y: Array) -> None:
    y[...] = x

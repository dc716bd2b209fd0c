"""The definition of a dimension. It only copies, since the runtime is what reads the size."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region


@lowerings.forward(cmd.dimension)
def _dimension(builder: Primitives, command: cmd.dimension, x: Region, y: Region) -> None:
    builder.copy(y, x)

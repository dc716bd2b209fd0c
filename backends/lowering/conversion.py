"""Conversion between dtypes, which the `copy` primitive does."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region


@lowerings.forward(cmd.datatype_conversion)
def _convert(builder: Primitives, command: cmd.datatype_conversion, x: Region, y: Region) -> None:
    builder.copy(y, x)


@lowerings.backward(cmd.datatype_conversion)
def _convert_backward(
    builder: Primitives, command: cmd.datatype_conversion, dy: Region, dx: Region
) -> None:
    builder.copy(dx, dy)

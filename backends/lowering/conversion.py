"""Conversion between dtypes, which the `copy` primitive does."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.lowering.registry import self_adjoint
from nnc.backends.region import Region


@self_adjoint(cmd.datatype_conversion)
def _convert(builder: Primitives, command: cmd.datatype_conversion, x: Region, y: Region) -> None:
    builder.copy(y, x)

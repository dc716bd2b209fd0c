"""Conversion between dtypes, which the `copy` primitive does."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.lowering.registry import lowerings, self_adjoint
from nnc.backends.region import Region
from nnc.core.dtypes import DType


@self_adjoint(cmd.datatype_conversion)
def _convert(builder: Primitives, command: cmd.datatype_conversion, x: Region, y: Region) -> None:
    builder.copy(y, x)


@lowerings.forward(cmd.bitcast)
def _bitcast(builder: Primitives, command: cmd.bitcast, x: Region, y: Region) -> None:
    # As integers, since a copy of 16-bit floats may change the payload of a NaN.
    bits = DType(f"uint{8 * x.dtype.itemsize}")
    builder.copy(y if y.dtype is DType.BOOL else y.reinterpreted(bits), x.reinterpreted(bits))

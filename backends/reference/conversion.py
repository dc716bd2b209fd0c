"""Conversions. Unlike other commands they avoid float64 copies, which would round twice."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.builder import Builder
from nnc.backends.callbacks import emit_python
from nnc.backends.reference.adapter import implementations
from nnc.backends.region import Region
from nnc.core.dtypes import Array, DType
from nnc.core.storage import host_array


def _rounded_to_odd(x: Array) -> Array:
    """Rounds `x` to float32 by round-to-odd, so that a later rounding to 16 bits is correct."""
    nearest = x.astype(np.float32)
    # Python compares an int with a float exactly.
    exact, rounded = (abs(v.astype(object)) for v in (x, nearest))
    grew, shrank = rounded > exact, rounded < exact
    odd: Array = (nearest.view(np.uint32) - grew) | (grew | shrank)
    return odd.view(np.float32)


@implementations.forward(cmd.datatype_conversion)
def _convert(builder: Builder, command: cmd.datatype_conversion, x: Region, y: Region) -> None:
    def convert(addresses: list[int]) -> None:
        values = host_array(addresses[0], x.layout, writable=False).ravel()
        with np.errstate(all="ignore"):
            if x.dtype.is_float:
                values = values.astype(np.float64)
            if y.dtype is DType.UINT32:  # out of its range, NumPy's result varies with the layout
                values = values.astype(np.int64)
            if y.dtype is DType.BFLOAT16:
                values = _rounded_to_odd(values)
            host_array(addresses[1], y.layout, writable=True)[...] = values.reshape(y.shape)

    emit_python(builder, convert, [x, y])


@implementations.backward(cmd.datatype_conversion)
def _convert_back(
    builder: Builder, command: cmd.datatype_conversion, dy: Region, dx: Region
) -> None:
    _convert(builder, command, dy, dx)


@implementations.forward(cmd.bitcast)
def _bitcast(builder: Builder, command: cmd.bitcast, x: Region, y: Region) -> None:
    def copy(addresses: list[int]) -> None:
        bits = host_array(addresses[0], x.layout, writable=False).view(f"u{x.dtype.itemsize}")
        target = host_array(addresses[1], y.layout, writable=True)
        (target if y.dtype is DType.BOOL else target.view(bits.dtype))[...] = bits

    emit_python(builder, copy, [x, y])

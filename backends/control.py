"""Control steps, as `native/runtime/control.h` defines them."""

from __future__ import annotations

from collections.abc import Mapping

from nnc.backends.builder import Builder, Subprogram
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.native import ffi


def control_step(builder: Builder, fields: Mapping[str, int], operand: Layout | None) -> Subprogram:
    """One control step, whose operand is buffer 1. `fields` are those of `nnc_control`."""
    control = ffi.new("nnc_control *", dict(fields))
    control.reads_bool = operand is not None and operand.dtype is DType.BOOL
    control.copy = builder.copy_to_host
    builder.emit(ffi.NULL, control, *([Region(1, 0, operand)] if operand else []))
    return builder.finish()

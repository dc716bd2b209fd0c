"""Plans a linear layer's gradients so that they skip rows of zeros: see nonzero_rows.h."""

from __future__ import annotations

from nnc.backends.cpu import contraction
from nnc.backends.cpu.blocking import FEW_ROWS, Skip
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.lowering.primitives import NO_EPILOGUE, LinearGradients, compute_dtype
from nnc.core.dtypes import DType
from nnc.native import ffi, lib

# With fewer features on either side, looking at a row costs much of what multiplying it would.
LEAST_FEATURES = 64
HEADER_WORDS = ffi.sizeof("nnc_row_list") // DType.INT64.itemsize


def emit(builder: CpuPrimitives, job: LinearGradients) -> bool:
    dy, x, w, dx, dw = job
    real, scanned = compute_dtype(dy.dtype), [dy, x] if dw else [dy]
    if dy.shape[0] <= FEW_ROWS or min(w.shape) < LEAST_FEATURES:
        return False
    if any(each.dtype is not real or each.strides[1] != 1 for each in scanned):
        return False
    # The planner would not keep such products in the form that skipping needs.
    if builder.is_constant(dy) or any(each.layout.is_broadcast for each in (dy, x, w)):
        return False
    row_list = builder.scratch((HEADER_WORDS + dy.shape[0],), DType.INT64)
    fields = {
        "row_count": dy.shape[0],
        "lengths": [each.shape[1] for each in scanned],
        "row_strides": [each.strides[0] * real.itemsize for each in scanned],
    }
    builder.launch("nonzero_rows", real, "nnc_nonzero_rows", fields, row_list, *scanned)
    # The axes are [row, input feature, output feature].
    if dx:
        with builder.scope():
            skip = Skip(lib.NNC_ZERO_ROWS, row_list)
            contraction.emit(builder, dx[:, :, None], dy[:, None], w[None], NO_EPILOGUE, skip)
    if dw:
        with builder.scope():
            skip = Skip(lib.NNC_ZERO_STEPS, row_list)
            contraction.emit(builder, dw[None], x[:, :, None], dy[:, None], NO_EPILOGUE, skip)
    return True

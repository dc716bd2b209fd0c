"""Scans: kernels that are serial along one axis, and parallel across the others."""

from __future__ import annotations

from typing import Any

from nnc.backends.axes import DTYPE_CODES, axes_of, coalesce, count, loop_nest, single
from nnc.backends.lowering.primitives import Primitives, wide_dtype
from nnc.backends.region import Region
from nnc.core.traced import larger, smaller
from nnc.native import lib

# So many items are enough work for all cores.
_LEAST_ITEMS = 32


def scan(builder: Primitives, kernel: str, axis: int, *operands: Region, **fields: Any) -> None:
    """Runs a kernel of shared/scan_kernels.h. All operands broadcast to the second, the source."""
    source = operands[1]
    if not source.size:
        return
    whole = [region.broadcast_to(source.shape) for region in operands]
    firsts = [region.along(axis, 0, 1) for region in whole]
    across, *outer = coalesce(axes_of(firsts[1].shape, firsts), by=1) or [single(len(operands))]
    along = [region.strides[axis] * region.dtype.itemsize for region in whole]
    are_neighbours = source.shape[axis] == 1 or abs(across.strides[1]) < abs(along[1])
    most = lib.NNC_SCAN_LINES
    if "update" in fields:  # a scatter keeps no total for each line, and so may take more
        most *= larger(across.size // (most * _LEAST_ITEMS), 1)
    run = smaller(builder.run_length, most) if are_neighbours else 1
    starts = [across.tiles(run), *outer]
    fields |= {
        "along": (source.shape[axis], along),
        "across": across,
        "run": run,
        "starts": loop_nest(starts),
        "dtype": DTYPE_CODES[source.dtype],
    }
    real, cost = wide_dtype(source.dtype), 4 * run * source.shape[axis]
    builder.for_each(kernel, real, "nnc_scan", fields, count(starts), cost, *operands)

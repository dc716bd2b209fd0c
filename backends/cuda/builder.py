"""The primitives on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

import numpy as np

from nnc.backends import reductions
from nnc.backends.axes import (
    axes_of,
    ceil_div,
    coalesce,
    count,
    dtype_codes,
    loop_nest,
    scalar_fields,
    scatter_fields,
    single,
    transposed_axis,
)
from nnc.backends.callbacks import emit_python
from nnc.backends.cuda import contraction, runtime
from nnc.backends.libraries import SharedLibrary
from nnc.backends.lowering.primitives import Map, Primitives, Reduction
from nnc.backends.reductions import X
from nnc.backends.region import Region
from nnc.core.dtypes import Array, DType
from nnc.core.storage import address_of
from nnc.native import CData, lib

BLOCK, WARP = lib.NNC_CUDA_BLOCK, 32
# Reductions are split until they have this many blocks, which is two waves on the largest cards.
# The number is not read from the card, so that every card gives the same bits.
WANTED_BLOCKS = 2048
_CURRENT_DEVICE = -1


class CudaBuilder(Primitives):
    slab_bytes = 256 << 20
    run_length = 1  # so that neighbouring threads touch neighbouring memory

    def __init__(
        self, tf32: bool, operand_count: int, constants: frozenset[int] = frozenset()
    ) -> None:
        super().__init__(operand_count, constants)
        self.tf32 = tf32

    @property
    def library(self) -> SharedLibrary:
        return runtime.library()

    @property
    def copy_to_host(self) -> CData:
        return runtime.api().copy

    def fresh(self, operand_count: int) -> Self:
        return type(self)(self.tf32, operand_count)

    def on_host(self, dense: Region, function: Callable[[Array], None]) -> None:
        def step(addresses: list[int]) -> None:
            # These copies are ordered with every stream of the device that the program runs on.
            array, copy = np.empty(dense.shape, dense.dtype.numpy), runtime.api().copy
            runtime.check(copy(_CURRENT_DEVICE, address_of(array), addresses[0], array.nbytes))
            function(array)
            runtime.check(copy(_CURRENT_DEVICE, addresses[0], address_of(array), array.nbytes))

        emit_python(self, step, [dense])

    def emit_map(self, job: Map) -> None:
        formula, real, outputs, inputs, scalars = job
        operands = [*outputs, *inputs]
        axes = coalesce(axes_of(outputs[0].shape, operands), by=0)
        inner, *outer = axes or [single(len(operands))]
        fields: dict[str, object] = {"dtypes": dtype_codes(operands)}
        rows = transposed_axis(inner, outer, operands)
        if formula is None and rows and min(inner.size, rows.size) >= 8:
            outer.remove(rows)
            tiles = [inner.tiles(lib.NNC_CUDA_TILE), rows.tiles(lib.NNC_CUDA_TILE), *outer]
            fields |= {"columns": inner, "rows": rows, "tiles": loop_nest(tiles)}
            self.launch("transpose", real, "nnc_cuda_transpose", fields, *operands)
        else:
            fields |= {
                "inner": inner,
                "outer": loop_nest(outer),
                "scalars": scalar_fields(scalars, real),
            }
            self.launch(f"formula_{formula or 'copy'}", real, "nnc_cuda_map", fields, *operands)

    def emit_reduce(self, job: Reduction) -> None:
        kept, (inner, *outer) = reductions.loops(job)
        outputs = count(kept)
        team = min(_power_of_two(ceil_div(inner.size, lib.NNC_CUDA_TERMS)), BLOCK)
        across = 0 < abs(kept[0].strides[X]) < abs(inner.strides[X]) and kept[0].size > 1
        if across:
            # Neighbouring threads take neighbouring outputs, a warp's worth if there are that many.
            team = min(team, BLOCK // min(_power_of_two(outputs), WARP))
        elif outputs >= WANTED_BLOCKS * BLOCK // WARP:
            team = min(team, WARP)  # there is work for all without barriers
        rounds = [inner.tiles(team * lib.NNC_CUDA_TERMS), *outer]
        blocks = ceil_div(outputs, BLOCK // team)
        # A few rounds are over sooner than a second launch.
        parts = max(min(WANTED_BLOCKS // blocks, count(rounds) // 4), 1)
        rounds_per_part = ceil_div(count(rounds), parts)
        parts = ceil_div(count(rounds), rounds_per_part)
        with reductions.two_stage(self, job, kept, parts) as stage:
            fields = stage.fields | {
                "kept": loop_nest(stage.kept),
                "reduced": inner,
                "rounds": loop_nest(rounds),
                "rounds_per_part": rounds_per_part,
                "team": team,
                "spacing": BLOCK // team if across else 1,
            }
            kernel = f"reducer_{job.reducer}"
            self.launch(kernel, job.wide, "nnc_cuda_reduce", fields, *stage.operands)

    emit_contract = contraction.emit

    def emit_gather(
        self, y: Region, x: Region, indices: Region, rows: int, row_stride: int
    ) -> None:
        axes, size = coalesce(axes_of(y.shape, [y, x, indices]), by=0), y.dtype.itemsize
        run = axes.pop(0).size if axes and axes[0].strides == (size, size, 0) else 1
        fields = {
            "runs": loop_nest(axes),
            "run_bytes": run * size,
            "row_count": rows,
            "row_stride": row_stride * size,
        }
        self.launch("gather", DType.INT64, "nnc_cuda_gather", fields, y, x, indices)

    def emit_scatter(self, dx: Region, dy: Region, indices: Region, weights: Region | None) -> None:
        self.fill(dx, 0)
        columns = coalesce(axes_of(dx.shape[1:], [dx[0], dy[0]]), by=0)
        fields = scatter_fields(dx, dy, indices) | {"columns": loop_nest(columns)}
        hits = self.scratch((4, indices.size), DType.INT64)
        sums = self.scratch((indices.size // lib.NNC_CUDA_CHUNK, count(columns)), DType.FLOAT64)
        operands = (dx, dy, indices, weights, hits, sums if sums.size else None)
        self.launch("scatter", DType.FLOAT64, "nnc_cuda_scatter", fields, *operands)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()

"""The primitives on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Self

import numpy as np

from nnc.backends.axes import axes_of, ceil_div, coalesce, count, loop_nest, scatter_fields
from nnc.backends.builder import Step
from nnc.backends.callbacks import emit_python
from nnc.backends.cuda import attention, contraction, maps, reduction, runtime, suppression
from nnc.backends.libraries import SharedLibrary
from nnc.backends.lowering.attention import FusesAttention
from nnc.backends.lowering.primitives import Epilogue, Primitives, Reduction
from nnc.backends.region import Region
from nnc.core.dtypes import Array, DType
from nnc.core.storage import address_of
from nnc.native import CData, lib

_CURRENT_DEVICE = -1


class CudaBuilder(Primitives, FusesAttention):
    slab_bytes = 256 << 20
    run_length = 1  # so that neighbouring threads touch neighbouring memory
    row_check = "require_rows"
    attends_in_16_bits = True

    def __init__(
        self, tf32: bool, operand_count: int, constants: frozenset[int] = frozenset()
    ) -> None:
        super().__init__(operand_count, constants)
        self.tf32 = tf32
        self.joins_launches = False
        """True within `side_by_side`, where maps prefer the kernel that several can share."""
        self._joinable: dict[CData, tuple[Hashable, int]] = {}

    @property
    def library(self) -> SharedLibrary:
        return runtime.library()

    @property
    def copy_to_host(self) -> CData:
        return runtime.api().copy

    def fresh(self, operand_count: int) -> Self:
        return type(self)(self.tf32, operand_count)

    def launch_joinable(
        self,
        kernel: str,
        struct: str,
        fields: dict[str, object],
        operands: Sequence[Region | None],
        most: int,
        key: Hashable = None,
    ) -> None:
        """Emits a step whose launch up to `most` steps of this kernel and `key` can share."""
        self.launch(kernel, DType.FLOAT32, struct, {**fields, "is_last": True}, *operands)
        self._joinable[self._steps[-1].arguments] = (kernel, key), most

    def side_by_side(self, lowerings: Iterable[Callable[[], None]]) -> None:
        """Runs lowerings of independent work. Those that give one joinable step share launches."""
        held: dict[tuple[Hashable, int], list[Step]] = {}
        self.joins_launches = True
        for lower in lowerings:
            before = len(self._steps)
            with self.scope():
                lower()
            if len(self._steps) == before + 1 and (
                kind := self._joinable.get(self._steps[-1].arguments)
            ):
                held.setdefault(kind, []).append(self._steps.pop())
        self.joins_launches = False
        for (_, most), steps in held.items():
            for number, step in enumerate(steps, 1):
                step.arguments.is_last = number % most == 0 or number == len(steps)
            self._steps += steps

    def on_host(self, dense: Region, function: Callable[[Array], None]) -> None:
        def step(addresses: list[int]) -> None:
            # These copies are ordered with every stream of the device that the program runs on.
            array, copy = np.empty(dense.shape, dense.dtype.numpy), runtime.api().copy
            runtime.check(copy(_CURRENT_DEVICE, address_of(array), addresses[0], array.nbytes))
            function(array)
            runtime.check(copy(_CURRENT_DEVICE, addresses[0], address_of(array), array.nbytes))

        emit_python(self, step, [dense])

    def emit_sums(self, reducers: Sequence[str], job: Reduction) -> None:
        reduction.emit(self, job._replace(reducer="_".join(reducers), results=len(reducers)))

    def stages_rows(self, real: DType, length: int, count: int) -> bool:
        padded = ceil_div(length, 4) * 4 * real.itemsize
        return real is DType.FLOAT32 and count * padded <= lib.NNC_CUDA_SHARED_BYTES

    def apply_epilogue(self, c: Region, product: Region, epilogue: Epilogue) -> None:
        if not maps.emit_epilogue(self, c, product, epilogue):
            super().apply_epilogue(c, product, epilogue)

    emit_map = maps.emit
    emit_reduce = reduction.emit
    emit_attention = attention.emit
    emit_attention_gradients = attention.emit_gradients
    emit_contract = contraction.emit
    emit_suppression = suppression.emit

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

"""The primitives on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from nnc.backends.cpu import attention, contraction, depthwise, indexing, maps, reduction, winograd
from nnc.backends.cpu.library import Library
from nnc.backends.lowering.attention import Attention
from nnc.backends.lowering.primitives import (
    Depthwise,
    Epilogue,
    Map,
    Primitives,
    Reduction,
    UnitStrideConv,
)
from nnc.backends.region import Region


class CpuBuilder(Primitives):
    def __init__(
        self, library: Library, operand_count: int, constants: frozenset[int] = frozenset()
    ) -> None:
        super().__init__(operand_count, constants)
        self._library = library

    @property
    def library(self) -> Library:
        return self._library

    def fresh(self, operand_count: int) -> Self:
        return type(self)(self.library, operand_count)

    def emit_map(self, job: Map) -> None:
        maps.emit(self, [job])

    def emit_reduce(self, job: Reduction) -> None:
        reduction.emit(self, job)

    def emit_sums(self, reducers: Sequence[str], job: Reduction) -> None:
        reduction.emit(self, job._replace(reducer="_".join(reducers), results=len(reducers)))

    def emit_contract(self, c: Region, a: Region, b: Region, epilogue: Epilogue) -> None:
        contraction.emit(self, c, a, b, epilogue)

    def prefers_winograd(self, job: UnitStrideConv, gradient: bool, worth: float = 1) -> bool:
        return winograd.pays(self, job, gradient, worth)

    def emit_winograd(self, job: UnitStrideConv, epilogue: Epilogue) -> None:
        winograd.emit(self, job, epilogue)

    def emit_winograd_gradient(self, job: UnitStrideConv, accumulates: bool) -> None:
        winograd.emit_gradient(self, job, accumulates)

    def emit_depthwise(self, job: Depthwise, epilogue: Epilogue) -> bool:
        return depthwise.emit(self, job, epilogue)

    def emit_depthwise_gradient(self, job: Depthwise) -> bool:
        return depthwise.emit_gradient(self, job)

    def emit_attention(self, y: Region, job: Attention) -> bool:
        return attention.emit(self, y, job)

    def emit_attention_gradients(
        self, job: Attention, dy: Region, gradients: Sequence[Region | None]
    ) -> bool:
        return attention.emit_gradients(self, job, dy, gradients)

    def emit_gather(
        self, y: Region, x: Region, indices: Region, rows: int, row_stride: int
    ) -> None:
        indexing.gather(self, y, x, indices, rows, row_stride)

    def emit_scatter(self, dx: Region, dy: Region, indices: Region, weights: Region | None) -> None:
        indexing.scatter(self, dx, dy, indices, weights)


class DirectBuilder(CpuBuilder):
    """Sums every convolution's products as they are defined."""

    def prefers_winograd(self, job: UnitStrideConv, gradient: bool, worth: float = 1) -> bool:
        return False

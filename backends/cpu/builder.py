"""The primitives on the CPU. Each is planned by a module of its own."""

from __future__ import annotations

from collections.abc import Sequence

from nnc.backends.cpu import (
    attention,
    contraction,
    depthwise,
    indexing,
    linear_gradients,
    maps,
    recurrence,
    reduction,
    winograd,
)
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.lowering.attention import FusesAttention
from nnc.backends.lowering.primitives import Map, Reduction, UnitStrideConv
from nnc.backends.region import Region
from nnc.core.dtypes import DType


class CpuBuilder(CpuPrimitives, FusesAttention):
    def emit_map(self, job: Map) -> None:
        maps.emit(self, [job])

    def emit_sums(self, reducers: Sequence[str], job: Reduction) -> None:
        reduction.emit(self, job._replace(reducer="_".join(reducers), results=len(reducers)))

    def emit_range_check(self, values: Region, check: object, kernel: str) -> None:
        if values.dtype is DType.INT64 and values.layout.is_contiguous:
            fields = {"check": check, "count": values.size}
            self.launch("require_indices", DType.INT64, "nnc_index_check", fields, values)
        else:
            super().emit_range_check(values, check, kernel)

    def emit_suppression(
        self, indices: Region, boxes: Region, order: Region, threshold: float
    ) -> None:
        lists, length, _ = order.shape
        fields = {"items": (lists, 1), "length": length, "threshold": threshold}
        operands = boxes, order, indices, self.like(boxes)
        self.launch("suppress", boxes.dtype, "nnc_suppression", fields, *operands)

    emit_contract = contraction.emit
    emit_linear_gradients = linear_gradients.emit
    prefers_winograd = winograd.is_faster
    emit_winograd = winograd.emit
    emit_winograd_gradient = winograd.emit_gradient
    emit_depthwise = depthwise.emit
    emit_grouped = depthwise.emit_grouped
    emit_expanded_depthwise = depthwise.emit_expanded
    emit_depthwise_gradient = depthwise.emit_gradient
    emit_attention = attention.emit
    emit_attention_gradients = attention.emit_gradients
    emit_recurrence = recurrence.emit
    emit_recurrence_gradient = recurrence.emit_gradient
    emit_gather = indexing.gather
    emit_scatter = indexing.scatter
    emit_reduce = reduction.emit


class DirectBuilder(CpuBuilder):
    """Computes every convolution directly, without Winograd's algorithm."""

    def prefers_winograd(self, job: UnitStrideConv, gradient: bool, worth: float = 1) -> bool:
        return False

"""Plans non-maximum suppression, which native/cuda/suppression.cuh explains."""

from __future__ import annotations

from nnc.backends.lowering.primitives import WIDE, Primitives
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.native import lib

GROUP = lib.NNC_NMS_GROUP


def emit(
    builder: Primitives, indices: Region, boxes: Region, order: Region, threshold: float
) -> None:
    lists, length, _ = order.shape
    kept, latest = builder.like(boxes), builder.scratch((lists, 2), DType.INT64)
    rivals, dropped = builder.like(order), builder.like(order, DType.UINT8)
    operands = (boxes, rivals, dropped, order, indices, kept, latest)

    def launch(kernel: str, first: int, count: int) -> None:
        fields = {"length": length, "first": first, "threshold": threshold}
        builder.for_each(kernel, WIDE, "nnc_suppression", fields, count, GROUP, *operands)

    launch("nms_overlap_masks", 0, order.size)
    for first in range(0, length, GROUP):
        launch("nms_select_group", first, lists)
        launch("drop_later_boxes", first, lists * max(length - first - GROUP, 0))

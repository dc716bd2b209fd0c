"""Non-maximum suppression."""

from __future__ import annotations

from nnc import cmd
from nnc.core import dims
from nnc.core.dtypes import DType
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


@converts(cmd.nms)
def _nms(op: Op, command: cmd.nms, boxes: OnnxValue, scores: OnnxValue) -> list[OnnxValue]:
    *leading, count = scores.shape
    if 0 in scores.shape:
        return [op.full(scores.shape, -1, op.result.dtype), boxes, scores]
    batch = dims.product(leading)
    lists, values = op.reshape(boxes, (batch, count, 4)), op.reshape(scores, (batch, count))
    threshold = op.tensor([command.iou_threshold], DType.FLOAT32)
    # Each row names a list, a class and a box. The lists come in order, each by falling score.
    rows = op("NonMaxSuppression", lists, op("Unsqueeze", values, [1]), [count], threshold)
    owner, chosen = (op("Gather", rows, column, axis=1) for column in (0, 2))
    is_earlier = (owner < op.arange(batch, 1)).to(DType.INT64)
    firsts = op("Gather", op.reduce("ReduceSum", is_earlier, [1], False), owner)
    rank = op.arange(op("Gather", op("Shape", rows), 0)) - firsts
    flat = op(
        "ScatterElements", op.full([batch * count], -1, DType.INT64), owner * count + rank, chosen
    )
    indices = op.reshape(flat, (batch, count))
    column = op("Unsqueeze", indices, [-1])
    kept_boxes = op(
        "Where", column < 0, 0, op("GatherND", lists, op("Max", column, 0), batch_dims=1)
    )
    kept_scores = op("Where", indices < 0, 0, op("GatherElements", values, indices, axis=1))
    return [
        op.reshape(indices, scores.shape),
        op.reshape(kept_boxes, boxes.shape),
        op.reshape(kept_scores, scores.shape),
    ]

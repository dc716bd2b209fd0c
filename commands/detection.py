"""Object detection: non-maximum suppression."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.parameters import between, or_size
from nnc.commands.framework.registry import register
from nnc.core.dtypes import DType
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, format_shape

__all__ = ["nms"]


@register
class nms(Forward):
    """Non-maximum suppression of `boxes` [N, 4], as x1, y1, x2, y2, or of a batch of such lists.

    Boxes are visited by falling score, with NaN first and the lower index first at a tie. A box is
    dropped if its intersection over union with a kept box is above the threshold. `indices` lists
    the kept boxes, padded with -1. `kept_boxes` and `kept_scores` hold their rows, padded with
    zeros.
    """

    iou_threshold: Annotated[Any, or_size(between(0, 1), floats=True)] = 0.5
    inputs = "boxes, scores"
    outputs = "indices, kept_boxes?, kept_scores?"
    backward_reads = "dkept_boxes?, dkept_scores?, indices"
    no_gradient = "indices"
    checks_values = True

    def infer(self, boxes: Spec, scores: Spec) -> Specs:
        rules.common_dtype(boxes=boxes, scores=scores)
        if scores.rank not in (1, 2):
            raise ShapeError(
                f"scores must be [N] or [batch, N], found shape {format_shape(scores.shape)}"
            )
        rules.require_shape("boxes", boxes, (*scores.shape, 4))
        return Spec(scores.shape, DType.INT64), boxes, scores

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        gradients = (
            known.get(name) for name in ("dkept_boxes", "dkept_scores", "dboxes", "dscores")
        )
        model, shape = next(filter(None, gradients), None), known["indices"].shape
        return model and Spec((*shape, 4) if slot == "boxes" else shape, model.dtype)

"""Non-maximum suppression."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.ranges import within
from nnc.core.dtypes import Array


def _kept(boxes: Array, scores: Array, threshold: float) -> list[int]:
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(-1)
    waiting, kept = np.lexsort((-scores, ~np.isnan(scores))), []
    while waiting.size:
        best, others = waiting[0], waiting[1:]
        low = np.maximum(boxes[others, :2], boxes[best, :2])
        high = np.minimum(boxes[others, 2:], boxes[best, 2:])
        common = np.maximum(high - low, 0).prod(-1)
        waiting = others[~(common / (areas[best] + areas[others] - common) > threshold)]
        kept.append(best)
    return kept


@forward(cmd.nms)
def _nms(
    command: cmd.nms,
    boxes: Array,
    scores: Array,
    indices: Array,
    kept_boxes: Array | None,
    kept_scores: Array | None,
) -> None:
    indices[...] = -1
    for batch in np.ndindex(scores.shape[:-1]):
        kept = _kept(boxes[batch], scores[batch], command.iou_threshold)
        indices[batch][: len(kept)] = kept
        for rows, source in ((kept_boxes, boxes), (kept_scores, scores)):
            if rows is not None:
                rows[batch] = 0
                rows[batch][: len(kept)] = source[batch][kept]


@backward(cmd.nms)
def _nms_backward(
    command: cmd.nms,
    dkept_boxes: Array | None,
    dkept_scores: Array | None,
    indices: Array,
    dboxes: Array | None,
    dscores: Array | None,
) -> None:
    kept = np.nonzero(within("indices", indices, -1, indices.shape[-1]) >= 0)
    for dx, dy in ((dboxes, dkept_boxes), (dscores, dkept_scores)):
        if dx is not None:
            dx[...] = 0
            if dy is not None:
                np.add.at(dx, (*kept[:-1], indices[kept]), dy[kept])

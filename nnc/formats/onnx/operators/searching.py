"""Operators whose results have sizes that depend on the elements of their inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnc import cmd
from nnc.core import dims
from nnc.core.dtypes import DType
from nnc.core.errors import ShapeError
from nnc.core.shapes import differ, format_shape
from nnc.expressions import functions
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators.reshaping import reshaped
from nnc.ir.symbols import Symbol


@operator("NonZero")
def _non_zero(op: Op, x: Symbol) -> Symbol:
    if (array := op.if_known(x)) is not None and array.dtype != object:
        return op.constant(np.argwhere(array).T, DType.INT64)
    return functions.argwhere(x).permute(1, 0)


@operator("Compress")
def _compress(op: Op, x: Symbol, condition: Symbol) -> Symbol:
    mask = op.fixed(condition)
    return functions.compress(condition if mask is None else mask, x, op.attribute("axis"))


@operator("Unique")
def _unique(op: Op, x: Symbol) -> Sequence[Symbol]:
    axis, is_sorted = op.attribute("axis"), bool(op.attribute("sorted"))
    y, indices, inverse, counts = functions.unique(x, True, True, True, axis, sorted=is_sorted)
    return y, indices, functions.ravel(inverse), counts


@operator("NonMaxSuppression")
def _non_max_suppression(
    op: Op,
    boxes: Symbol,
    scores: Symbol,
    most: Symbol | None = None,
    iou_threshold: Symbol | None = None,
    score_threshold: Symbol | None = None,
) -> Symbol:
    """Gives a row of image, class and box for each box that is kept."""
    if scores.ndim != 3 or differ(boxes.shape, (scores.shape[0], scores.shape[2], 4)):
        raise ShapeError(
            "boxes must be [batch, N, 4] and scores [batch, classes, N], "
            f"found {format_shape(boxes.shape)} and {format_shape(scores.shape)}"
        )
    images, classes, count = scores.shape
    corners = _corners(boxes, bool(op.choice("center_point_box", 0, 1)))
    corners = corners[:, None].expand(images, classes, count, 4)
    order = None
    if score_threshold:
        # Suppression takes quadratic time, and in a detector few boxes reach the threshold.
        limit = score_threshold.reshape(())
        scores = functions.where(scores > limit, scores, -np.inf)
        counts = functions.ravel((scores > limit).sum(2))
        count = op.size(functions.pad(counts, [(0, 1)]).max())
        scores, order = functions.top_k(scores, count)
        corners = op.apply(
            cmd.gather_elements(2), corners, order[..., None].expand(images, classes, count, 4)
        )
    lists = (dims.product((images, classes)), count)
    suppress = cmd.nms(_threshold(op, iou_threshold))
    kept = op.apply(suppress, reshaped(corners, (*lists, 4)), reshaped(scores, lists))
    kept = reshaped(kept, (images, classes, count))
    places = op.make(cmd.arange(), (count,), DType.INT64)
    is_chosen = (kept >= 0) & (places < (most.reshape(()) if most else 0))
    if order is not None:
        is_chosen = is_chosen & (op.apply(cmd.gather_elements(2), scores, kept) > limit)
        kept = op.apply(cmd.gather_elements(2), order, kept)
    found = functions.argwhere(is_chosen)
    return op.apply(cmd.concat(1), found[:, :2], op.apply(cmd.gather_nd(), kept, found)[:, None])


def _corners(boxes: Symbol, is_centred: bool) -> Symbol:
    """The low and then the high corner. ONNX allows any two opposite ones, or centre and size."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if is_centred:
        return functions.concat([first - second / 2, first + second / 2], -1)
    return functions.concat(
        [functions.minimum(first, second), functions.maximum(first, second)], -1
    )


def _threshold(op: Op, threshold: Symbol | None) -> Any:
    if threshold is None:
        return 0
    (value,) = op.reals(threshold.reshape(()), "iou_threshold")
    return value

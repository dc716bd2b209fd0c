"""Non-maximum suppression. Overlaps are judged in float64, whatever the dtype."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.primitives import WIDE, Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.lowering.sorting import argsort
from nnc.backends.region import Region
from nnc.core.dtypes import DType

INDEX = DType.INT64


def _as_lists(region: Region, indices: Region) -> Region:
    """Views a region as [lists, boxes, fields]."""
    region = region[..., None] if region.rank == indices.rank else region
    return region[None] if indices.rank == 1 else region


def _gather_rows(builder: Primitives, rows: Region, source: Region, indices: Region) -> None:
    """Gathers rows from each list, with zeros for an index of -1."""
    lists, length, fields = source.shape
    with builder.scope():
        padded = builder.filled((lists, length + 1, fields), rows.dtype, 0)
        builder.copy(padded[:, :-1], source)
        builder.emit_gather(rows, padded[:, :1], indices, length + 1, fields)


@lowerings.forward(cmd.nms)
def _nms(
    builder: Primitives,
    command: cmd.nms,
    boxes: Region,
    scores: Region,
    indices: Region,
    kept_boxes: Region | None,
    kept_scores: Region | None,
) -> None:
    if not indices.size:
        return
    boxes, scores = _as_lists(boxes, indices), _as_lists(scores, indices)
    order = argsort(builder, scores[..., 0], scores.shape[1])[..., None]
    ranked, chosen = builder.scratch(boxes.shape, WIDE), builder.filled(order.shape, INDEX, -1)
    _gather_rows(builder, ranked, boxes, order)
    builder.emit_suppression(chosen, ranked, order, command.iou_threshold)
    builder.copy(_as_lists(indices, indices), chosen)
    for rows, source in ((kept_boxes, boxes), (kept_scores, scores)):
        if rows:
            _gather_rows(builder, _as_lists(rows, indices), source, chosen)


@lowerings.backward(cmd.nms)
def _nms_backward(
    builder: Primitives,
    command: cmd.nms,
    dkept_boxes: Region | None,
    dkept_scores: Region | None,
    indices: Region,
    dboxes: Region | None,
    dscores: Region | None,
) -> None:
    if not indices.size:
        return
    chosen = _as_lists(indices, indices)
    lists, length, _ = chosen.shape
    builder.require_range("indices", indices, -1, length)
    # The lists lie end to end. Each has a spare row in front, which takes the gradients of index
    # -1.
    rows = builder.scratch(chosen.shape, INDEX)
    builder.map("add", rows, [chosen, builder.arange(lists, WIDE)[:, None, None]], 1, length + 1)
    builder.map("add", rows, [rows, builder.filled((), INDEX, 1)], 1, 1)
    for dx, dy in ((dboxes, dkept_boxes), (dscores, dkept_scores)):
        if dx and dy:
            fields = _as_lists(dy, indices).shape[-1]
            source = builder.dense_input(dy, dy.dtype).reshape((indices.size, fields))
            padded = builder.scratch((lists, length + 1, fields), dx.dtype)
            builder.emit_scatter(padded.reshape((indices.size + lists, fields)), source, rows, None)
            builder.copy(_as_lists(dx, indices), padded[:, 1:])
        elif dx:
            builder.fill(dx, 0)

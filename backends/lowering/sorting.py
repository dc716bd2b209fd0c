"""Sorting and top-k selection."""

from __future__ import annotations

import math

from nnc import cmd
from nnc.backends.axes import ceil_div
from nnc.backends.lowering.indexing import Selection
from nnc.backends.lowering.primitives import Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.core.dtypes import DType

# A list is split into parts with this many scores for each one that is kept. Most scores then cost
# a single comparison with the top of their part's heap.
_SCORES_PER_KEPT = 64


def argsort(builder: Primitives, scores: Region, count: int, ascending: bool = False) -> Region:
    """Returns the indices of the largest `count` scores along the last axis, or the smallest.

    If not all are wanted, a heap selects candidates from each part of a list. A bottom-up merge
    sort then puts them in order.
    """
    *outer, score_count = scores.shape
    real, lists = compute_dtype(scores.dtype), math.prod(outer)
    scores = builder.dense_input(scores, real)
    parts = max(score_count // max(_SCORES_PER_KEPT * count, 16 * builder.run_length), 1)
    length = parts * count
    order, spare = (builder.scratch((*outer, length), DType.INT64) for _ in range(2))
    fields = {"length": length, "score_count": score_count, "ascending": ascending}
    if count < score_count:
        heaps, cost = fields | {"run": count}, score_count // parts
        builder.for_each("top_k_heap", real, "nnc_sort", heaps, lists * parts, cost, order, scores)
    else:
        builder.copy(order, builder.arange(length, DType.INT64))
    for level in range((length - 1).bit_length()):
        piece = min(2 << level, builder.run_length)
        merge, items = fields | {"run": 1 << level, "piece": piece}, lists * ceil_div(length, piece)
        builder.for_each(
            "merge_sorted_runs", real, "nnc_sort", merge, items, 8 * piece, spare, scores, order
        )
        order, spare = spare, order
    return order[..., :count]


@lowerings.forward(cmd.top_k)
def _top_k(builder: Primitives, command: cmd.top_k, x: Region, y: Region, indices: Region) -> None:
    if not y.size:
        return
    axis = command.axis % x.rank
    last = (*range(axis), *range(axis + 1, x.rank), axis)
    best = argsort(builder, x.permute(last), y.shape[axis], ascending=not command.largest)
    builder.copy(indices.permute(last), best)
    Selection.along(builder, axis, indices).gather(y, x)


@lowerings.backward(cmd.top_k)
def _top_k_backward(
    builder: Primitives, command: cmd.top_k, dy: Region, indices: Region, dx: Region
) -> None:
    Selection.along(builder, command.axis, indices).checked(dx).gather_gradient(dx, dy)

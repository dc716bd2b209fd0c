"""Finds the views that a tensor's strides amount to."""

from __future__ import annotations

import functools

from nnc.core.errors import DTypeError
from nnc.core.layout import Layout
from nnc.ir.views import Expand, Permute, Reshape, Strided, View


@functools.lru_cache(maxsize=4096)
def views_between(base: Layout, layout: Layout, offset: int) -> tuple[View, ...]:
    """The views that lead from a row-major `base` to `layout` at `offset` in it.

    Reshapes, permutations and broadcasts are recognised, since their gradients need no scatter.
    """
    if base.dtype is not layout.dtype:
        raise DTypeError(f"memory that holds {base.dtype} cannot be recorded as {layout.dtype}")
    if not layout.size:
        return (Strided(layout.shape),)
    sizes = zip(layout.shape, layout.strides, strict=True)
    compact = layout._replace(shape=tuple(size if stride else 1 for size, stride in sizes))
    order = compact.order if not compact.is_contiguous else tuple(range(len(layout.shape)))
    ordered = compact.permute(order)
    views: list[View] = []
    if not (ordered.is_contiguous and ordered.size == base.size):
        views.append(Strided(ordered.shape, offset, ordered.strides))
    elif ordered.shape != base.shape:
        views.append(Reshape(ordered.shape))
    if list(order) != sorted(order):
        views.append(Permute([order.index(axis) for axis in range(len(order))]))
    if compact.shape != layout.shape:
        views.append(Expand(layout.shape))
    return tuple(views)

"""The layouts of a tensor's views, from a user's arguments. Each is checked only once."""

from __future__ import annotations

from typing import Any

from nnc.core import dims, shapes
from nnc.core.errors import ShapeError
from nnc.core.layout import Layout
from nnc.core.memo import memoized
from nnc.core.shapes import format_shape


@memoized
def selected(layout: Layout, key: object) -> tuple[Layout, int] | None:
    """The layout and offset of an index's view, or None if it has arrays or named sizes."""
    if not shapes.is_basic_index(key) or dims.mentioned(key):
        return None
    view, start = layout.select(key)
    shapes.checked(view.shape)
    return view, start


@memoized
def reshaped(layout: Layout, sizes: tuple[Any, ...]) -> Layout:
    target = tuple(shapes.whole(size, "a size") for size in shapes.unpacked(sizes))
    view = layout.reshape(shapes.concrete(shapes.reshaped(layout.shape, target)))
    if view is None:
        raise ShapeError(
            f"shape {format_shape(layout.shape)} with strides {format_shape(layout.strides)} has "
            f"no view of shape {format_shape(target)}: call contiguous() first"
        )
    return view


@memoized
def permuted(layout: Layout, axes: tuple[Any, ...]) -> Layout:
    return layout.permute(shapes.permutation(shapes.unpacked(axes), len(layout.shape)))


@memoized
def expanded(layout: Layout, sizes: tuple[Any, ...]) -> Layout:
    target = shapes.expanded(layout.shape, shapes.as_shape(shapes.unpacked(sizes)))
    return layout.broadcast_to(shapes.concrete(target))

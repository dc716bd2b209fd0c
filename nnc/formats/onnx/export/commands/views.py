"""Views, and copies through strides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnc import cmd
from nnc.core import dims, shapes
from nnc.core.dims import Size
from nnc.core.shapes import Shape
from nnc.formats.onnx.export.converter import END, Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue
from nnc.ir import views


@converts(views.Reshape, widens=False)
def _reshape(op: Op, view: views.Reshape, x: OnnxValue) -> OnnxValue:
    return op.reshape(x, op.result.shape)


@converts(views.Permute, widens=False)
def _permute(op: Op, view: views.Permute, x: OnnxValue) -> OnnxValue:
    return op.permute(x, shapes.permutation(view.axes, x.ndim))


@converts(views.Expand, widens=False)
def _expand(op: Op, view: views.Expand, x: OnnxValue) -> OnnxValue:
    return x if x.shape == op.result.shape else op("Expand", x, view.shape)


@converts(views.Slice, widens=False)
def _slice(op: Op, view: views.Slice, x: OnnxValue) -> OnnxValue:
    entries = shapes.index_entries(view.index, x.ndim)
    per_axis = zip((entry for entry in entries if entry is not None), x.shape, strict=True)
    # Going from the last axis to the first keeps the numbers of those that are still to come.
    for axis, (entry, size) in reversed(list(enumerate(per_axis))):
        if not isinstance(entry, slice):
            x = op("Gather", x, entry, axis=axis)
        elif entry != slice(None):
            x = _sliced(op, x, axis, entry, size)
    kept = (entry for entry in entries if entry is None or isinstance(entry, slice))
    added = [axis for axis, entry in enumerate(kept) if entry is None]
    return op("Unsqueeze", x, added) if added else x


def _sliced(op: Op, x: OnnxValue, axis: int, part: slice, size: Size) -> OnnxValue:
    def bounded(end: Any, default: int) -> Any:
        return default if end is None else max(-END, min(end, END)) if isinstance(end, int) else end

    if (step := bounded(part.step, 1)) > 0:
        return op.slice(x, axis, bounded(part.start, 0), bounded(part.stop, END), step)
    if part.start is None and part.stop is None:
        return op.slice(x, axis, -1, -END, step)
    # Going backwards from before the start gives nothing in NumPy, but one element in ONNX.
    start, stop = (size - 1 - end for end in shapes.slice_ends(part, size))
    return op.slice(op.flip(x, axis), axis, start, stop, -step)


@converts(views.Strided, widens=False)
def _strided(op: Op, view: views.Strided, x: OnnxValue) -> OnnxValue:
    return _through_strides(op, x, op.result.shape, *view.placement(x.shape))


@converts(cmd.strided_copy, widens=False)
def _strided_copy(op: Op, command: cmd.strided_copy, x: OnnxValue) -> OnnxValue:
    return _through_strides(op, x, op.result.shape, command.strides, command.offset)


def _through_strides(
    op: Op, x: OnnxValue, shape: Shape, strides: Sequence[Size], offset: Size
) -> OnnxValue:
    flat = op.reshape(x, [dims.product(x.shape)])
    pairs = enumerate(zip(shape, strides, strict=True))
    if all(n == 1 or stride == dims.product(shape[axis + 1 :]) for axis, (n, stride) in pairs):
        return op.reshape(op.slice(flat, 0, offset, offset + dims.product(shape)), shape)
    return op("Gather", flat, _positions(op, shape, strides, offset))


def _positions(op: Op, shape: Shape, strides: Sequence[Size], offset: Size) -> OnnxValue:
    """The index in its flat source of each element of a view."""
    positions = op.tensor(offset)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        positions += op.arange(size, len(shape) - 1 - axis).scaled(stride)
    return positions


@converts(cmd.strided_sum)
def _strided_sum(op: Op, command: cmd.strided_sum, x: list[OnnxValue]) -> OnnxValue:
    y = op.full([dims.product(op.result.shape)], 0, x[0].dtype)
    for term, strides, offset in zip(x, command.strides, command.offsets, strict=True):
        flat = [dims.product(term.shape)]
        positions = op.reshape(_positions(op, term.shape, strides, offset), flat)
        y = op("ScatterElements", y, positions, op.reshape(term, flat), reduction="add")
    return op.reshape(y, op.result.shape)

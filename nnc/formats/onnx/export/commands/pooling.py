"""Pools. Where the operators' rules for padding differ from nnc's, a Pad comes first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nnc import cmd
from nnc.commands.geometry import windows
from nnc.commands.pooling import Pool
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.formats.onnx.export.commands.convolution import (
    channels_first,
    in_layout,
    padding_of,
    window_attributes,
)
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


def _attributes(op: Op, command: Pool, x: OnnxValue) -> dict[str, Any] | None:
    """Those of the operator alone, or None if it cannot pad as the command does."""
    sweeps = command.sweeps(x.shape)
    attributes = window_attributes(sweeps)
    # ONNX Runtime wants less padding than taps, whatever the dilation.
    if not attributes["pads"] or any(max(s.before, s.after) >= s.kernel for s in sweeps):
        return None
    if command.ceil_mode:
        # Before opset 22, ONNX's shape rule keeps a last window that starts in the padding.
        if command.padding == "same" or any(s.after + s.stride > _span(s) for s in sweeps):
            return None
        attributes["ceil_mode"] = 1
    return attributes | {"kernel_shape": [each.kernel for each in sweeps]}


def _span(sweep: windows.Sweep) -> Size:
    return sweep.dilation * (sweep.kernel - 1) + 1


def _covered(command: Pool, x: OnnxValue) -> list[windows.Sweep]:
    """The sweeps with as much padding at the end as their last windows read."""
    sizes = windows.split(command.params["layout"], x.shape)[2]
    return [
        s._replace(after=dims.larger((s.outputs - 1) * s.stride + _span(s) - s.before - size, 0))
        for s, size in zip(command.sweeps(x.shape), sizes, strict=True)
    ]


def _unpadded(sweeps: Sequence[windows.Sweep]) -> dict[str, Any]:
    return window_attributes(sweeps) | {"pads": None, "kernel_shape": [s.kernel for s in sweeps]}


@converts(cmd.max_pool)
def _max_pool(op: Op, command: cmd.max_pool, x: OnnxValue) -> OnnxValue:
    if 0 in x.shape:
        return op.full(op.result.shape, 0, x.dtype)
    image = channels_first(op, command.layout, x)
    if not (attributes := _attributes(op, command, x)):
        sweeps = _covered(command, x)
        image, attributes = op.pad(image, padding_of(sweeps), -math.inf), _unpadded(sweeps)
    return in_layout(op, command.layout, op("MaxPool", image, **attributes))


@converts(cmd.average_pool)
def _average_pool(op: Op, command: cmd.average_pool, x: OnnxValue) -> OnnxValue:
    if 0 in x.shape:
        return op.full(op.result.shape, 0, x.dtype)
    image, attributes = channels_first(op, command.layout, x), _attributes(op, command, x)
    sweeps, counts_padding = _covered(command, x), command.count_include_pad
    if attributes and not (command.ceil_mode and counts_padding):
        y = op("AveragePool", image, count_include_pad=counts_padding, **attributes)
        return in_layout(op, command.layout, y)
    # The mean of a padded mask is the share of each window that counts.
    own = command.sweeps(x.shape)
    counted = [
        (0, n + s.before + s.after) if counts_padding else (s.before, s.before + n)
        for s, n in zip(own, image.shape[2:], strict=True)
    ]
    mask = op.full((1, 1, *(stop - start for start, stop in counted)), 1, x.dtype)
    sides = [
        (start, dims.larger(n + s.before + s.after - stop, 0))
        for (start, stop), s, n in zip(counted, sweeps, image.shape[2:], strict=True)
    ]
    padded = op.pad(image, padding_of(sweeps)), op.pad(mask, [(0, 0), (0, 0), *sides])
    mean, share = (op("AveragePool", each, **_unpadded(sweeps)) for each in padded)
    return in_layout(op, command.layout, mean / share)


@converts(cmd.argmax_pool)
def _argmax_pool(op: Op, command: cmd.argmax_pool, x: OnnxValue) -> OnnxValue:
    """Gathers each window, since MaxPool's indices would also count padding and channels."""
    image, sweeps = channels_first(op, command.layout, x), _covered(command, x)
    sizes, count = image.shape[2:], len(sweeps)
    numbers = op.reshape(op.arange(dims.product(sizes)), (1, 1, *sizes))
    outputs, taps = [each.outputs for each in sweeps], dims.product([s.kernel for s in sweeps])

    def windows_of(y: OnnxValue, filler: float) -> OnnxValue:
        """Returns [N, C, *windows, tap]."""
        shape, y = y.shape[:2], op.pad(y, padding_of(sweeps), filler)
        for axis, each in reversed(list(enumerate(sweeps, 2))):
            starts = op.arange(each.outputs, 1) * each.stride
            y = op("Gather", y, starts + op.arange(each.kernel) * each.dilation, axis=axis)
        order = [0, 1, *range(2, 2 + 2 * count, 2), *range(3, 2 + 2 * count, 2)]
        return op.reshape(op.permute(y, order), (*shape, *outputs, taps))

    cells, places = windows_of(image, -math.inf), windows_of(numbers, -1)
    largest = op.reduce("ReduceMax", cells, [-1])
    rank = op("Where", op("IsNaN", cells), 2, cells.equals(largest).to(DType.INT32))
    first = op("ArgMax", rank * ~(places < 0), axis=cells.ndim - 1)
    y = op("GatherElements", op.expand(places, cells.shape), first, axis=-1)
    return in_layout(op, command.layout, op("Squeeze", y, [-1]))

"""Softmax and norms."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnc import cmd
from nnc.commands.normalization import NormOverAxes
from nnc.core import dims, shapes
from nnc.core.dtypes import DType
from nnc.core.shapes import Shape
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


@converts(cmd.softmax, cmd.log_softmax)
def _softmax(op: Op, command: cmd.softmax | cmd.log_softmax, x: OnnxValue) -> OnnxValue:
    return op("Softmax" if isinstance(command, cmd.softmax) else "LogSoftmax", x, axis=command.axis)


def _normalised(
    op: Op, x: OnnxValue, axes: Sequence[int], epsilon: float, centres: bool = True
) -> OnnxValue:
    """The steps come in the order that runtimes fuse, and nnc's importer too."""
    x = x - op.reduce("ReduceMean", x, axes) if centres else x
    return x / op("Sqrt", op.reduce("ReduceMean", op("Pow", x, 2), axes) + epsilon)


def _affine(
    op: Op, y: OnnxValue, shape: Shape, scale: OnnxValue | None, bias: OnnxValue | None
) -> OnnxValue:
    y = y * op.reshape(scale, shape) if scale else y
    return y + op.reshape(bias, shape) if bias else y


def _broadcast_shape(x: OnnxValue, axes: Sequence[int]) -> Shape:
    """The shape in which a tensor over `axes` broadcasts to `x`."""
    first = min(axes, default=x.ndim)
    return tuple(x.shape[axis] if axis in axes else 1 for axis in range(first, x.ndim))


@converts(cmd.layer_norm, cmd.rmsnorm)
def _norm(
    op: Op,
    command: NormOverAxes,
    x: OnnxValue,
    scale: OnnxValue | None,
    bias: OnnxValue | None = None,
) -> OnnxValue:
    axes = command.axes(x.ndim)
    from_end = [axis - x.ndim for axis in axes]
    is_last = bool(axes) and from_end == list(range(-len(axes), 0))
    if 0 in x.shape:
        return x
    if command.centres and is_last and x.dtype is DType.FLOAT32:
        scale = scale or op.full(x.shape[axes[0] :], 1, x.dtype)
        epsilon = float(command.epsilon)
        return op("LayerNormalization", x, scale, bias, axis=from_end[0], epsilon=epsilon)
    y = _normalised(op, x, from_end, command.epsilon, command.centres)
    return _affine(op, y, _broadcast_shape(x, axes), scale, bias)


@converts(cmd.group_norm)
def _group_norm(
    op: Op, command: cmd.group_norm, x: OnnxValue, scale: OnnxValue | None, bias: OnnxValue | None
) -> OnnxValue:
    axis, groups = shapes.axis_of(command.axis, x.ndim), command.groups
    if 0 in x.shape:
        return x
    if axis == 1 and x.dtype is DType.FLOAT32:
        # GroupNormalization would need opset 21, and runtimes fuse this form, which is PyTorch's.
        rows = op.reshape(x, (x.shape[0], groups, dims.product(x.shape[1:]) // groups))
        ones, zeros = (op.tensor(np.full(groups, value), x.dtype) for value in (1, 0))
        y = op("InstanceNormalization", rows, ones, zeros, epsilon=float(command.epsilon))
    else:
        split = (
            x.shape[0],
            dims.product(x.shape[1:axis]),
            groups,
            dims.product(x.shape[axis:]) // groups,
        )
        y = _normalised(op, op.reshape(x, split), [1, 3], command.epsilon)
    return _affine(op, op.reshape(y, x.shape), _broadcast_shape(x, [axis]), scale, bias)


@converts(cmd.batch_norm)
def _batch_norm(
    op: Op,
    command: cmd.batch_norm,
    x: OnnxValue,
    scale: OnnxValue | None,
    bias: OnnxValue | None,
    mean: OnnxValue | None,
    var: OnnxValue | None,
) -> list[OnnxValue | None]:
    axis = shapes.axis_of(command.axis, x.ndim)
    shape, others = _broadcast_shape(x, [axis]), [a for a in range(x.ndim) if a != axis]
    if command.training:
        count = op.tensor(dims.product([x.shape[a] for a in others]), x.dtype)
        centred = x - op.reduce("ReduceMean", x, others)
        unbiased = op.reduce("ReduceSum", centred * centred, others, False) / (count - 1)
        found = ((mean, op.reduce("ReduceMean", x, others, False)), (var, unbiased))
        share = command.momentum
        moved = [old and old * (1 - share) + new * share for old, new in found]
        return [
            _affine(op, _normalised(op, x, others, command.epsilon), shape, scale, bias),
            *moved,
        ]
    assert mean
    assert var
    if axis == 1 and x.dtype is DType.FLOAT32:
        scale = scale or op.full(mean.shape, 1, x.dtype)
        bias = bias or op.full(mean.shape, 0, x.dtype)
        y = op("BatchNormalization", x, scale, bias, mean, var, epsilon=float(command.epsilon))
    else:
        y = (x - op.reshape(mean, shape)) / op("Sqrt", op.reshape(var, shape) + command.epsilon)
        y = _affine(op, y, shape, scale, bias)
    return [y, mean, var]


@converts(cmd.lrn)
def _lrn(op: Op, command: cmd.lrn, x: OnnxValue) -> OnnxValue:
    size, channels = command.size, x.shape[1]
    factors = {name: float(command.params[name]) for name in ("alpha", "beta", "bias")}
    # These are the cases that ONNX Runtime's kernel takes.
    if x.ndim == 4 and size % 2 and x.dtype is DType.FLOAT32 and min(factors.values()) > 0:
        return op("LRN", x, size=size, **factors)
    before, after = command.reach(channels if isinstance(channels, int) else size)
    squares = op.pad(x * x, [(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)])
    taps = op("Gather", squares, op.arange(channels, 1) + op.arange(before + 1 + after), axis=1)
    total = op.reduce("ReduceSum", taps, [2], False)
    return x / op("Pow", total * (command.alpha / size) + command.bias, command.beta)

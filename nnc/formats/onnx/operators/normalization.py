"""Softmax and the norms."""

from __future__ import annotations

from nnc import cmd
from nnc.core import dims, shapes
from nnc.core.errors import ShapeError
from nnc.formats.onnx.operator import Op, operator
from nnc.formats.onnx.operators.arranging import reshaped
from nnc.graph.symbols import Symbol


@operator("Softmax")
def _softmax(op: Op, x: Symbol) -> Symbol:
    axis = shapes.axis_of(op.attribute("axis"), x.ndim)
    if axis == x.ndim - 1 or op.version >= 13:
        return op.apply(cmd.softmax(-1 if axis == x.ndim - 1 else axis), x)
    # Until opset 13 it ran over all the axes from this one on.
    rows = reshaped(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
    return reshaped(op.apply(cmd.softmax(), rows), x.shape)


@operator("BatchNormalization", since=7)
def _batch_normalization(op: Op, x: Symbol, *per_channel: Symbol) -> Symbol:
    op.choice("training_mode", 0, default=0)
    op.choice("spatial", 1, default=1)
    # ONNX's momentum weighs the old value.
    momentum = round(1 - op.attribute("momentum"), 7)
    command = cmd.batch_norm(None, momentum, 1 if x.ndim > 1 else 0, op.attribute("epsilon"))
    return op.apply(command, x, *(op.cast(each, x.dtype) for each in per_channel))


@operator("InstanceNormalization")
def _instance_normalization(op: Op, x: Symbol, scale: Symbol, bias: Symbol) -> Symbol:
    if scale.ndim != 1 or not isinstance(channels := scale.shape[0], int):
        raise ShapeError(f"a scale of {scale.spec} is not supported")
    return op.apply(cmd.group_norm(channels, epsilon=op.attribute("epsilon")), x, scale, bias)


@operator("LayerNormalization")
def _layer_normalization(op: Op, x: Symbol, scale: Symbol, bias: Symbol | None = None) -> Symbol:
    op.attribute("stash_type")  # statistics are never narrower than float32
    axes = range(shapes.axis_of(op.attribute("axis"), x.ndim) - x.ndim, 0)
    command = cmd.layer_norm(-1 if len(axes) == 1 else axes, op.attribute("epsilon"))
    if all(each.shape == x.shape[axes[0] :] for each in (scale, bias) if each):
        return op.apply(command, x, scale, bias)
    y = op.apply(cmd.mul(), op.apply(command, x), scale)
    return op.apply(cmd.add(), y, bias) if bias else y

"""Softmax and the norms."""

from __future__ import annotations

from collections.abc import Callable

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.core import dims, shapes
from nnc.core.dtypes import DType
from nnc.core.errors import ShapeError
from nnc.formats.onnx.converter import Op, operator, with_attributes
from nnc.formats.onnx.model_file import dtype_of
from nnc.formats.onnx.operators.reshaping import reshaped
from nnc.formats.onnx.protos import TensorProto
from nnc.ir.symbols import Symbol

with_attributes("LRN", cmd.lrn, "size", "alpha", "beta", "bias")


@operator("Softmax", "LogSoftmax", "Hardmax")
def softmax(op: Op, x: Symbol, opset: int | None = None) -> Symbol:
    axis = shapes.axis_of(op.attribute("axis"), x.ndim)
    if axis == x.ndim - 1 or (opset or op.version) >= 13:
        return _along_axis(op, x, -1 if axis == x.ndim - 1 else axis)
    # Until opset 13 it ran over all the axes from this one on.
    rows = reshaped(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
    return reshaped(_along_axis(op, rows, -1), x.shape)


def _along_axis(op: Op, x: Symbol, axis: int) -> Symbol:
    if op.type != "Hardmax":
        return op.apply((cmd.log_softmax if op.type == "LogSoftmax" else cmd.softmax)(axis), x)
    if x.shape[axis] == 0:
        return x
    first = op.apply(cmd.argmax(axis=axis, keepdims=False), x)
    return op.apply(cmd.one_hot(x.shape[axis], axis), first, op.constant([0, 1], x.dtype))


@operator("LpNormalization")
def _lp_normalization(op: Op, x: Symbol) -> Symbol:
    declaration = cmd.reduce_norm1 if op.choice("p", 1, 2) == 1 else cmd.reduce_norm2
    norm = op.apply(declaration(op.attribute("axis")), wide := op.widened(x))
    is_zero = op.apply(cmd.equal(), norm, op.constant(0, wide.dtype))
    divisor = op.apply(cmd.masked_fill(1), norm, is_zero)
    return op.cast(op.apply(cmd.ewdiv(), wide, divisor), x.dtype)


@operator("MeanVarianceNormalization")
def _mean_variance_normalization(op: Op, x: Symbol) -> Symbol:
    axes, wide = op.attribute("axes") or None, op.widened(x)
    centred = op.apply(cmd.sub(), wide, op.apply(cmd.reduce_mean(axes), wide))
    deviation = op.apply(cmd.reduce_std(axes, correction=0), wide)
    epsilon = op.constant(op.attribute("epsilon", 1e-9), wide.dtype)
    return op.cast(op.apply(cmd.ewdiv(), centred, op.apply(cmd.add(), deviation, epsilon)), x.dtype)


@operator("BatchNormalization", since=7)
def _batch_normalization(op: Op, x: Symbol, *per_channel: Symbol) -> list[Symbol]:
    if not op.attribute("spatial", 1) and x.ndim > 2 and per_channel[0].ndim > 1:
        # In opset 7, each feature may have statistics of its own.
        features = dims.product(x.shape[1:])
        flat = (reshaped(each, (features,)) for each in per_channel)
        (y,) = _batch_normalization(op, reshaped(x, (x.shape[0], features)), *flat)
        return [reshaped(y, x.shape)]
    # ONNX's momentum is the weight of the old value, and nnc's is that of the new.
    momentum = round(1 - op.attribute("momentum"), 7)
    command = cmd.batch_norm(None, momentum, 1 if x.ndim > 1 else 0, op.attribute("epsilon"))
    if not op.attribute("training_mode"):
        return [op.cast(apply_norm(op, command, x, *per_channel), x.dtype)]
    y = apply_norm(op, command.replace(training=True), x, *per_channel[:2])
    results = [op.cast(y, x.dtype)]
    # ONNX updates the running variance with the biased estimate, unlike `batch_norm`.
    axes = [axis for axis in range(x.ndim) if axis != command.axis]
    reductions = cmd.reduce_mean(axes, False), cmd.reduce_var(axes, False, correction=0)
    for old, statistic in zip(per_channel[2:], reductions, strict=True):
        wide = _widest(x.dtype, old.dtype)
        batch = op.apply(statistic, op.cast(x, wide))
        new = op.apply(cmd.add(1 - momentum, momentum), op.cast(old, wide), batch)
        results.append(op.cast(new, old.dtype))
    return results


@operator("InstanceNormalization")
def _instance_normalization(op: Op, x: Symbol, scale: Symbol, bias: Symbol) -> Symbol:
    if scale.ndim != 1 or not isinstance(channels := scale.shape[0], int):
        raise ShapeError(f"a scale of {scale.spec} is not supported")
    return op.apply(cmd.group_norm(channels, epsilon=op.attribute("epsilon")), x, scale, bias)


@operator("GroupNormalization")
def _group_normalization(op: Op, x: Symbol, scale: Symbol, bias: Symbol) -> Symbol:
    command = cmd.group_norm(op.attribute("num_groups"), epsilon=op.attribute("epsilon"))
    if op.version < 21:  # scale and bias had one entry for each group
        channels = x.shape[shapes.axis_of(1, x.ndim)]
        spread = (command.groups, channels // command.groups)
        scale, bias = (each[..., None].expand(spread).reshape(channels) for each in (scale, bias))
    return _in_stash_type(op, command, x, scale, bias)


@operator("LayerNormalization")
def _layer_normalization(
    op: Op, x: Symbol, scale: Symbol, bias: Symbol | None = None
) -> tuple[Symbol, ...]:
    y = _over_last_axes(op, cmd.layer_norm, x, scale, bias)
    return (y, *statistics(op, x)) if op.wants(1) or op.wants(2) else (y,)


def statistics(op: Op, x: Symbol, is_centred: bool = True) -> tuple[Symbol, Symbol]:
    """Returns what a layer norm or RMS norm subtracts from `x`, and what it then multiplies by."""
    axes, stash = _last_axes(op, x), dtype_of(op.attribute("stash_type", TensorProto.FLOAT))
    wide = op.cast(x, _widest(x.dtype, stash))
    if is_centred:
        variance = op.apply(cmd.reduce_var(axes, correction=0), wide)
        mean = op.apply(cmd.reduce_mean(axes), wide)
    else:
        variance = op.apply(cmd.reduce_mean(axes), op.apply(cmd.mul(), wide, wide))
        mean = op.constant(0, stash).expand(variance.shape)
    variance = op.apply(cmd.add(), variance, op.constant(op.attribute("epsilon"), wide.dtype))
    inverse = op.apply(cmd.reciprocal(), op.apply(cmd.ewsqrt(), variance))
    return op.cast(mean, stash), op.cast(inverse, stash)


@operator("RMSNormalization")
def rms_normalization(op: Op, x: Symbol, scale: Symbol) -> Symbol:
    wide = x if x.dtype is scale.dtype else op.cast(x, _widest(x.dtype, scale.dtype))
    return op.cast(_over_last_axes(op, cmd.rmsnorm, wide, op.cast(scale, wide.dtype)), scale.dtype)


def _last_axes(op: Op, x: Symbol) -> range:
    return range(shapes.axis_of(op.attribute("axis", -1), x.ndim) - x.ndim, 0)


def _over_last_axes(
    op: Op,
    declaration: Callable[..., Command],
    x: Symbol,
    scale: Symbol,
    bias: Symbol | None = None,
) -> Symbol:
    axes = _last_axes(op, x)
    command = declaration(-1 if len(axes) == 1 else axes, op.attribute("epsilon"))
    if all(each.shape == x.shape[axes[0] :] for each in (scale, bias) if each):
        return _in_stash_type(op, command, x, scale, bias)
    y = op.apply(cmd.mul(), _in_stash_type(op, command, x), scale)
    return op.apply(cmd.add(), y, bias) if bias else y


def _in_stash_type(op: Op, norm: Command, x: Symbol, *affine: Symbol | None) -> Symbol:
    """Applies a norm. nnc's statistics are at least float32, so only float64 needs a cast."""
    is_double = op.attribute("stash_type") == TensorProto.DOUBLE
    wide = op.cast(x, DType.FLOAT64) if is_double else x
    return op.cast(apply_norm(op, norm, wide, *filter(None, affine)), x.dtype)


def apply_norm(op: Op, norm: Command, x: Symbol, *parameters: Symbol) -> Symbol:
    """Applies `norm` without narrowing any operand, so the result may be wider than `x`.

    A variance of 90,000 would be infinite in float16, and one of 1e-8 would be zero.
    """
    wide = _widest(x.dtype, *(each.dtype for each in parameters))
    if wide is DType.FLOAT64 and x.dtype.is_float:
        x = op.cast(x, wide)
    return op.apply(norm, x, *(p if p.dtype is x.dtype else op.cast(p, wide) for p in parameters))


def _widest(*dtypes: DType) -> DType:
    """Returns float64 if one of `dtypes` is float64, and otherwise float32."""
    return DType.FLOAT64 if DType.FLOAT64 in dtypes else DType.FLOAT32

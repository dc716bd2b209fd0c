"""Activations. Where the operator has no float64 kernel, arithmetic takes its place."""

from __future__ import annotations

import math

from nnc import cmd
from nnc.commands.framework.base import Forward
from nnc.core.dtypes import DType
from nnc.formats.onnx.export.commands.elementwise import log1p
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


@converts(cmd.relu, cmd.sigmoid, cmd.tanh)
def _same(op: Op, command: Forward, x: OnnxValue) -> OnnxValue:
    return op(command.name.title(), x)


@converts(cmd.swish)
def _swish(op: Op, command: cmd.swish, x: OnnxValue) -> OnnxValue:
    return x * op("Sigmoid", x)


@converts(cmd.gelu)
def _gelu(op: Op, command: cmd.gelu, x: OnnxValue) -> OnnxValue:
    """Gelu came only with opset 20, and runtimes fuse these steps."""
    if command.approximate == "tanh":
        gate = op("Tanh", (x + op("Pow", x, 3) * 0.044715) * math.sqrt(2 / math.pi))
    else:
        gate = op("Erf", x / math.sqrt(2))
    return x * (gate + 1) * 0.5


@converts(cmd.leaky_relu)
def _leaky_relu(op: Op, command: cmd.leaky_relu, x: OnnxValue) -> OnnxValue:
    if x.dtype is DType.FLOAT32:
        return op("LeakyRelu", x, alpha=float(command.negative_slope))
    return op("Where", x > 0, x, x * command.negative_slope)


@converts(cmd.prelu)
def _prelu(op: Op, command: cmd.prelu, x: OnnxValue, slope: OnnxValue) -> OnnxValue:
    return op("PRelu", x, slope) if x.dtype is DType.FLOAT32 else op("Where", x > 0, x, x * slope)


@converts(cmd.elu)
def _elu(op: Op, command: cmd.elu, x: OnnxValue) -> OnnxValue:
    if x.dtype is DType.FLOAT32:
        return op("Elu", x, alpha=float(command.alpha))
    return op("Where", x > 0, x, (op("Exp", x) - 1) * command.alpha)


@converts(cmd.hard_sigmoid)
def _hard_sigmoid(op: Op, command: cmd.hard_sigmoid, x: OnnxValue) -> OnnxValue:
    if x.dtype is DType.FLOAT32:
        return op("HardSigmoid", x, alpha=float(command.alpha), beta=float(command.beta))
    return op("Clip", x * command.alpha + command.beta, 0, 1)


@converts(cmd.hard_swish)
def _hard_swish(op: Op, command: cmd.hard_swish, x: OnnxValue) -> OnnxValue:
    if x.dtype is DType.FLOAT32:
        return op("HardSwish", x)
    return x * _hard_sigmoid(op, cmd.hard_sigmoid(), x)


def softplus(op: Op, x: OnnxValue) -> OnnxValue:
    if x.dtype is DType.FLOAT32:
        return op("Softplus", x)
    return op("Relu", x) + log1p(op, op("Exp", -abs(x)))


@converts(cmd.softplus)
def _softplus(op: Op, command: cmd.softplus, x: OnnxValue) -> OnnxValue:
    return softplus(op, x)


@converts(cmd.mish)
def _mish(op: Op, command: cmd.mish, x: OnnxValue) -> OnnxValue:
    return x * op("Tanh", softplus(op, x))

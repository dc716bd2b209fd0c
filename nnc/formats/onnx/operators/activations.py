"""Activation functions, and Clip."""

from __future__ import annotations

import math

from nnc import cmd
from nnc.formats.onnx.operator import Op, operator, same_as
from nnc.ir.symbols import Symbol

same_as("Tanh", cmd.tanh())
same_as("Sigmoid", cmd.sigmoid())
same_as("HardSwish", cmd.hard_swish())
same_as("Mish", cmd.mish())
same_as("Softplus", cmd.softplus())
same_as("PRelu", cmd.prelu(), since=7)


@operator("Relu")
def _relu(op: Op, x: Symbol) -> Symbol:
    return op.apply(cmd.relu() if x.dtype.is_float else cmd.clamp(min=0), x)


@operator("LeakyRelu")
def _leaky_relu(op: Op, x: Symbol) -> Symbol:
    if (slope := op.attribute("alpha")) < 0:  # for which leaky_relu has no gradient
        return op.apply(cmd.prelu(), x, op.constant(slope, x.dtype))
    return op.apply(cmd.leaky_relu(slope), x)


@operator("Gelu")
def _gelu(op: Op, x: Symbol) -> Symbol:
    return op.apply(cmd.gelu(op.attribute("approximate")), x)


@operator("HardSigmoid")
def _hard_sigmoid(op: Op, x: Symbol) -> Symbol:
    return op.apply(cmd.hard_sigmoid(op.attribute("alpha"), op.attribute("beta")), x)


@operator("Elu")
def _elu(op: Op, x: Symbol) -> Symbol:
    return op.apply(cmd.elu(op.attribute("alpha")), x)


@operator("Selu")
def _selu(op: Op, x: Symbol) -> Symbol:
    return op.cast(scaled(op, _elu(op, op.widened(x)), op.attribute("gamma")), x.dtype)


@operator("Celu")
def _celu(op: Op, x: Symbol) -> Symbol:
    if (alpha := op.attribute("alpha")) == 1:
        return op.apply(cmd.elu(), x)
    wide = op.widened(x)
    below = op.apply(cmd.ewdiv(), op.apply(cmd.clamp(max=0), wide), op.constant(alpha, wide.dtype))
    # Above 0, elu gives its input, where a negative alpha needs the exponential too.
    if alpha < 0:
        curve = op.apply(cmd.sub(), op.apply(cmd.ewexp(), below), op.constant(1, wide.dtype))
    else:
        curve = op.apply(cmd.elu(), below)
    return op.cast(op.apply(cmd.add(beta=alpha), op.apply(cmd.relu(), wide), curve), x.dtype)


@operator("Softsign")
def _softsign(op: Op, x: Symbol) -> Symbol:
    wide = op.widened(x)
    divisor = op.apply(cmd.add(), op.apply(cmd.abs(), wide), op.constant(1, wide.dtype))
    return op.cast(op.apply(cmd.ewdiv(), wide, divisor), x.dtype)


@operator("Swish")
def _swish(op: Op, x: Symbol) -> Symbol:
    if (alpha := op.attribute("alpha")) == 1:
        return op.apply(cmd.swish(), x)
    gate = op.apply(cmd.sigmoid(), scaled(op, wide := op.widened(x), alpha))
    return op.cast(op.apply(cmd.mul(), wide, gate), x.dtype)


@operator("Clip")
def _clip(op: Op, x: Symbol, low: Symbol | None = None, high: Symbol | None = None) -> Symbol:
    least = op.setting(low, "min") if low else op.attribute("min", -math.inf)
    most = op.setting(high, "max") if high else op.attribute("max", math.inf)
    if least is not None and most is not None and least <= most:
        bounds = (None if least == -math.inf else least, None if most == math.inf else most)
        return x if bounds == (None, None) else op.apply(cmd.clamp(*bounds), x)
    for command, bound, value in ((cmd.max(), low, least), (cmd.min(), high, most)):
        if bound or op.version < 11:
            x = op.apply(command, x, bound.reshape(()) if bound else op.constant(value, x.dtype))
    return x


def scaled(op: Op, x: Symbol, factor: float) -> Symbol:
    return x if factor == 1 else op.apply(cmd.scalar_mul(factor), x)

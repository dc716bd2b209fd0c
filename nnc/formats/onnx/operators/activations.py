"""Activation functions, and Clip."""

from __future__ import annotations

import math

from nnc import cmd
from nnc.commands.framework import rules
from nnc.formats.onnx.converter import Op, operator, same_as, with_attributes
from nnc.ir.symbols import Symbol

same_as("Tanh", cmd.tanh())
same_as("Sigmoid", cmd.sigmoid())
same_as("HardSwish", cmd.hard_swish())
same_as("Mish", cmd.mish())
same_as("Softplus", cmd.softplus())
same_as("PRelu", cmd.prelu(), since=7)
with_attributes("Gelu", cmd.gelu, "approximate")
with_attributes("HardSigmoid", cmd.hard_sigmoid, "alpha", "beta")
with_attributes("Elu", cmd.elu, "alpha")


@operator("Relu")
def _relu(op: Op, x: Symbol) -> Symbol:
    return op.apply(cmd.relu() if x.dtype.is_float else cmd.clamp(min=0), x)


@operator("LeakyRelu")
def _leaky_relu(op: Op, x: Symbol) -> Symbol:
    return leaky_relu(op, x, op.attribute("alpha"))


def leaky_relu(op: Op, x: Symbol, slope: float) -> Symbol:
    if slope < 0:  # for which leaky_relu has no gradient
        return op.apply(cmd.prelu(), x, op.constant(slope, x.dtype))
    return op.apply(cmd.leaky_relu(slope), x)


@operator("Selu")
def _selu(op: Op, x: Symbol) -> Symbol:
    elu = op.apply(cmd.elu(op.attribute("alpha")), op.widened(x))
    return op.cast(op.scaled(elu, op.attribute("gamma")), x.dtype)


@operator("Celu")
def _celu(op: Op, x: Symbol) -> Symbol:
    if (alpha := op.attribute("alpha")) == 1:
        return op.apply(cmd.elu(), x)
    wide = op.widened(x)
    below = op.apply(cmd.ewdiv(), op.apply(cmd.clamp(max=0), wide), op.constant(alpha, wide.dtype))
    # A negative alpha makes `below` positive, where elu would be the identity.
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
def swish(op: Op, x: Symbol) -> Symbol:
    if (alpha := op.attribute("alpha")) == 1:
        return op.apply(cmd.swish(), x)
    gate = op.apply(cmd.sigmoid(), op.scaled(wide := op.widened(x), alpha))
    return op.cast(op.apply(cmd.mul(), wide, gate), x.dtype)


@operator("ThresholdedRelu")
def _thresholded_relu(op: Op, x: Symbol) -> Symbol:
    passes = op.apply(cmd.greater(), x, op.constant(op.attribute("alpha"), x.dtype))
    return op.apply(cmd.where(), passes, x, op.constant(0, x.dtype))


@operator("Shrink")
def _shrink(op: Op, x: Symbol) -> Symbol:
    limit, bias = op.attribute("lambd"), op.attribute("bias")
    wide = op.widened(x)
    # 64-bit integers stay exact, as long as the bias has no fraction.
    terms = x if not x.dtype.is_float and float(bias).is_integer() else wide
    y, one = op.constant(0, terms.dtype), op.constant(1, terms.dtype)
    for comparison, side in ((cmd.greater(), 1), (cmd.less(), -1)):
        is_beyond = op.apply(comparison, wide, op.constant(side * limit, wide.dtype))
        y = op.apply(cmd.where(), is_beyond, op.apply(cmd.add(beta=-side * bias), terms, one), y)
    return op.cast(y, x.dtype)


@operator("GeGLU", "SwiGLU")
def _gated_linear_unit(op: Op, gate: Symbol, x: Symbol) -> Symbol:
    rules.require_spec("B", x.spec, gate.spec)
    wide = op.widened(gate)
    is_gelu = op.type == "GeGLU"
    opening = op.apply(cmd.gelu(op.attribute("approximate")), wide) if is_gelu else swish(op, wide)
    return op.cast(op.apply(cmd.mul(), opening, op.widened(x)), x.dtype)


@operator("Clip")
def _clip(op: Op, x: Symbol, low: Symbol | None = None, high: Symbol | None = None) -> Symbol:
    least = op.number_if_known(low, "min") if low else op.attribute("min", -math.inf)
    most = op.number_if_known(high, "max") if high else op.attribute("max", math.inf)
    if least is not None and most is not None and least <= most:
        bounds = (None if least == -math.inf else least, None if most == math.inf else most)
        return x if bounds == (None, None) else op.apply(cmd.clamp(*bounds), x)
    for command, bound, value in ((cmd.max(), low, least), (cmd.min(), high, most)):
        if bound or op.version < 11:
            x = op.apply(command, x, bound.reshape(()) if bound else op.constant(value, x.dtype))
    return x

"""Activations, and products and convolutions with the operators that were fused into them.

Each becomes its separate commands. The compiler fuses those again, and they keep their gradients.
"""

from __future__ import annotations

from collections.abc import Sequence

from nnc import cmd
from nnc.core.errors import ParameterError, ShapeError
from nnc.formats.onnx.converter import OPERATORS, Op, operator, same_as
from nnc.formats.onnx.operators import activations
from nnc.ir.symbols import Symbol

same_as("com.microsoft.Gelu", cmd.gelu())


@operator("com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _bias_gelu(op: Op, x: Symbol, bias: Symbol | None = None) -> Symbol:
    command = cmd.gelu("tanh" if op.type == "FastGelu" else "none")
    return op.apply(command, op.apply(cmd.add(), x, bias) if bias else x)


@operator("com.microsoft.GemmFastGelu")
def _gemm_fast_gelu(op: Op, x: Symbol, w: Symbol, bias: Symbol | None = None) -> Symbol:
    return op.apply(cmd.gelu("tanh"), op.apply(cmd.gemm(), x, w, bias))


@operator("com.microsoft.QuickGelu")
def _quick_gelu(op: Op, x: Symbol) -> Symbol:
    return activations.swish(op, x)


@operator("com.microsoft.BiasSplitGelu")
def _bias_split_gelu(op: Op, x: Symbol, bias: Symbol) -> Symbol:
    both = op.apply(cmd.add(), x, bias)
    half = both.shape[-1] // 2
    return op.apply(cmd.mul(), both[..., :half], op.apply(cmd.gelu(), both[..., half:]))


@operator("com.microsoft.BiasAdd")
def _bias_add(op: Op, x: Symbol, bias: Symbol, skip: Symbol) -> Symbol:
    return op.apply(cmd.add(), op.apply(cmd.add(), x, bias), skip)


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _fused_mat_mul(op: Op, a: Symbol, b: Symbol) -> Symbol:
    y = OPERATORS["MatMul"].function(op, _transposed(op, a, "A"), _transposed(op, b, "B"))
    assert isinstance(y, Symbol)
    return op.scaled(y, op.attribute("alpha"))


def _transposed(op: Op, x: Symbol, name: str) -> Symbol:
    order = list(range(x.ndim))
    if op.attribute(f"transBatch{name}"):  # the rows come before the batch axes
        if x.ndim < 3:
            raise ShapeError(f"transBatch{name} needs at least 3 axes, found {x.spec}")
        order = [*order[1:-1], 0, order[-1]]
    if op.attribute(f"trans{name}"):
        order[-2:] = order[-2:][::-1]
    return x if order == sorted(order) else x.permute(order)


@operator("com.microsoft.FusedGemm")
def _fused_gemm(op: Op, *inputs: Symbol | None) -> Symbol:
    y = OPERATORS["Gemm"].function(op, *inputs)
    assert isinstance(y, Symbol)
    given = (op.attribute(f"activation_{name}") for name in ("alpha", "beta", "gamma"))
    return _activated(op, y, [number for number in given if number is not None])


@operator("com.microsoft.FusedConv")
def _fused_conv(
    op: Op, x: Symbol, w: Symbol, bias: Symbol | None = None, addend: Symbol | None = None
) -> Symbol:
    y = OPERATORS["Conv"].function(op, x, w, bias)
    assert isinstance(y, Symbol)
    y = op.apply(cmd.add(), y, addend) if addend else y
    return _activated(op, y, op.attribute("activation_params", ()))


def _activated(op: Op, x: Symbol, numbers: Sequence[float]) -> Symbol:
    match op.attribute("activation", ""), *numbers:
        case ("",):
            return x
        case ("Relu" | "Sigmoid" | "Tanh" | "Softplus" | "Softsign" | "HardSwish" as name,):
            y = OPERATORS[name].function(op, x)
            assert isinstance(y, Symbol)
            return y
        case "LeakyRelu", float(slope):
            return activations.leaky_relu(op, x, slope)
        case "Elu", float(alpha):
            return op.apply(cmd.elu(alpha), x)
        case "Selu", float(alpha), float(gamma):
            return op.scaled(op.apply(cmd.elu(alpha), x), gamma)
        case "ThresholdedRelu", float(alpha):
            is_low = op.apply(cmd.less_equal(), x, op.constant(alpha, x.dtype))
            return op.apply(cmd.masked_fill(), x, is_low)
        case "HardSigmoid", float(alpha), float(beta):
            return op.apply(cmd.hard_sigmoid(alpha, beta), x)
        case "Clip", float(low), float(high):
            return op.apply(cmd.clamp(low, high), x)
    name = op.attribute("activation")
    raise ParameterError(f"activation {name!r} with {len(numbers)} parameters is not supported")

"""The operators on 8-bit codes that ONNX Runtime's quantiser and optimiser write, in QDQ form."""

from __future__ import annotations

from typing import Any

from nnc import cmd
from nnc.core.dtypes import DType
from nnc.core.errors import OperandError
from nnc.formats.onnx.converter import OPERATORS, Op, operator
from nnc.formats.onnx.operators.normalization import softmax
from nnc.formats.onnx.operators.quantization import (
    channels_first,
    dequantized,
    dynamically_quantized,
    in_own_layout,
    quantized,
    quantized_bias,
)
from nnc.formats.onnx.operators.recurrence import recurrent_layer
from nnc.ir.symbols import Symbol


def _padded(inputs: tuple[Any, ...], count: int) -> list[Any]:
    return [*inputs, *[None] * (count - len(inputs))]


@operator("com.microsoft.MatMulIntegerToFloat")
def _matmul_to_float(op: Op, *inputs: Symbol | None) -> Symbol:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = _padded(inputs, 7)
    factors = dequantized(op, a, a_scale, a_zero, -2), dequantized(op, b, b_scale, b_zero)
    y = op.apply(cmd.gemm(), *factors, bias and op.cast(bias, DType.FLOAT32))
    return op.cast(y, b_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_matmul(op: Op, x: Symbol, b: Symbol, b_scale: Symbol, *rest: Symbol | None) -> Symbol:
    a, a_scale, a_zero = dynamically_quantized(op, x)
    return _matmul_to_float(op, a, b, a_scale, b_scale, a_zero, *rest)


@operator("com.microsoft.QGemm")
def _gemm(op: Op, *inputs: Symbol | None) -> Symbol:
    a, a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = _padded(inputs, 9)
    command = cmd.gemm(bool(op.attribute("transA")), bool(op.attribute("transB")))
    left = dequantized(op, a, a_scale, a_zero)
    right = dequantized(op, b, b_scale, b_zero, 0 if command.transpose_b else 1)
    c = c and c.expand(right.shape[0 if command.transpose_b else 1])
    y = op.apply(command, left, right, quantized_bias(op, c, a_scale, b_scale))
    y = op.scaled(y, op.attribute("alpha"))
    return quantized(op, y, y_scale, y_zero, a) if y_scale else y


@operator("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _binary(op: Op, *inputs: Symbol | None) -> Symbol:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = _padded(inputs, 8)
    terms = dequantized(op, a, a_scale, a_zero), dequantized(op, b, b_scale, b_zero)
    y = op.apply(cmd.add() if op.type == "QLinearAdd" else cmd.mul(), *terms)
    return quantized(op, y, y_scale, y_zero, a)


@operator("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu")
@operator("com.microsoft.QLinearSoftmax", "com.microsoft.QLinearReduceMean")
def _unary(op: Op, *inputs: Symbol | None) -> Symbol:
    codes, x_scale, x_zero, y_scale, y_zero = _padded(inputs, 5)
    x = dequantized(op, codes, x_scale, x_zero)
    if op.type == "QLinearSoftmax":
        y = softmax(op, x, op.attribute("opset"))
    elif op.type == "QLinearReduceMean":
        y = op.apply(
            cmd.reduce_mean(op.attribute("axes") or None, bool(op.attribute("keepdims"))), x
        )
    else:
        y = _as_float_operator(op, x)
    return quantized(op, y, y_scale, y_zero, codes)


@operator("com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool")
def _pool(op: Op, *inputs: Symbol | None) -> Symbol:
    codes, x_scale, x_zero, y_scale, y_zero = _padded(inputs, 5)
    y = _as_float_operator(op, dequantized(op, channels_first(op, codes), x_scale, x_zero))
    return in_own_layout(op, quantized(op, y, y_scale, y_zero, codes))


def _as_float_operator(op: Op, x: Symbol) -> Symbol:
    """Applies the standard operator that has the same attributes, and the name without QLinear."""
    y = OPERATORS[op.type.removeprefix("QLinear")].function(op, x)
    assert isinstance(y, Symbol)
    return y


@operator("com.microsoft.QLinearConcat")
def _concat(op: Op, y_scale: Symbol, y_zero: Symbol, *inputs: Symbol) -> Symbol:
    if len(inputs) % 3:
        raise OperandError("each tensor must be followed by its scale and its zero point")
    triples = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    y = op.apply(cmd.concat(op.attribute("axis")), *(dequantized(op, *each) for each in triples))
    return quantized(op, y, y_scale, y_zero, y_zero)


@operator("com.microsoft.QLinearWhere")
def _where(op: Op, condition: Symbol, *inputs: Symbol) -> Symbol:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    choices = dequantized(op, a, a_scale, a_zero), dequantized(op, b, b_scale, b_zero)
    return quantized(op, op.apply(cmd.where(), condition, *choices), y_scale, y_zero, a)


@operator("com.microsoft.DynamicQuantizeLSTM")
def _lstm(op: Op, x: Symbol, w: Symbol, r: Symbol, *rest: Any) -> list[Symbol | None]:
    """ONNX Runtime also rounds the inputs and the state at each step. Here they stay floats."""
    *others, w_scale, w_zero, r_scale, r_zero = rest

    def weight(codes: Symbol, *entries: Symbol) -> Symbol:
        """The codes are [directions, features, gates], with entries for all but the features."""
        scale, zero = (each.reshape(codes.shape[0], 1, -1) for each in entries)
        return dequantized(op, codes, scale, zero).permute(0, 2, 1)

    weights = weight(w, w_scale, w_zero), weight(r, r_scale, r_zero)
    return recurrent_layer(op, "lstm", x, *weights, *others)


@operator("com.microsoft.QAttention")
def _attention(op: Op, *inputs: Symbol | None) -> Any:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = _padded(inputs, 9)
    factors = dequantized(op, x, x_scale, x_zero), dequantized(op, w, w_scale, w_zero)
    operands = (op.cast(each, bias.dtype) for each in factors)
    return OPERATORS["com.microsoft.Attention"].function(op, *operands, bias, mask, past)


@operator("com.microsoft.QEmbedLayerNormalization")
def _embedding(op: Op, ids: Symbol, segments: Symbol | None, *rest: Any) -> Any:
    parts = zip(rest[:5], rest[6:11], rest[11:], strict=True)
    tables = [codes and dequantized(op, codes, scale, zero) for codes, scale, zero in parts]
    function = OPERATORS["com.microsoft.EmbedLayerNormalization"].function
    return function(op, ids, segments, *tables, rest[5])

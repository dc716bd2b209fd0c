"""Quantised operators. All but the two with int32 results take the QDQ form.

That is, an operator on codes becomes `dequantize`, the float operator and `quantize`. The compiler
fuses those into an integer product again.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core import dims, shapes
from nnc.core.dtypes import Array, DType
from nnc.core.errors import ShapeError
from nnc.formats.data import gguf_blocks
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.four_bits import FOUR_BITS
from nnc.formats.onnx.model_file import dtype_of, held_as
from nnc.formats.onnx.operators.convolution import convolution_of
from nnc.ir.quantized import pack_nibbles
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind
from nnc.ir.views import Reshape


def along(entries: Symbol, x: Symbol, axis: int) -> Symbol:
    """Shapes the scales or zero points for one axis of `x`, so that they broadcast to it."""
    if dims.product(entries.shape) == 1:
        return entries.reshape(()) if entries.ndim else entries
    if entries.ndim > 1:
        return entries
    later = x.ndim - 1 - shapes.axis_of(axis, x.ndim)
    return entries.reshape(entries.shape + (1,) * later) if later else entries


def dequantized(
    op: Op, codes: Symbol, scale: Symbol, zero: Symbol | None, axis: int = -1
) -> Symbol:
    """Returns float32, whatever the dtype of `scale`."""
    entries = (each and along(each, codes, axis) for each in (scale, zero))
    return op.apply(cmd.dequantize(dtype="float32"), codes, *entries)


def quantized(op: Op, y: Symbol, scale: Symbol, zero: Symbol | None, like: Symbol) -> Symbol:
    """Without a zero point, the codes have the dtype of `like`."""
    command = cmd.quantize(dtype=(zero or like).dtype.value)
    return op.apply(command, y, *(each and along(each, y, -1) for each in (scale, zero)))


def quantized_bias(op: Op, bias: Symbol | None, a: Symbol, b: Symbol) -> Symbol | None:
    """An integer bias counts in units of the product of the two operands' scales."""
    unit = op.apply(cmd.mul(), *(op.cast(each, DType.FLOAT32) for each in (a, b)))
    return bias and dequantized(op, bias, unit, None)


def stored_array(op: Op, symbol: Symbol, what: str) -> Array:
    """Like `op.array`, but for a reshaped initializer of any size."""
    return op.array(_before_reshapes(op, symbol), what).reshape(shapes.concrete(symbol.shape))


def rearranged(op: Op, symbol: Symbol, array: Array) -> Symbol:
    """Returns a constant that takes the place of a stored tensor in another arrangement.

    Equal arrangements of one tensor share a constant, which keeps a tied embedding tied.
    """
    name = f"{_before_reshapes(op, symbol).name}.rearranged"
    while name in op.graph:
        known = op.graph.constants.get(name)
        if known is not None and known.dtype == array.dtype and np.array_equal(known, array):
            return op.graph[name]
        name += "'"
    return op.graph.constant(name, array)


def _before_reshapes(op: Op, symbol: Symbol) -> Symbol:
    while (node := op.graph.producer(symbol)) and isinstance(node.operation, Reshape):
        symbol = node.operands[0]
    return symbol


def block_dequantized(
    op: Op, codes: Symbol, scale: Symbol, zero: Symbol | None, axis: int, block: int, dtype: DType
) -> Symbol:
    """Decodes the node's first input. Stored 4-bit codes are packed again, along `axis`."""
    command: Any = cmd.dequantize(dtype=dtype.value)
    if block:
        command = command.replace(axis=axis, group=block)
    else:
        scale, zero = along(scale, codes, axis), zero and along(zero, codes, axis)
    if op.has_four_bits(0) and codes.kind is Kind.CONSTANT and codes.ndim:
        length = codes.shape[command.axis]
        command = command.replace(bits=4, length=length if length % 2 else None)
        codes = rearranged(op, codes, pack_nibbles(op.array(codes, "x"), command.axis))
    return op.apply(command, codes, scale, zero)


@operator("DequantizeLinear", since=10)
@operator("com.microsoft.DequantizeLinear")
def _dequantize(op: Op, x: Symbol, scale: Symbol, zero: Symbol | None = None) -> Symbol:
    dtype = dtype_of(code) if (code := op.attribute("output_dtype")) else scale.dtype
    where = op.attribute("axis", 1), op.attribute("block_size", 0)
    return block_dequantized(op, x, scale, zero, *where, dtype)


@operator("QuantizeLinear", since=10)
@operator("com.microsoft.QuantizeLinear")
def _quantize(op: Op, x: Symbol, scale: Symbol, zero: Symbol | None = None) -> Symbol:
    op.attribute("saturate")  # it concerns 8-bit floats alone
    code, precision = op.attribute("output_dtype"), op.attribute("precision")
    dtype = held_as(code) if code else zero.dtype if zero else DType.UINT8
    axis, block = op.attribute("axis", 1), op.attribute("block_size")
    x = x if x.dtype.is_float else op.cast(x, DType.FLOAT32)
    scale = scale if scale.dtype.is_float else op.cast(scale, DType.FLOAT32)
    if precision:
        x, scale = (op.cast(each, dtype_of(precision)) for each in (x, scale))
    command = cmd.quantize(dtype=dtype.value)
    if block:
        command = command.replace(axis=axis, group=block)
    else:
        scale, zero = along(scale, x, axis), zero and along(zero, x, axis)
    codes = op.apply(command, x, scale, zero)
    if code in FOUR_BITS or op.has_four_bits(2):
        return op.apply(cmd.clamp(*((-8, 7) if dtype is DType.INT8 else (0, 15))), codes)
    return codes


@operator("DequantizePacked", since=29)
def _dequantize_packed(op: Op, x: Symbol) -> Symbol:
    formats = {f"gguf:{kind.lower()}": kind for kind in gguf_blocks.TYPES}
    kind, shape = formats[op.choice("format", *formats)], shapes.as_shape(op.attribute("shape"))
    rules.common_dtype([DType.UINT8], x=x.spec)
    command, *parts = gguf_blocks.from_blocks(kind, op.array(x, "x"), shapes.concrete(shape))
    y = op.apply(command, *(rearranged(op, x, part) for part in parts if part is not None))
    return op.cast(y, dtype_of(code)) if (code := op.attribute("output_dtype")) else y


@operator("DynamicQuantizeLinear", since=11)
def dynamically_quantized(op: Op, x: Symbol) -> tuple[Symbol, Symbol, Symbol]:
    parts: Any = op.graph.add(cmd.dynamic_quantize(), [x])
    codes, scale, zero = parts
    return codes, scale, zero


@operator("MatMulInteger", since=10)
def _matmul_integer(
    op: Op, a: Symbol, b: Symbol, a_zero: Symbol | None = None, b_zero: Symbol | None = None
) -> Symbol:
    zeros = a_zero and along(a_zero, a, -2), b_zero and along(b_zero, b, -1)
    return op.apply(cmd.gemm_integer(), a, b, *zeros)


@operator("ConvInteger", since=10)
def _conv_integer(
    op: Op, x: Symbol, w: Symbol, x_zero: Symbol | None = None, w_zero: Symbol | None = None
) -> Symbol:
    command = cmd.convolution_integer(**convolution_of(op, x, w).params)
    return op.apply(command, x, w, x_zero and along(x_zero, x, 1), w_zero and along(w_zero, w, 0))


@operator("QLinearMatMul", since=10)
def _matmul(op: Op, *inputs: Symbol) -> Symbol:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    factors = dequantized(op, a, a_scale, a_zero, -2), dequantized(op, b, b_scale, b_zero)
    return quantized(op, op.apply(cmd.gemm(), *factors), y_scale, y_zero, a)


def channels_first(op: Op, x: Symbol) -> Symbol:
    """ONNX Runtime's own operators may take and give their images with the channels last."""
    if x.ndim < 3:
        raise ShapeError(f"expected an image, with at least 3 axes, found {x.spec}")
    return x.permute(0, -1, *range(1, x.ndim - 1)) if op.attribute("channels_last") else x


def in_own_layout(op: Op, y: Symbol) -> Symbol:
    return y.permute(0, *range(2, y.ndim), 1) if op.attribute("channels_last") else y


@operator("QLinearConv", since=10)
@operator("com.microsoft.QLinearConv")
def _conv(op: Op, *inputs: Symbol) -> Symbol:
    codes, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    x = dequantized(op, channels_first(op, codes), x_scale, x_zero, 1)
    w = dequantized(op, w, w_scale, w_zero, 0)
    added = quantized_bias(op, next(iter(bias), None), x_scale, w_scale)
    y = op.apply(convolution_of(op, x, w), x, w, added)
    return in_own_layout(op, quantized(op, y, y_scale, y_zero, codes))

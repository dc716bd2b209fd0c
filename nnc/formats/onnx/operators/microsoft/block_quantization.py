"""MatMulNBits and GatherBlockQuantized, whose weights have a scale for each block of codes."""

from __future__ import annotations

import math

import numpy as np

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core import shapes
from nnc.core.dtypes import INDICES, Array, DType
from nnc.core.errors import ParameterError, ShapeError
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators.quantization import block_dequantized, rearranged, stored_array
from nnc.ir.quantized import pack_nibbles
from nnc.ir.symbols import Symbol

# The accuracy level that lets a product round its other operand to int8, block by block.
_INT8_LEVEL = 4


def _unpacked(packed: Array, bits: int, length: int) -> Array:
    """Returns the first `length` fields of each row of bytes, lowest bits first."""
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
    rows: Array = fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)[..., :length]
    return rows


def _rows(op: Op, symbol: Symbol, what: str, shape: tuple[int, ...]) -> Array:
    """Returns a stored tensor in `shape`. A file may hold it flat, or block by block."""
    if (array := stored_array(op, symbol, what)).size != math.prod(shape):
        raise ShapeError(f"{what} must have {math.prod(shape)} elements, found {symbol.spec}")
    return array.reshape(shape)


def _zero_points(op: Op, zero: Symbol | None, bits: int, scales: tuple[int, ...]) -> Symbol:
    """Unpacks one zero point for each of the scales. By default it is the middle code."""
    if not zero:
        return op.constant(2 ** (bits - 1), DType.UINT8)
    rules.common_dtype([DType.UINT8], zero_points=zero.spec)
    packed = _rows(op, zero, "zero_points", (*scales[:-1], -(-scales[-1] * bits // 8)))
    return rearranged(op, zero, _unpacked(packed, bits, scales[-1]))


def _decoder(
    op: Op, codes: Symbol, rows: Array, bits: int, length: int, block: int
) -> tuple[cmd.dequantize, Symbol]:
    """Returns the command and the codes for rows of bytes. Codes of 2 bits are widened to 4."""
    if bits == 2:
        rows, bits = pack_nibbles(_unpacked(rows, bits, length)), 4
    odd = length if bits == 4 and length % 2 else None
    command = cmd.dequantize(bits, group=block, length=odd, dtype="float32")
    return command, rearranged(op, codes, rows[..., : -(-length * bits // 8)])


@operator("com.microsoft.MatMulNBits")
def _matmul(
    op: Op,
    a: Symbol,
    b: Symbol,
    scales: Symbol,
    zero: Symbol | None = None,
    block_indices: Symbol | None = None,
    bias: Symbol | None = None,
) -> Symbol:
    op.choice("weight_prepacked", 0)
    bits, block = op.choice("bits", 2, 4, 8), op.attribute("block_size")
    depth, columns = op.attribute("K"), op.attribute("N")
    if block < 8 or block % 8:
        raise ParameterError(f"block_size must be a multiple of 8, found {block}")
    rules.common_dtype([DType.UINT8], B=b.spec)
    rules.require_shape("a row of A", a.spec._replace(shape=a.shape[-1:]), (depth,))
    blocks = (columns, -(-depth // block))
    rows = _rows(op, b, "B", (columns, blocks[1] * block * bits // 8))
    x = op.cast(a, DType.FLOAT32)
    if block_indices:
        order = _block_order(op, block_indices, depth, block)
        x = op.apply(cmd.index_select(-1), x, op.constant(order))
        ordered = _unpacked(rows, bits, depth)[:, order]
        rows, width = (ordered, 8) if bits == 8 else (pack_nibbles(ordered), 4)
    command, codes = _decoder(op, b, rows, width if block_indices else bits, depth, block)
    scale = _rows(op, scales, "scales", blocks)
    if zero and zero.dtype.is_float:  # a zero point between two codes amounts to a minimum
        scale = scale.astype(np.float32)
        offset = rearranged(op, zero, -_rows(op, zero, "zero_points", blocks).astype("f4") * scale)
    else:
        offset = _zero_points(op, zero, bits, blocks)
    w = op.apply(command, codes, rearranged(op, scales, scale), offset)
    if op.attribute("accuracy_level") == _INT8_LEVEL:
        parts = op.graph.add(cmd.dynamic_quantize("int8", -1, block), [x])
        x = op.apply(cmd.dequantize(group=block), *list(parts)[:2])
    y = op.apply(cmd.gemm(transpose_b=True), x, w, bias and op.cast(bias, DType.FLOAT32))
    return op.cast(y, a.dtype)


def _block_order(op: Op, block_indices: Symbol, depth: int, block: int) -> Array:
    """GPTQ assigns the depths to blocks out of order. Returns the order that gathers each block."""
    indices = op.array(block_indices, "g_idx").ravel()[:depth]
    order = np.argsort(indices, kind="stable")
    if not np.array_equal(indices[order], np.arange(depth) // block):
        raise ParameterError(f"g_idx must assign {block} of the {depth} depths to each block")
    return order


@operator("com.microsoft.GatherBlockQuantized")
def _gather(
    op: Op, data: Symbol, indices: Symbol, scales: Symbol, zero: Symbol | None = None
) -> Symbol:
    rules.common_dtype(INDICES, indices=indices.spec)
    bits, block = op.choice("bits", 2, 4, 8), op.attribute("block_size")
    axis = shapes.axis_of(op.attribute("quantize_axis"), data.ndim)
    if op.has_four_bits(0):
        table = block_dequantized(op, data, scales, zero, axis, block, DType.FLOAT32)
    elif axis == data.ndim - 1:
        rules.common_dtype([DType.UINT8], data=data.spec)
        rows = stored_array(op, data, "data")
        command, codes = _decoder(op, data, rows, bits, rows.shape[-1] * 8 // bits, block)
        offset = _zero_points(op, zero, bits, shapes.concrete(scales.shape))
        table = op.apply(
            command, codes, rearranged(op, scales, stored_array(op, scales, "scales")), offset
        )
    else:
        raise ParameterError("for uint8 data, quantize_axis must be the last axis")
    y = op.apply(cmd.index_select(op.attribute("gather_axis")), table, indices)
    return op.cast(y, scales.dtype)

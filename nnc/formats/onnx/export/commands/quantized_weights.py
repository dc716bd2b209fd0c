"""Products and lookups that read a quantised matrix without decoding all of it.

The standard form would be DequantizeLinear and MatMul, for which ONNX Runtime either decodes the
matrix in every run or rounds the other operand too. So groups use its own MatMulNBits.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nnc import cmd
from nnc.core import dims, shapes
from nnc.core.dtypes import Array, DType
from nnc.core.shapes import Spec
from nnc.formats.onnx.export.commands.quantization import decoded
from nnc.formats.onnx.export.converter import Op
from nnc.formats.onnx.export.emitter import OnnxValue, Stored
from nnc.ir.quantized import pack_nibbles
from nnc.ir.values import Value
from nnc.ir.views import Permute

# The sizes of blocks for which MatMulNBits has kernels.
_BLOCK_SIZES = (16, 32, 64, 128, 256)
# The accuracy level that lets MatMulNBits round its other operand to int8, group by group.
_INT8_LEVEL = 4


class _Matrix(NamedTuple):
    """A stored matrix that `dequantize` decodes."""

    command: cmd.dequantize
    shape: tuple[int, ...]
    codes: OnnxValue
    scale: OnnxValue
    offset: OnnxValue | None


class _Blocks(NamedTuple):
    """The operands of MatMulNBits. Each has a row for each of the product's columns."""

    codes: OnnxValue
    """Unsigned, and padded to whole blocks."""
    scale: OnnxValue
    zero_points: OnnxValue | None
    """Packed like the codes. Without them, the middle code stands for 0."""
    minimums: OnnxValue | None
    """What that middle code stands for instead."""
    size: int
    """The codes in a block."""


def _matrix(op: Op, value: Value | None, axis: int) -> _Matrix | None:
    """Returns None unless any groups, and any pairs of 4-bit codes, lie along `axis`."""
    node = op.producers.get(value)
    if not (value and node and isinstance(command := node.operation, cmd.dequantize)):
        return None
    codes, scale, *offset = parts = [op.values[x] for x in node.operands]
    is_matrix = value.ndim == 2 and value.dtype is DType.FLOAT32 and 0 not in value.shape
    is_narrow = codes.dtype.itemsize == 1 and scale.dtype is not DType.FLOAT64
    if not (is_matrix and is_narrow and all(x.stored for x in parts)):
        return None
    if command.axis % 2 != axis and (command.group or command.bits == 4):
        return None
    if not command.group and any((1, 1, *x.shape)[axis - 2] != 1 for x in parts[1:]):
        return None
    shape = shapes.concrete(value.shape)
    return _Matrix(command.replace(axis=axis), shape, codes, scale, next(iter(offset), None))


def _read(x: OnnxValue) -> Array:
    assert x.stored
    return x.stored.read()


def _blocks(op: Op, matrix: _Matrix) -> _Blocks | None:
    """A group that is longer than the longest block becomes several blocks with equal scales."""
    command, shape, codes, scale, offset = matrix
    bits, axis = command.bits, command.axis
    columns, depth = shape[1 - axis], shape[axis]
    group = command.group or depth
    fitting = [size for size in _BLOCK_SIZES if group % size == 0]
    if not fitting and group < depth:
        return None
    block, middle = max(fitting, default=_BLOCK_SIZES[0]), 2 ** (bits - 1)
    count, width = -(-depth // block), block * bits // 8
    groups, of_block = (columns, -(-depth // group)), np.arange(count) * block // group
    # Flipping the top bit of a signed code adds `middle` to it.
    shift = middle if codes.dtype is DType.INT8 else 0

    def per_block(x: OnnxValue) -> OnnxValue:
        x = op.reshape(x.widened(), (1, 1, *x.shape)[-2:])
        x = op.expand(x if axis else op.swap_last(x), groups)
        return (
            x if groups[1] == count else op("Gather", x, of_block, axis=1).shaped((columns, count))
        )

    def code_rows() -> Array:
        rows = np.moveaxis(_read(codes), axis, 1).view(np.uint8)
        rows = rows ^ (shift * (0x11 if bits == 4 else 1))
        return np.pad(rows, [(0, 0), (0, count * width - rows.shape[1])])

    scales, zero_points, minimums = per_block(scale), None, None
    if offset and offset.dtype.is_float:
        minimums = per_block(offset)
        minimums = minimums if shift else (minimums + scales * middle).shaped(scales.shape)
    else:
        points = np.atleast_2d(_read(offset) if offset else 0).astype(np.int16) + shift
        if points.min() < 0 or points.max() >= 2 * middle:
            return None
        if (points != middle).any():
            rows = np.broadcast_to(points if axis else points.T, groups)[:, of_block].astype(
                np.uint8
            )
            packed = pack_nibbles(rows) if bits == 4 else rows
            name = offset.name if offset else f"{codes.name}.zero_points"
            zero_points = op.initializer(
                name, DType.UINT8, Stored(packed.shape, lambda: packed), command
            )
    stored = op.initializer(
        codes.name, DType.UINT8, Stored((columns, count, width), code_rows), command
    )
    return _Blocks(stored, scales, zero_points, minimums, block)


def quantized_product(op: Op, command: cmd.gemm) -> OnnxValue | None:
    """The product of the node that is being converted, without its bias, if it has a quick form."""
    a, b = op.current.operands[:2]
    depth_axis = int(command.transpose_b)
    while b.ndim == 2 and (node := op.producers.get(b)) and isinstance(node.operation, Permute):
        b, depth_axis = node.operands[0], node.operation.axes[depth_axis] % 2
    matrix = _matrix(op, b, depth_axis)
    if not matrix or (command.transpose_a and a.ndim > 1) or 0 in a.shape:
        return None
    rounding, source = _dynamically_quantized(op, a)
    if rounding == cmd.dynamic_quantize() and (y := _integer_product(op, a, matrix)):
        return y
    maker = op.producers.get(a)
    if (
        maker
        and isinstance(maker.operation, cmd.dequantize)
        and not (rounding or matrix.command.group)
    ):
        return None  # runtimes fuse the standard form of static quantisation
    if not (blocks := _blocks(op, matrix)):
        return None
    (columns, count), depth, group = blocks.scale.shape, matrix.shape[depth_axis], blocks.size
    is_rounded = rounding in (
        cmd.dynamic_quantize("int8", axis, group) for axis in (-1, a.ndim - 1)
    )
    x = op.values[a]
    inputs = [op.values[source] if source and is_rounded else x, *blocks[:3]]
    (y,) = op.node(
        "com.microsoft.MatMulNBits",
        inputs,
        [DType.FLOAT32],
        K=depth,
        N=columns,
        bits=matrix.command.bits,
        block_size=group,
        accuracy_level=_INT8_LEVEL if is_rounded else None,
    )
    y.shaped(op.result.shape)
    if not blocks.minimums:
        return y
    # A minimum adds the same to its whole group, so it multiplies the sum of that group of `x`.
    padded = op.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, count * group - depth)])
    sums = op.reduce("ReduceSum", op.reshape(padded, (*x.shape[:-1], count, group)), [-1], False)
    return y + op("MatMul", sums, op.swap_last(blocks.minimums))


def _dynamically_quantized(op: Op, a: Value) -> tuple[cmd.dynamic_quantize | None, Value | None]:
    """If `a` is a float32 value after `dynamic_quantize` and back, that command and that value."""
    decoder = op.producers.get(a)
    if decoder and isinstance(decoder.operation, cmd.dequantize):
        encoder = op.producers.get(decoder.inputs[0])
        if encoder and isinstance(command := encoder.operation, cmd.dynamic_quantize):
            (source,), parts = encoder.operands, decoder.operands
            needed = 2 if command.dtype == "int8" else 3
            is_whole = len(parts) >= needed and parts == list(encoder.outputs[: len(parts)])
            if is_whole and decoder.operation.group == command.group and source.spec == a.spec:
                return command, source
    return None, None


def _integer_product(op: Op, a: Value, matrix: _Matrix) -> OnnxValue | None:
    """The steps that ONNX Runtime fuses into DynamicQuantizeMatMul."""
    command, shape, codes, scale, offset = matrix
    columns = shape[1 - command.axis]
    if command.bits != 8 or command.group or a.ndim < 2 or (offset and offset.dtype.is_float):
        return None

    def per_column(x: OnnxValue) -> OnnxValue:
        return op.reshape(x, () if dims.product(x.shape) == 1 else (columns,))

    x, x_scale, x_zero = (op.values[each] for each in op.producers[a].operands)
    inputs = [
        x,
        op.swap_last(codes) if command.axis else codes,
        x_zero,
        offset and per_column(offset),
    ]
    (sums,) = op.node("MatMulInteger", inputs, [DType.INT32])
    return sums.to(DType.FLOAT32) * (x_scale * per_column(scale.widened()))


def quantized_lookup(op: Op, axis: int, indices: OnnxValue) -> OnnxValue | None:
    """Gathers rows of codes and decodes only those, if the node's table is quantised by rows."""
    if axis != 0 or not (matrix := _matrix(op, op.current.inputs[0], axis=1)):
        return None
    command, (_, length), codes, scale, offset = matrix

    def rows(x: OnnxValue) -> OnnxValue:
        if x.ndim < 2 or x.shape[0] == 1:
            return op.reshape(x, x.shape[-1:])
        return op("Gather", x, indices).shaped((*indices.shape, *x.shape[1:]))

    def picked(x: OnnxValue) -> OnnxValue:
        """Unlike `rows`, this gives each index a row even if the table has only one."""
        return op.reshape(op("Gather", x, indices), (*indices.shape, dims.product(x.shape[1:])))

    command = command.replace(axis=-1)
    if not (blocks := _blocks(op, matrix)):
        return decoded(op, command, op.result, picked(codes), rows(scale), offset and rows(offset))
    # A table that is tied to a product is stored once, as that needs it.
    count, bits, group = blocks.scale.shape[1], command.bits, blocks.size
    zero = op.tensor(2 ** (bits - 1), DType.UINT8)
    if blocks.zero_points:
        spec, one = Spec((*indices.shape, count), DType.FLOAT32), op.tensor(1, DType.FLOAT32)
        unpack = cmd.dequantize(bits, length=count if bits == 4 and count % 2 else None)
        zero = (
            decoded(op, unpack, spec, picked(blocks.zero_points), one, None)
            .to(DType.UINT8)
            .shaped(spec.shape)
        )
    whole = Spec((*indices.shape, count * group), DType.FLOAT32)
    y = decoded(
        op,
        command.replace(group=group, length=None),
        whole,
        picked(blocks.codes),
        picked(blocks.scale),
        zero,
    )
    if blocks.minimums:
        y += op("Gather", picked(blocks.minimums), op.arange(count * group) / group, axis=-1)
    return y if count * group == length else op.slice(y, -1, 0, length)

"""Products and lookups that read a quantised matrix without decoding all of it.

The standard form would be DequantizeLinear and MatMul, for which ONNX Runtime either decodes the
matrix in every run or rounds the other operand too. So groups use its own MatMulNBits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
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
    bits: int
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


def _splits_bytes(op: Op) -> bool:
    """Whether 8-bit codes become two matrices, of their high and of their low four bits.

    Unless it may round the other operand, ONNX Runtime decodes all 8-bit codes in each run. Two
    products with 4 bits take twice the arithmetic, but are many times as quick on a single row,
    which is what a model with state usually has.
    """
    nodes = op.function.nodes
    return bool(op.function.states) and not any(
        isinstance(node.operation, cmd.dynamic_quantize) for node in nodes
    )


def _blocks(op: Op, matrix: _Matrix) -> list[_Blocks]:
    """Returns terms whose sum is the matrix, or none if MatMulNBits cannot take it.

    A group that is longer than the longest block becomes several blocks with equal scales.
    """
    command, shape, codes, scale, offset = matrix
    bits, axis = command.bits, command.axis
    columns, depth = shape[1 - axis], shape[axis]
    group = command.group or depth
    fitting = [size for size in _BLOCK_SIZES if group % size == 0]
    if not fitting and group < depth:
        return []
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
        padded = np.pad(rows, [(0, 0), (0, count * width - rows.shape[1])])
        padded ^= np.uint8(shift * (0x11 if bits == 4 else 1))
        return padded

    scales, minimums, points = per_block(scale), None, np.full((1, 1), middle)
    if offset and offset.dtype.is_float:
        minimums = per_block(offset)
        minimums = minimums if shift else (minimums + scales * middle).shaped(scales.shape)
    else:
        points = np.atleast_2d(_read(offset) if offset else 0).astype(np.int16) + shift
        if points.min() < 0 or points.max() >= 2 * middle:
            return []
    points = np.broadcast_to(points if axis else points.T, groups)[:, of_block].astype(np.uint8)

    def term(ending: str, field: Callable[[Array], Array], factor: int) -> _Blocks:
        """`field` takes this term's part of each code. Only a part needs packing again."""
        own_bits, zero_points = 4 if ending else bits, None
        if (field(points) != 2 ** (own_bits - 1)).any():
            packed = pack_nibbles(field(points)) if own_bits == 4 else points
            name = f"{offset.name if offset else f'{codes.name}.zero_points'}{ending}"
            zero_points = op.initializer(
                name, DType.UINT8, Stored(packed.shape, packed.view), command
            )
        read = (lambda: pack_nibbles(field(code_rows()))) if ending else code_rows
        stored = Stored((columns, count, block * own_bits // 8), read)
        rows = op.initializer(codes.name + ending, DType.UINT8, stored, command)
        return _Blocks(
            rows, scales.scaled(factor).shaped(scales.shape), zero_points, None, own_bits, block
        )

    terms = [term("", lambda x: x, 1)]
    if bits == 8 and _splits_bytes(op):
        terms = [term(".high", lambda x: x >> 4, 16), term(".low", lambda x: x & 15, 1)]
    return [terms[0]._replace(minimums=minimums), *terms[1:]]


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
    if not (terms := _blocks(op, matrix)):
        return None
    (columns, count), depth, group = terms[0].scale.shape, matrix.shape[depth_axis], terms[0].size
    is_rounded = rounding in [
        cmd.dynamic_quantize("int8", axis, group) for axis in (-1, a.ndim - 1)
    ]
    x = op.values[a]
    products = [
        op.node(
            "com.microsoft.MatMulNBits",
            [op.values[source] if source and is_rounded else x, *term[:3]],
            [DType.FLOAT32],
            K=depth,
            N=columns,
            bits=term.bits,
            block_size=group,
            accuracy_level=_INT8_LEVEL if is_rounded else None,
        )[0].shaped(op.result.shape)
        for term in terms
    ]
    y = functools.reduce(operator.add, products)
    if not (minimums := terms[0].minimums):
        return y
    # A minimum adds the same to its whole group, so it multiplies the sum of that group of `x`.
    padded = op.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, count * group - depth)])
    sums = op.reduce("ReduceSum", op.reshape(padded, (*x.shape[:-1], count, group)), [-1], False)
    return y + op("MatMul", sums, op.swap_last(minimums))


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
    if not (terms := _blocks(op, matrix)):
        return decoded(op, command, op.result, picked(codes), rows(scale), offset and rows(offset))
    # A table that is tied to a product is stored once, as that needs it.
    count, group = terms[0].scale.shape[1], terms[0].size

    def term_rows(term: _Blocks) -> OnnxValue:
        zero = op.tensor(2 ** (term.bits - 1), DType.UINT8)
        if term.zero_points:
            spec, one = Spec((*indices.shape, count), DType.FLOAT32), op.tensor(1, DType.FLOAT32)
            unpack = cmd.dequantize(term.bits, length=count if term.bits == 4 else None)
            zero = decoded(op, unpack, spec, picked(term.zero_points), one, None)
            zero = zero.to(DType.UINT8).shaped(spec.shape)
        whole = Spec((*indices.shape, count * group), DType.FLOAT32)
        decode = cmd.dequantize(term.bits, group=group)
        return decoded(op, decode, whole, picked(term.codes), picked(term.scale), zero)

    y = functools.reduce(operator.add, map(term_rows, terms))
    if minimums := terms[0].minimums:
        y += op("Gather", picked(minimums), op.arange(count * group) / group, axis=-1)
    return y if count * group == length else op.slice(y, -1, 0, length)

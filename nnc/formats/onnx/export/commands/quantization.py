"""Quantisation. What the standard operators cannot express becomes arithmetic."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nnc import cmd
from nnc.commands.quantization import code_range, grouped_shape
from nnc.core import dims, shapes
from nnc.core.dtypes import Array, DType, as_dtype
from nnc.core.shapes import Shape, Spec
from nnc.formats.onnx.export.commands.convolution import in_layout, window_operands
from nnc.formats.onnx.export.commands.elementwise import interleave
from nnc.formats.onnx.export.converter import END, Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue, Stored
from nnc.formats.onnx.protos import TensorProto
from nnc.ir.quantized import pack_nibbles, unpack_nibbles

_BYTES = (DType.INT8, DType.UINT8)


def _spread(
    op: Op, entries: OnnxValue, shape: Shape, axis: int | None, group: int | None
) -> OnnxValue:
    """Makes the scales or offsets of groups broadcast to the numbers."""
    if axis is None or group is None:
        return entries
    from_end = shapes.axis_of(axis, len(shape)) - len(shape)
    if entries.ndim < -from_end or entries.shape[from_end] == 1:
        return entries
    return op("Gather", entries, op.arange(shape[from_end]) / group, axis=from_end)


def _real(*values: OnnxValue | Spec) -> DType:
    return DType.FLOAT64 if any(x.dtype is DType.FLOAT64 for x in values) else DType.FLOAT32


def _per_axis(
    op: Op, shape: Shape, scale: OnnxValue, offset: OnnxValue | None
) -> tuple[list[OnnxValue | None], int | None] | None:
    """The scale and zero point for a linear operator, and its axis, if they vary along only one."""
    if offset and offset.dtype.is_float:
        return None
    entries = [scale.widened(), offset]
    varying = {
        axis - x.ndim for x in entries if x for axis, size in enumerate(x.shape) if size != 1
    }
    if not varying:
        return [x and op.reshape(x, ()) for x in entries], None
    if len(varying) > 1:
        return None
    (axis,) = varying
    vectors = [
        x and op.expand(op.reshape(x, [dims.product(x.shape)]), [shape[axis]]) for x in entries
    ]
    return vectors, axis + len(shape)


@converts(cmd.dequantize, widens=False)
def _dequantize(
    op: Op, command: cmd.dequantize, codes: OnnxValue, scale: OnnxValue, offset: OnnxValue | None
) -> OnnxValue:
    shape = op.result.shape
    is_linear = codes.dtype in _BYTES or (codes.dtype is DType.INT32 and not offset)
    if is_linear and _real(scale, op.result) is DType.FLOAT32 and 0 not in shape:
        is_plain = command.bits == 8 and command.group is None
        if is_plain and (found := _per_axis(op, shape, scale, offset)):
            return op.node("DequantizeLinear", [codes, *found[0]], [DType.FLOAT32], axis=found[1])[
                0
            ]
        if codes.dtype in _BYTES and (y := _stored_blocks(op, command, codes, scale, offset)):
            return y
    return decoded(op, command, op.result, codes, scale, offset)


def _stored_blocks(
    op: Op, command: cmd.dequantize, codes: OnnxValue, scale: OnnxValue, offset: OnnxValue | None
) -> OnnxValue | None:
    """DequantizeLinear on stored codes that have groups or 4 bits, which readers keep quantised."""
    if not codes.stored or not codes.ndim or (command.bits == 8 and command.group is None):
        return None
    if offset and (offset.dtype.is_float or not offset.stored):
        return None
    shape, read = shapes.concrete(op.result.shape), codes.stored.read
    axis = shapes.axis_of(command.axis, len(shape))
    varies = any(
        x.ndim >= len(shape) - axis and x.shape[axis - len(shape)] != 1
        for x in (scale, offset)
        if x
    )
    group = min(command.group or (1 if varies else shape[axis]), shape[axis])
    blocks = shapes.concrete(grouped_shape(shape, axis, group))
    if command.bits == 4:
        if offset and offset.stored:
            points, (low, high) = offset.stored.read(), code_range(codes.dtype, 4)
            if points.min() < low or points.max() > high:
                return None
            offset = _four_bits(op, offset, blocks, lambda: np.broadcast_to(points, blocks))

        def unpacked() -> Array:
            return np.moveaxis(
                unpack_nibbles(np.moveaxis(read(), axis, -1))[..., : shape[axis]], -1, axis
            )

        codes = _four_bits(op, codes, shape, unpacked)
    inputs = [codes, op.expand(scale.widened(), blocks), offset and op.expand(offset, blocks)]
    return op.node("DequantizeLinear", inputs, [DType.FLOAT32], axis=axis, block_size=group)[0]


def _four_bits(
    op: Op, like: OnnxValue, shape: tuple[int, ...], read: Callable[[], Array]
) -> OnnxValue:
    code = TensorProto.INT4 if like.dtype is DType.INT8 else TensorProto.UINT4
    stored = Stored(shape, lambda: pack_nibbles(read().reshape(-1)), code)
    return op.initializer(like.name, like.dtype, stored, op.current.operation)


def decoded(
    op: Op,
    command: cmd.dequantize,
    y: Spec,
    codes: OnnxValue,
    scale: OnnxValue,
    offset: OnnxValue | None,
) -> OnnxValue:
    """Computes `command` by arithmetic."""
    real, where = _real(scale, y), (y.shape, command.axis, command.group)
    values = codes.to(real)
    if command.bits == 4:
        last = _swap(command.axis, y.rank)
        rows = op.permute(values, last)
        high = op("Floor", rows / 16)
        low = rows - high * 16
        low = op("Where", low > 7, low - 16, low) if codes.dtype is DType.INT8 else low
        values = interleave(op, low, high, (*rows.shape[:-1], 2 * rows.shape[-1]))
        values = op.slice(values, -1, 0, command.length) if command.length else values
        values = op.permute(values, last)
    scale = _spread(op, scale.to(real), *where)
    if not offset:
        return values * scale
    shift = _spread(op, offset.to(real), *where)
    return values * scale + shift if offset.dtype.is_float else (values - shift) * scale


def _swap(axis: int, rank: int) -> tuple[int, ...]:
    """The permutation that exchanges `axis` with the last one."""
    return cmd.transpose(axis, -1).order(rank)


def _encoded(
    op: Op, x: OnnxValue, scale: OnnxValue, offset: OnnxValue | None, limits: tuple[int, int]
) -> OnnxValue:
    """Returns the codes as floats. `offset` is a zero point."""
    codes = op("Round", x / scale)
    codes = codes + offset if offset else codes
    return op("Where", op("IsNaN", codes), 0, op("Clip", codes, *limits))


@converts(cmd.quantize)
def _quantize(
    op: Op, command: cmd.quantize, x: OnnxValue, scale: OnnxValue, offset: OnnxValue | None
) -> OnnxValue:
    dtype, real = as_dtype(command.dtype), _real(x, scale)
    is_plain = command.bits == 8 and command.group is None and dtype in _BYTES and 0 not in x.shape
    if is_plain and real is DType.FLOAT32:
        zero = offset or op.tensor(0, dtype)
        if found := _per_axis(op, x.shape, scale, zero):
            return op.node("QuantizeLinear", [x, *found[0]], [dtype], axis=found[1])[0]
    where = x.shape, command.axis, command.group
    values, shift = x.to(real), offset and _spread(op, offset.to(real), *where)
    if offset and shift and offset.dtype.is_float:
        values, shift = values - shift, None
    limits = code_range(dtype, command.bits)
    codes = _encoded(op, values, _spread(op, scale.to(real), *where), shift, limits)
    if command.bits == 8:
        return codes
    last = _swap(command.axis, x.ndim)
    rows = op.permute(codes.to(DType.INT32), last)
    rows = op.pad(rows, [*[(0, 0)] * (x.ndim - 1), (0, x.shape[command.axis] % 2)])
    low, high = (op.slice(rows, -1, first, END, 2) for first in (0, 1))
    return op.permute(op("Mod", low, 16) + high * 16, last)


@converts(cmd.dynamic_quantize)
def _dynamic_quantize(op: Op, command: cmd.dynamic_quantize, x: OnnxValue) -> list[OnnxValue]:
    is_signed, group = command.dtype == "int8", command.group
    if not is_signed and command.axis is None and x.dtype is DType.FLOAT32 and 0 not in x.shape:
        return op.node("DynamicQuantizeLinear", [x], [DType.UINT8, DType.FLOAT32, DType.UINT8])
    shape: Shape
    # Each range includes 0, so padding changes none, and gives one to an empty row.
    if command.axis is None:
        rows, axis, shape = op.pad(op.reshape(x, [dims.product(x.shape)]), [(0, 1)]), 0, ()
    else:
        axis = shapes.axis_of(command.axis, x.ndim)
        length, sides = x.shape[axis], [(0, 0)] * x.ndim
        width = group or dims.larger(length, 1)
        count = (length + group - 1) // group if group else 1
        shape = shapes.with_size(x.shape, axis, count)
        rows = op.pad(x, [*sides[:axis], (0, count * width - length), *sides[axis + 1 :]])
        rows, axis = op.reshape(rows, (*shape[: axis + 1], width, *shape[axis + 1 :])), axis + 1
    low = op("Min", op.reduce("ReduceMin", rows, [axis], False), 0)
    high = op("Max", op.reduce("ReduceMax", rows, [axis], False), 0)
    step = op("Max", high, -low) / 127 if is_signed else (high - low) / 255
    scale, limits = op("Where", step.equals(0), 1, step), (-127, 127) if is_signed else (0, 255)
    offset = op.full(shape, 0, x.dtype) if is_signed else _encoded(op, -low, scale, None, limits)
    scales, offsets = (
        _spread(op, each.shaped(shape), x.shape, command.axis, group) for each in (scale, offset)
    )
    return [_encoded(op, x, scales, None if is_signed else offsets, limits), scale, offset]


def _centred(codes: OnnxValue, offset: OnnxValue | None, dtype: DType) -> OnnxValue:
    return (codes.to(dtype) - offset).shaped(codes.shape) if offset else codes.to(dtype)


@converts(cmd.gemm_integer)
def _gemm_integer(
    op: Op,
    command: cmd.gemm_integer,
    a: OnnxValue,
    b: OnnxValue,
    a_offset: OnnxValue | None,
    b_offset: OnnxValue | None,
) -> OnnxValue:
    offsets = a_offset, b_offset
    if (
        min(a.ndim, b.ndim) < 2
        or 0 in a.shape
        or any(x and dims.product(x.shape) != 1 for x in offsets)
    ):
        return op("MatMul", _centred(a, a_offset, DType.INT32), _centred(b, b_offset, DType.INT32))
    inputs = [a, b, *(x and op.reshape(x, ()) for x in offsets)]
    return op.node("MatMulInteger", inputs, [DType.INT32])[0]


@converts(cmd.convolution_integer)
def _convolution_integer(
    op: Op,
    command: cmd.convolution_integer,
    x: OnnxValue,
    w: OnnxValue,
    x_offset: OnnxValue | None,
    w_offset: OnnxValue | None,
) -> OnnxValue:
    """ConvInteger takes one zero point for each operand, so any others are convolved themselves."""
    if 0 in (*x.shape, *w.shape):
        return op.full(op.result.shape, 0, DType.INT32)
    has_named_padding = dims.mentioned(
        tuple(s[-2:] for s in command.product.sweeps(x.shape, w.shape))
    )

    def terms(
        codes: OnnxValue, offset: OnnxValue | None
    ) -> list[tuple[OnnxValue, OnnxValue | None]]:
        if offset and (dims.product(offset.shape) != 1 or has_named_padding):
            return [(codes, None), (op.expand(offset, codes.shape), None)]
        return [(codes, offset and op.reshape(offset, ()))]

    sums = []
    for i, (image, image_zero) in enumerate(terms(x, x_offset)):
        for j, (taps, taps_zero) in enumerate(terms(w, w_offset)):
            *operands, attributes = window_operands(op, command.product, image, taps)
            inputs: list[Any] = [*operands, image_zero, taps_zero]
            (y,) = op.node("ConvInteger", inputs, [DType.INT32], **attributes)
            sums.append(y if i == j else -y)
    return in_layout(op, command.layout, functools.reduce(operator.add, sums))

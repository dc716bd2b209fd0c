"""Quantisation. It computes in float32 like other backends, since one bit can decide a code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from nnc import cmd
from nnc.backends.builder import Builder
from nnc.backends.reference.adapter import backward, emit_numpy, forward, implementations
from nnc.backends.reference.common.sums import sum_into
from nnc.backends.reference.convolution import convolve
from nnc.commands.framework.base import Forward
from nnc.commands.quantization import code_range, grouped_shape
from nnc.core.dtypes import Array, DType, as_dtype
from nnc.core.shapes import concrete

F = TypeVar("F", bound=Callable[..., None])


def _in_float32(declaration: type[Forward]) -> Callable[[F], F]:
    """Like `forward`, but floats narrower than float64 arrive as float32."""

    def enter(function: F) -> F:
        @implementations.forward(declaration)
        def emit(builder: Builder, command: Forward, **operands: Any) -> None:
            read = {slot.name for slot in command.reads}
            emit_numpy(builder, function, command, operands, read, DType.FLOAT32)

        return function

    return enter


def _spread(entries: Array, shape: tuple[int, ...], axis: int | None, group: int | None) -> Array:
    """Returns each number's own scale or offset."""
    if axis is None or group is None:
        return entries
    entries = np.broadcast_to(entries, concrete(grouped_shape(shape, axis, group)))
    return entries.take(np.arange(shape[axis]) // group, axis)


def _encoded(x: Array, scale: Array, offset: Array | None, limits: tuple[int, int]) -> Array:
    if offset is not None and offset.dtype.kind == "f":
        x, offset = x - offset, None
    codes = np.rint(x / scale) + (0 if offset is None else offset)
    return np.asarray(np.nan_to_num(np.clip(codes, *limits))).astype(np.int64)


@_in_float32(cmd.quantize)
def _quantize(
    command: cmd.quantize, x: Array, scale: Array, offset: Array | None, codes: Array
) -> None:
    where = (x.shape, command.axis, command.group)
    offset = None if offset is None else _spread(offset, *where)
    limits = code_range(as_dtype(command.dtype), command.bits)
    values = _encoded(x, _spread(scale, *where), offset, limits)
    if command.bits == 4:
        values, codes = (np.moveaxis(each, command.axis, 0) for each in (values, codes))
        high, values = values[1::2], values[::2] & 15
        values[: len(high)] += 16 * high
    codes[...] = values


def _unpacked(command: cmd.dequantize, codes: Array, shape: tuple[int, ...]) -> Array:
    if command.bits == 8:
        return codes
    positions = np.arange(shape[command.axis])
    pairs = np.moveaxis(codes.take(positions // 2, command.axis), command.axis, -1)
    return np.moveaxis(np.where(positions % 2, pairs, pairs << 4) >> 4, -1, command.axis)


@_in_float32(cmd.dequantize)
def _dequantize(
    command: cmd.dequantize, codes: Array, scale: Array, offset: Array | None, y: Array
) -> None:
    where, real = (y.shape, command.axis, command.group), np.result_type(scale, y)
    values, scale = _unpacked(command, codes, y.shape).astype(real), _spread(scale, *where)
    if offset is None:
        y[...] = values * scale
    elif offset.dtype.kind == "f":
        y[...] = values * scale + _spread(offset, *where)
    else:
        y[...] = (values - _spread(offset, *where).astype(real)) * scale


@backward(cmd.dequantize)
def _dequantize_backward(
    command: cmd.dequantize,
    dy: Array,
    codes: Array,
    scale: Array,
    offset: Array | None,
    dcodes: None,
    dscale: Array | None,
    doffset: Array | None,
) -> None:
    steps = _unpacked(command, codes, dy.shape).astype(np.float64)
    if offset is not None and offset.dtype.kind != "f":
        steps -= _spread(offset, dy.shape, command.axis, command.group)
    for gradient, terms in ((dscale, dy * steps), (doffset, dy)):
        if command.group:
            starts = range(0, dy.shape[command.axis], command.group)
            terms = np.add.reduceat(terms, starts, command.axis)
        sum_into(gradient, terms)


@_in_float32(cmd.dynamic_quantize)
def _dynamic_quantize(
    command: cmd.dynamic_quantize, x: Array, codes: Array, scale: Array, offset: Array
) -> None:
    axis, group = command.axis, command.group

    def extreme(function: np.ufunc) -> Array:
        if axis is None or group is None:
            return np.asarray(function.reduce(x, axis, initial=0, keepdims=axis is not None))
        return np.asarray(function(function.reduceat(x, range(0, x.shape[axis], group), axis), 0))

    low, high = extreme(np.minimum), extreme(np.maximum)
    symmetric = command.dtype == "int8"
    step = np.maximum(high, -low) / 127 if symmetric else (high - low) / 255
    scale[...] = np.where(step == 0, 1, step)
    limits = (-127, 127) if symmetric else (0, 255)
    offset[...] = 0 if symmetric else _encoded(-low, scale, None, limits)
    where = (x.shape, axis, group)
    codes[...] = _encoded(x, _spread(scale, *where), _spread(offset, *where), limits)


def _centred(codes: Array, offset: Array | None) -> Array:
    """Returns float64, which holds every sum of products of 8-bit integers exactly."""
    return codes.astype(np.float64) - (0 if offset is None else offset)


@forward(cmd.gemm_integer)
def _gemm_integer(
    command: Forward, a: Array, b: Array, a_offset: Array | None, b_offset: Array | None, y: Array
) -> None:
    y[...] = np.asarray(_centred(a, a_offset) @ _centred(b, b_offset)).astype(np.int64)


@forward(cmd.convolution_integer)
def _convolution_integer(
    command: cmd.convolution_integer,
    x: Array,
    w: Array,
    x_offset: Array | None,
    w_offset: Array | None,
    y: Array,
) -> None:
    sums = np.empty(y.shape)
    convolve(command.product, _centred(x, x_offset), _centred(w, w_offset), None, sums)
    y[...] = sums.astype(np.int64)

"""Quantisation as element-wise formulas, and integer products as products of float64."""

from __future__ import annotations

import math
from collections.abc import Iterator

from nnc import cmd
from nnc.backends.lowering.backend import find_lowering
from nnc.backends.lowering.common.maps import unbroadcast
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.quantization import IntegerProduct, code_range, grouped_shape
from nnc.core.dtypes import DType
from nnc.core.shapes import concrete


def _groups(
    axis: int | None, group: int | None, numbers: list[Region], entries: list[Region]
) -> Iterator[list[Region]]:
    """Yields views of `numbers`, followed by views of their groups' `entries` that broadcast.

    The whole groups come first, with an axis of their own, and then the short one, if there is one.
    """
    shape = numbers[0].shape
    if axis is None or group is None:
        yield [*numbers, *entries]
        return
    axis %= len(shape)
    entries = [each.broadcast_to(concrete(grouped_shape(shape, axis, group))) for each in entries]
    whole, rest = divmod(shape[axis], group)

    def split(region: Region, size: int) -> Region:
        part = region.along(axis, 0, whole * size)
        return part.reshape((*shape[:axis], whole, size, *shape[axis + 1 :]))

    if whole:
        yield [*(split(each, group) for each in numbers), *(split(each, 1) for each in entries)]
    if rest:
        yield [
            *(each.along(axis, whole * group, shape[axis]) for each in numbers),
            *(each.along(axis, whole, whole + 1) for each in entries),
        ]


def _halves(numbers: Region, codes: Region, axis: int) -> tuple[Region, Region, Region]:
    """Returns the numbers in the low and in the high halves, and the bytes that have both."""
    before = (slice(None),) * (axis % numbers.rank)
    low, high = (numbers[(*before, slice(first, None, 2))] for first in (0, 1))
    return low, high, codes[(*before, slice(high.shape[axis]))]


def _encode(
    builder: Primitives, codes: Region, x: Region, scale: Region, offset: Region | None, *ends: int
) -> None:
    with builder.scope():
        real = compute_dtype(x.dtype, scale.dtype)
        if offset and offset.dtype.is_float:
            x, offset = builder.mapped("sub", real, [x, offset]), None
        builder.map("quantize", codes, [x, scale, offset or builder.filled((), real, 0)], *ends)


@lowerings.forward(cmd.quantize)
def _quantize(
    builder: Primitives,
    command: cmd.quantize,
    x: Region,
    scale: Region,
    offset: Region | None,
    codes: Region,
) -> None:
    single = builder.like(x, DType.FLOAT32) if command.bits == 4 else codes
    entries, ends = [scale, offset or scale], code_range(codes.dtype, command.bits)
    for out, part, step, zero in _groups(command.axis, command.group, [single, x], entries):
        _encode(builder, out, part, step, offset and zero, *ends)
    if command.bits == 4:
        low, high, _ = _halves(single, codes, command.axis)
        builder.map("mod", low, [low, builder.filled((), DType.FLOAT32, 16)], False)
        paired = _halves(single, low, command.axis)[2]
        builder.map("add", paired, [paired, high], 1, 16)
        builder.copy(codes, low)


def _unpacked(builder: Primitives, codes: Region, y: Region, axis: int) -> Region:
    """Returns 4-bit codes as floats in the shape of `y`."""
    single = builder.like(y, DType.FLOAT32)
    low, high, paired = _halves(single, codes, axis)
    builder.map("scale", high, [paired], 1 / 16)
    builder.map("floor", high, [high])
    lowest = code_range(codes.dtype, 4)[0]
    builder.map("affine", low, [codes], 1, -lowest)
    builder.map("mod", low, [low, builder.filled((), DType.FLOAT32, 16)], False)
    builder.map("affine", low, [low], 1, lowest)
    return single


@lowerings.forward(cmd.dequantize)
def _dequantize(
    builder: Primitives,
    command: cmd.dequantize,
    codes: Region,
    scale: Region,
    offset: Region | None,
    y: Region,
) -> None:
    if command.bits == 4:
        codes = _unpacked(builder, codes, y, command.axis)
    entries = [scale, offset or scale]
    for out, part, step, zero in _groups(command.axis, command.group, [y, codes], entries):
        if not offset:
            builder.map("ewprod", out, [part, step])
        elif offset.dtype.is_float:
            builder.map("normalize", out, [part, builder.filled((), DType.FLOAT32, 0), step, zero])
        else:
            builder.map("centred_product", out, [part, zero, step])


@lowerings.backward(cmd.dequantize)
def _dequantize_backward(
    builder: Primitives,
    command: cmd.dequantize,
    dy: Region,
    codes: Region,
    scale: Region,
    offset: Region | None,
    dcodes: None,
    dscale: Region | None,
    doffset: Region | None,
) -> None:
    real = compute_dtype(dy.dtype, scale.dtype)
    steps, zero = builder.like(dy, real), offset if offset and not offset.dtype.is_float else None
    _dequantize(builder, command, codes, builder.filled((), real, 1), zero, steps)
    dy = builder.converted(dy, real)
    for gradient, terms in ((dscale, builder.mapped("ewprod", real, [steps, dy])), (doffset, dy)):
        if gradient and command.group:
            shape = concrete(grouped_shape(dy.shape, command.axis, command.group))
            sums = builder.scratch(shape, real)
            for part, own in _groups(command.axis, command.group, [terms], [sums]):
                builder.reduce("sum", own, part)
            terms = sums
        if gradient:
            unbroadcast(builder, gradient, terms)


@lowerings.forward(cmd.dynamic_quantize)
def _dynamic_quantize(
    builder: Primitives,
    command: cmd.dynamic_quantize,
    x: Region,
    codes: Region,
    scale: Region,
    offset: Region,
) -> None:
    symmetric = command.dtype == "int8"
    ends = (-127, 127) if symmetric else (0, 255)
    for out, part, step, zero in _groups(command.axis, command.group, [codes, x], [scale, offset]):
        step, zero = (each[(None,) * (part.rank - each.rank)] for each in (step, zero))
        low, high = (builder.reduced(end, step.shape, step.dtype, part) for end in ("min", "max"))
        builder.map("clamp", low, [low], -math.inf, 0)
        builder.map("clamp", high, [high], 0, math.inf)
        builder.map("neg", low, [low])
        builder.map("max" if symmetric else "ewsum", high, [high, low])
        builder.map("divide_by", high, [high], ends[1])
        builder.map("ewsum", step, [high, builder.mapped("equals_scalar", step.dtype, [high], 0)])
        if symmetric:
            builder.fill(zero, 0)
        else:
            _encode(builder, zero, low, step, None, *ends)
        _encode(builder, out, part, step, None if symmetric else zero, *ends)


@lowerings.forward(cmd.gemm_integer, cmd.convolution_integer)
def _integer_product(
    builder: Primitives, command: IntegerProduct, y: Region, **operands: Region | None
) -> None:
    centred = {}
    for slot in command.reads[:2]:
        codes, offset = operands[slot.name], operands[f"{slot.name}_offset"]
        assert codes is not None
        centred[slot.name] = (
            builder.mapped("sub", WIDE, [codes, offset]) if offset else builder.copied(codes, WIDE)
        )
    sums, lower = builder.like(y, WIDE), find_lowering(type(command.product))
    assert lower is not None
    lower(builder, command.product, **centred, bias=None, y=sums)
    # Winograd's transforms leave errors, but in float64 those stay far below one half. Going
    # through int64 makes a sum beyond int32 wrap around.
    builder.copy(y, builder.mapped("round", DType.INT64, [sums]))

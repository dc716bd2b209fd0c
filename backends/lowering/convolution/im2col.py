"""im2col for windows that read little of what they span, under a large stride or dilation.

A padded copy of the whole span would then be far larger than the convolution's work.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnc.backends.lowering.convolution.phases import Phase, is_readable
from nnc.backends.lowering.primitives import Primitives, compute_dtype
from nnc.backends.region import Region
from nnc.commands.geometry.windows import channels_last
from nnc.core.dtypes import DType
from nnc.core.traced import length_of, range_of

# im2col applies to an axis whose windows span this many times the elements that they read.
_SPARSENESS = 4
# A padded copy of up to so many elements takes less time than the steps that would avoid it.
_SMALL_COPY = 1 << 16


def copied_length(phase: Phase) -> int:
    """Returns the copy's length on one axis: the phase's whole span, or only what it reads."""
    span, reads = phase.end - phase.first, length_of(phase.outputs) * len(phase.taps)
    return reads if span > _SPARSENESS * reads else span


def expand(builder: Primitives, x: Region, phases: Sequence[Phase]) -> tuple[Region, list[Phase]]:
    """Returns a compact image and new phases that give the same windows as `x` and `phases`.

    On an axis that im2col applies to, the inputs of each tap lie side by side, tap after tap.
    """
    spans = [range_of(phase.first, phase.end) for phase in phases]
    lengths = list(map(copied_length, phases))
    whole = list(map(length_of, spans))
    is_needless = lengths == whole or math.prod([*x.shape[:2], *whole]) <= _SMALL_COPY
    if is_needless or is_readable(x, spans):
        return x, list(phases)

    real, order = compute_dtype(x.dtype), channels_last(x.rank)
    image = builder.scratch((*x.shape[:2], *lengths), real, order)
    if x.size:
        with builder.scope():
            offsets, is_padding = _offsets(builder, x, phases)
            picked = image if x.dtype is real else builder.like(image, x.dtype)
            origin = x.strided(image.shape, (*x.strides[:2], *[0] * len(phases)))
            builder.emit_gather(picked, origin, offsets, 0, 1)
            builder.map("masked_fill", image, [picked, is_padding], 0)
    else:
        builder.fill(image, 0)
    return image, [
        phase._replace(first=0)
        if length == len(span)
        else phase._replace(first=0, stride=1, dilation=length_of(phase.outputs))
        for phase, span, length in zip(phases, spans, lengths, strict=True)
    ]


def _offsets(builder: Primitives, x: Region, phases: Sequence[Phase]) -> tuple[Region, Region]:
    """Returns each copied element's offset to the nearest pixel, and whether it is padding."""
    offsets = is_padding = builder.filled((), DType.INT64, 0)
    for phase, size, stride in zip(phases, x.shape[2:], x.strides[2:], strict=True):
        positions = _positions(builder, phase)
        nearest = builder.mapped("clamp", DType.INT64, [positions], 0, size - 1)
        outside = builder.mapped("not_equal", DType.INT64, [positions, nearest])
        offsets = _outer_sum(builder, offsets, nearest, 1, stride)
        is_padding = _outer_sum(builder, is_padding, outside, 1, 1)
    return offsets, is_padding


def _positions(builder: Primitives, phase: Phase) -> Region:
    """Returns the position in the image, on one axis, of each element of the copy."""
    length = copied_length(phase)
    if length == phase.end - phase.first:
        steps = builder.arange(length, DType.INT64)
    else:
        taps, outputs = (builder.arange(len(r), DType.INT64) for r in (phase.taps, phase.outputs))
        steps = _outer_sum(builder, taps, outputs, phase.dilation, phase.stride).reshape((length,))
    return builder.mapped("affine", DType.INT64, [steps], 1, phase.first)


def _outer_sum(builder: Primitives, a: Region, b: Region, alpha: int, beta: int) -> Region:
    """Returns the outer sum `alpha·a + beta·b`, with the axis of `b` after those of `a`."""
    total = builder.scratch((*a.shape, *b.shape), DType.INT64)
    builder.map("add", total, [a[..., None], b], alpha, beta)
    return total

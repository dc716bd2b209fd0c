"""Which inputs and taps the outputs of a convolution meet, and the part of an image that they read.

A transposed convolution multiplies no inserted zeros: its outputs fall into phases, each of which
is a plain convolution with some of the taps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from nnc.backends.lowering.primitives import Primitives, compute_dtype
from nnc.backends.region import Region
from nnc.commands.geometry.windows import Slide, channels_last


class Slab(NamedTuple):
    """The operands of a convolution, cut down to some images and some lines of the output."""

    y: Region
    x: Region
    w: Region
    """Has the axes [group, output channel, input channel, *kernel]."""
    slides: list[Slide]
    start: int
    """Where `y` starts on the first spatial axis of the whole output."""

    @property
    def outputs(self) -> list[range]:
        """The positions that `y` covers on each spatial axis of the whole output."""
        return [range(self.start, self.start + self.y.shape[2]), *map(range, self.y.shape[3:])]


class Phase(NamedTuple):
    """On one axis, the nth of `outputs` meets input `first + n·stride + t·dilation` at tap `t`."""

    outputs: range
    taps: range
    first: int
    stride: int
    dilation: int

    @property
    def end(self) -> int:
        """One past the last input that is read."""
        spans = (len(self.outputs) - 1) * self.stride + (len(self.taps) - 1) * self.dilation
        return self.first + spans + 1


def direct_phases(slide: Slide, outputs: range) -> list[Phase]:
    first = outputs.start * slide.stride - slide.before
    return [Phase(range(len(outputs)), range(slide.kernel), first, slide.stride, slide.dilation)]


def transposed_phases(slide: Slide, outputs: range) -> list[Phase]:
    kernel, stride, dilation, before, _ = slide
    common = math.gcd(stride, dilation)
    period = stride // common
    phases = []
    for phase in range(min(stride, len(outputs))):
        reach = outputs.start + phase + before
        landing = (
            tap for tap in range(min(kernel, period)) if (reach - tap * dilation) % stride == 0
        )
        taps = range(next(landing, kernel), kernel, period)[::-1]
        first = (reach - taps.start * dilation) // stride
        phases.append(Phase(range(phase, len(outputs), stride), taps, first, 1, dilation // common))
    return phases


def part(region: Region, *ranges: range, first_axis: int = 0) -> Region:
    """The view of `ranges` on consecutive axes."""
    shape, strides, start = list(region.shape), list(region.strides), 0
    for axis, chosen in enumerate(ranges, first_axis):
        start += chosen.start * strides[axis] if chosen else 0
        shape[axis], strides[axis] = len(chosen), strides[axis] * chosen.step
    return region.strided(shape, strides, start)


def read_part(
    builder: Primitives, x: Region, phases: Sequence[list[Phase]], zeros: bool
) -> tuple[Region, list[int]]:
    """All that `phases` read of `x`, and where that starts on each spatial axis.

    What they read outside it is left out, unless `zeros` are asked for.
    """
    reads = [[phase for phase in axis if phase.taps] for axis in phases]
    if not all(reads):
        return x, [0] * len(phases)
    spans = [range(min(p.first for p in axis), max(p.end for p in axis)) for axis in reads]
    spans = spans if zeros else _inside(x, spans)
    pointwise = all(len(p.taps) == p.stride == 1 for axis in reads for p in axis)
    return padded(builder, x, spans, any_order=pointwise), [span.start for span in spans]


def padded(builder: Primitives, x: Region, spans: list[range], any_order: bool = False) -> Region:
    """`spans` of the spatial axes, with zeros outside `x`, in the compute dtype.

    The result is channels-last, unless a view in `any_order` will do.
    """
    if is_readable(x, spans, any_order):
        return part(x, *spans, first_axis=2)
    inside, real, order = _inside(x, spans), compute_dtype(x.dtype), channels_last(x.rank)
    interior = result = builder.scratch((*x.shape[:2], *map(len, spans)), real, order)
    for axis, (span, kept) in enumerate(zip(spans, inside, strict=True), 2):
        low = min(kept.start - span.start, len(span))
        builder.fill(interior.along(axis, 0, low), 0)
        builder.fill(interior.along(axis, low + len(kept), len(span)), 0)
        interior = interior.along(axis, low, low + len(kept))
    builder.copy(interior, part(x, *inside, first_axis=2))
    return result


def is_readable(x: Region, spans: list[range], any_order: bool = False) -> bool:
    """Whether `padded` needs no copy."""
    is_ordered = any_order or x.shape[1] == 1 or x.strides[1] == 1
    return is_ordered and x.dtype is compute_dtype(x.dtype) and spans == _inside(x, spans)


def _inside(x: Region, spans: list[range]) -> list[range]:
    return [
        range(max(span.start, 0), min(span.stop, size))
        for span, size in zip(spans, x.shape[2:], strict=True)
    ]

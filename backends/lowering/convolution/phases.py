"""The polyphase decomposition of a convolution, and the padded input that its phases read.

A transposed convolution is often computed by inserting zeros between the inputs. Here its outputs
are instead split by their position modulo the stride. Each such phase is a stride-1 convolution
with a subset of the taps. An ordinary convolution has a single phase.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from nnc.backends.lowering.primitives import Primitives, compute_dtype
from nnc.backends.region import Region
from nnc.commands.geometry.windows import Slide, channels_last
from nnc.core.traced import larger, length_of, range_of, smaller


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
        lines, *others = self.y.shape[2:]
        return [range_of(self.start, self.start + lines), *(range_of(0, size) for size in others)]


class Phase(NamedTuple):
    """One phase on one axis: at tap `t`, its nth output reads `first + n·stride + t·dilation`."""

    outputs: range
    taps: range
    first: int
    stride: int
    dilation: int

    @property
    def end(self) -> int:
        """One past the last input that is read."""
        spans = (length_of(self.outputs) - 1) * self.stride + (len(self.taps) - 1) * self.dilation
        return self.first + spans + 1


def direct_phases(slide: Slide, outputs: range) -> list[Phase]:
    """Returns the only phase of an ordinary convolution, for a range of outputs.

    A phase numbers its outputs from the start of that range.
    """
    first = outputs.start * slide.stride - slide.before
    renumbered = range_of(0, length_of(outputs))
    return [Phase(renumbered, range(slide.kernel), first, slide.stride, slide.dilation)]


def transposed_phases(slide: Slide, outputs: range) -> list[Phase]:
    """Returns the phases of a transposed convolution, numbering outputs as `direct_phases` does."""
    kernel, stride, dilation, before, _ = slide
    common = math.gcd(stride, dilation)
    period = stride // common
    phases = []
    for phase in range(min(stride, length_of(outputs))):
        position = outputs.start + phase + before
        matching_taps = (
            tap for tap in range(min(kernel, period)) if (position - tap * dilation) % stride == 0
        )
        taps = range(next(matching_taps, kernel), kernel, period)[::-1]
        first = (position - taps.start * dilation) // stride
        own = range_of(phase, length_of(outputs), stride)
        phases.append(Phase(own, taps, first, 1, dilation // common))
    return phases


def part(region: Region, *ranges: range, first_axis: int = 0) -> Region:
    """Views `ranges` of consecutive axes, starting at `first_axis`."""
    shape, strides, start = list(region.shape), list(region.strides), 0
    for axis, chosen in enumerate(ranges, first_axis):
        start += chosen.start * strides[axis] if chosen else 0
        shape[axis], strides[axis] = length_of(chosen), strides[axis] * chosen.step
    return region.strided(shape, strides, start)


def padded_input(
    builder: Primitives,
    x: Region,
    phases: Sequence[list[Phase]],
    zeros: bool,
    is_reread: bool = False,
) -> tuple[Region, list[int]]:
    """Returns the part of `x` that `phases` read, and its start on each spatial axis.

    Reads outside `x` are padded with zeros if `zeros` is set, and are else left out. A single
    pointwise phase may get `x` in any order, unless it `is_reread` for several phases of a group.
    """
    reads = [[phase for phase in axis if phase.taps] for axis in phases]
    if not all(reads):
        return x, [0] * len(phases)
    spans = [range_of(min(p.first for p in axis), max(p.end for p in axis)) for axis in reads]
    spans = spans if zeros else _inside(x, spans)
    pointwise = all(len(axis) == len(axis[0].taps) == axis[0].stride == 1 for axis in reads)
    return padded(builder, x, spans, pointwise and not is_reread), [span.start for span in spans]


def padded(builder: Primitives, x: Region, spans: list[range], any_order: bool = False) -> Region:
    """Returns `spans` of the spatial axes in the compute dtype, with zeros outside `x`.

    The result is channels-last. With `any_order`, it may be a view of `x` in another order.
    """
    if is_readable(x, spans, any_order):
        return part(x, *spans, first_axis=2)
    inside, real, order = _inside(x, spans), compute_dtype(x.dtype), channels_last(x.rank)
    interior = result = builder.scratch((*x.shape[:2], *map(length_of, spans)), real, order)
    for axis, (span, kept) in enumerate(zip(spans, inside, strict=True), 2):
        low = smaller(kept.start - span.start, length_of(span))
        builder.fill(interior.along(axis, 0, low), 0)
        builder.fill(interior.along(axis, low + length_of(kept), length_of(span)), 0)
        interior = interior.along(axis, low, low + length_of(kept))
    builder.copy(interior, part(x, *inside, first_axis=2))
    return result


def is_readable(x: Region, spans: list[range], any_order: bool = False) -> bool:
    """Returns True if `padded` can return a view of `x` instead of a copy."""
    is_ordered = any_order or x.shape[1] == 1 or x.strides[1] == 1
    return is_ordered and x.dtype is compute_dtype(x.dtype) and spans == _inside(x, spans)


def _inside(x: Region, spans: list[range]) -> list[range]:
    return [
        range_of(larger(span.start, 0), smaller(span.stop, size))
        for span, size in zip(spans, x.shape[2:], strict=True)
    ]

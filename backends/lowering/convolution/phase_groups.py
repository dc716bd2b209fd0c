"""Transposed convolutions whose phases are many or all alike, in a few contractions.

Input `i` contributes to position `i·stride + tap·dilation`. So the phases of neighbouring taps read
the same inputs, and write outputs that lie a dilation apart. Such phases form a group, which
becomes one more axis of a single contraction. They do not all end at the image's edge, so the
output is computed with a margin and then cropped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from nnc.backends.axes import ceil_div
from nnc.backends.lowering.convolution.phases import Phase
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.region import Region
from nnc.commands.geometry.windows import Slide

# Up to this many phases may be emitted one by one, which needs no margin and allows Winograd.
_FEW_PHASES = 32
# So many output channels fill the widest register tile by themselves.
_WIDE_PRODUCT = 64


class Group(NamedTuple):
    """`size` phases on one axis. Each phase's taps are those of the one before, shifted by 1."""

    phase: Phase
    """The group's first phase."""
    size: int
    spacing: int
    """The distance between the outputs of consecutive phases."""

    @property
    def span(self) -> range:
        """The range from the group's first output to its last."""
        outputs = self.phase.outputs
        return range(outputs.start, outputs[-1] + (self.size - 1) * self.spacing + 1)


def are_faster(builder: Primitives, y: Region, x: Region, w: Region, slides: list[Slide]) -> bool:
    """Returns True if separate phases would be too many or too narrow, or read mostly padding.

    Phases that are all alike can join the output channels in one wide product. That takes a copy of
    the filters in another order, whereas constant filters are packed straight from their own.
    """
    phases = math.prod(map(min, (slide.stride for slide in slides), y.shape[2:]))
    are_alike = all(slide.kernel % slide.stride == 0 and slide.dilation == 1 for slide in slides)
    widens = are_alike and w.shape[1] < _WIDE_PRODUCT and not builder.is_constant(w)
    return phases > (1 if widens else _FEW_PHASES) or any(map(is_sparse, slides, x.shape[2:]))


def covers(groups: Sequence[Group], outputs: int) -> bool:
    """Returns True if these are one group that writes every output, and perhaps a margin."""
    if len(groups) != 1:
        return False
    ((phase, size, spacing),), span = groups, groups[0].span
    return spacing == 1 and size == phase.outputs.step and span.start <= 0 and span.stop >= outputs


def is_sparse(slide: Slide, inputs: int) -> bool:
    """Returns True if the taps are so far apart that wide gaps separate the outputs they write."""
    return slide.kernel > 1 and _tap_distance(slide) > 2 * inputs


def groups_of(slide: Slide, inputs: int, outputs: range) -> list[Group]:
    """Returns the groups that write to `outputs`. They number outputs from that range's start."""
    kernel, stride, dilation, before, _ = slide
    distance, origin = _tap_distance(slide), outputs.start + before
    # Where no two taps write the same output, each is a phase of its own, and reads no padding.
    period = stride // math.gcd(stride, dilation) if distance < inputs else kernel
    # A group spans no more than the outputs do, which bounds the margin.
    most, groups = ceil_div(len(outputs), dilation), []
    # The phases of the first range have one tap more than those of the second.
    for same_tap_count in (range(kernel % period), range(kernel % period, min(period, kernel))):
        for tap in same_tap_count[::most]:
            size, taps = min(most, same_tap_count.stop - tap), range(tap, kernel, period)
            # The phase's output q lies at `start + q·stride`, and reads input `q - n·distance` at
            # its nth tap. Only the q and n that meet both an output and an input are kept.
            start = tap * dilation - origin
            low = max(ceil_div(-start - (size - 1) * dilation, stride), 0)
            high = min(
                (len(outputs) - 1 - start) // stride, inputs - 1 + (len(taps) - 1) * distance
            )
            last = min(high // distance, len(taps) - 1)
            if low <= high:
                taps = taps[max(ceil_div(low - inputs + 1, distance), 0) : last + 1]
                positions = range(start + low * stride, start + (high + 1) * stride, stride)
                phase = Phase(positions, taps[::-1], low - last * distance, 1, distance)
                groups.append(Group(phase, size, dilation))
    return groups


def _tap_distance(slide: Slide) -> int:
    """Returns the distance between the inputs that neighbouring taps of one phase read."""
    return slide.dilation // math.gcd(slide.stride, slide.dilation)

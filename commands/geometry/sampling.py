"""The input positions that the outputs of a resized axis read.

Positions are computed as exact fractions, so that rounding errors cannot move one just short of a
pixel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from nnc.commands.geometry import windows
from nnc.commands.resampling import upsample

HALF = Fraction(1, 2)
# Rounding to the nearest is rounding up or down after a move by a half.
TIE_OFFSETS = {"round_prefer_ceil": HALF, "round_prefer_floor": -HALF}
UPWARDS = ("ceil", "round_prefer_floor")


class Filter(NamedTuple):
    """A linear or cubic interpolation filter.

    Distances are multiplied by `squeeze`, which is below 1 when antialiasing widens the filter.
    """

    is_cubic: bool
    cubic_a: float
    squeeze: float
    excludes_outside: bool

    @property
    def radius(self) -> float:
        return (1 + self.is_cubic) / self.squeeze


class Float32Rounding(NamedTuple):
    """Rounds a position to float32, adds `offset`, and then rounds to a whole input index."""

    offset: float
    rounds_up: bool


class Sampling(NamedTuple):
    """The resampling of one axis. The `i`-th output reads at `(i·step + shift) / divisor`."""

    inputs: int
    outputs: range
    step: float
    shift: float
    divisor: float
    filter: Filter | None = None
    """Without a filter, an output copies the input at or below its position."""
    in_float32: Float32Rounding | None = None


class Line(NamedTuple):
    """An affine map from output indices to input positions: `i·step + shift`."""

    step: Fraction
    shift: Fraction

    @staticmethod
    def by_rule(rule: str, inputs: int, outputs: int, scale: Fraction) -> Line:
        step, origin = 1 / scale, Fraction(0)
        if rule == "align_corners":
            return Line(Fraction(inputs - 1, max(outputs - 1, 1)), origin)
        if rule == "asymmetric" or (rule == "pytorch_half_pixel" and outputs == 1):
            return Line(step, origin)
        if rule == "half_pixel_symmetric":
            origin = (inputs - outputs * step) / 2
        return Line(step, origin + step / 2 - (rule != "tf_half_pixel_for_nn") * HALF)

    @staticmethod
    def spanning(inputs: int, outputs: int, start: Fraction, end: Fraction) -> Line:
        if outputs == 1:
            start = end = (start + end) / 2
        return Line((end - start) * (inputs - 1) / max(outputs - 1, 1), start * (inputs - 1))

    def within(self, inputs: int, outputs: int) -> range:
        """Returns the outputs whose positions lie between the first input and the last."""
        if not self.step:
            return range(outputs if 0 <= self.shift <= inputs - 1 else 0)
        first, last = -self.shift / self.step, (inputs - 1 - self.shift) / self.step
        return range(outputs)[max(math.ceil(first), 0) : max(math.floor(last) + 1, 0)]

    def starting_at(self, output: int) -> Line:
        return Line(self.step, self.shift + output * self.step)

    def terms(self) -> tuple[float, float, float]:
        """Returns a step, shift and divisor. They are whole, unless too large for a float."""
        divisor = math.lcm(self.step.denominator, self.shift.denominator)
        divisor = divisor if divisor < 2**53 else 1
        return float(self.step * divisor), float(self.shift * divisor), float(divisor)

    def rounded(self, rounding: str) -> tuple[float, float, float]:
        """Returns `terms` of a line whose floor is this line's position under `rounding`."""
        shift = self.shift + TIE_OFFSETS.get(rounding, 0)
        if rounding in UPWARDS:
            shift += 1 - Fraction(1, math.lcm(self.step.denominator, shift.denominator))
        return Line(self.step, shift).terms()


def _as_fraction(number: float) -> Fraction:
    """Returns the simple fraction that a float stands for, such as 7/10 for 0.7."""
    simple = Fraction(number).limit_denominator(10**6)
    return simple if float(simple) == number else Fraction(number)


def samplings_of(command: upsample, x: Sequence[int], y: Sequence[int]) -> dict[int, Sampling]:
    """Returns the sampling of each axis that is resized or moved. The other axes are copied."""
    axes = windows.channels_first(command.layout, len(x))[2:]
    if command.size is None:
        scales = list(map(_as_fraction, windows.per_axis("scale", command.scale, len(axes))))
    else:
        scales = [Fraction(*ratio) for ratio in command.ratios([x[axis] for axis in axes])]
    extents = windows.per_axis("roi", command.roi, len(axes))
    return {
        axis: _sampling(command, x[axis], y[axis], scale, extent)
        for axis, scale, extent in zip(axes, scales, extents, strict=True)
        if x[axis] != y[axis] or extent or (command.coordinates and scale != 1)
    }


def _sampling(
    command: upsample, inputs: int, outputs: int, scale: Fraction, extent: Sequence[float] | None
) -> Sampling:
    rounding = "round_prefer_ceil" if command.mode == "nearest_exact" else command.rounding
    usual = "asymmetric" if command.mode == "nearest" else "half_pixel"
    rule = command.coordinates or usual
    in_float32 = command.precision == "float32" and not (command.blends or extent)
    if in_float32 and (rounded := _nearest_in_float32(rule, rounding, inputs, outputs, scale)):
        return rounded
    if extent:
        line = Line.spanning(inputs, outputs, *map(_as_fraction, extent))
    elif command.align_corners:
        line = Line.by_rule("align_corners", inputs, outputs, scale)
    else:
        line = Line.by_rule(rule, inputs, outputs, scale)
    written = line.within(inputs, outputs) if extent else range(outputs)
    line = line.starting_at(written.start)
    if not command.blends:
        return Sampling(inputs, written, *line.rounded(rounding))
    squeeze = min(float(scale), 1) if command.antialias else 1
    taps = Filter(command.mode == "cubic", command.cubic_a, squeeze, command.exclude_outside)
    return Sampling(inputs, written, *line.terms(), taps)


def _nearest_in_float32(
    rule: str, rounding: str, inputs: int, outputs: int, scale: Fraction
) -> Sampling | None:
    """Samples as ONNX Runtime does, by a float32 division by the scale.

    Returns None for a rule whose positions are not that quotient, or that quotient minus a half.
    """
    if rule == "pytorch_half_pixel":
        rule = "half_pixel" if outputs > 1 else "asymmetric"
    if rule not in ("asymmetric", "half_pixel", "tf_half_pixel_for_nn"):
        return None
    shift = 0 if rule == "asymmetric" else 0.5
    offset = TIE_OFFSETS.get(rounding, 0) - (rule == "half_pixel") * HALF
    last_step = Float32Rounding(float(offset), rounding in UPWARDS)
    return Sampling(inputs, range(outputs), 1, shift, float(np.float32(scale)), None, last_step)

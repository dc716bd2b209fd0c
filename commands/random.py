"""Commands that draw random numbers.

An element's value depends only on the seed and on its position in row-major order, and not on the
strides or the number of threads. Without a seed, each run draws new numbers, which `nnc.seed`
makes repeatable.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, ShapeKeeping, Specs
from nnc.commands.framework.parameters import Finite, Flag, Fraction, Mode, Seed, integer, unchecked
from nnc.commands.framework.registry import register
from nnc.commands.framework.slots import Slot
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError
from nnc.core.shapes import Spec

__all__ = ["dropout", "random_normal", "random_uniform"]

# For each float dtype: the bits of its significand, and its largest exponent.
_FORMATS = {
    DType.FLOAT16: (11, 15),
    DType.BFLOAT16: (8, 127),
    DType.FLOAT32: (24, 127),
    DType.FLOAT64: (53, 1023),
}


class RandomFill(Forward):
    inputs = ""

    @property
    def is_random(self) -> bool:
        return True

    def infer(self) -> Specs:
        return [None]

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        rules.common_dtype(y=known["y"])


@register
class random_uniform(RandomFill):
    """Fills `y` with numbers drawn uniformly from `[low, high)`."""

    low: Finite = 0
    high: Finite = 1
    seed: Seed = None

    def check_parameters(self) -> None:
        if self.low > self.high:
            raise ParameterError(f"low must be at most high ({self.high}), found {self.low}", "low")

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        super().check_outputs(known)
        dtype = known["y"].dtype
        digits, exponent = _FORMATS[dtype]
        for name, value in (("low", self.low), ("high", self.high)):
            if abs(value) > math.ldexp(2 - 2 ** (1 - digits), exponent):
                raise ParameterError(f"{name} {value} is out of range for {dtype}", name)

    def extremes(self, dtype: DType) -> tuple[float, float]:
        """Returns the least and greatest `dtype` values in the range, to clamp rounded draws to."""
        least = 0 - _rounded_down(-self.low, dtype)
        greatest = _rounded_down(math.nextafter(self.high, -math.inf), dtype)
        return (least, greatest) if least <= greatest else (self.low, self.low)


def _rounded_down(value: float, dtype: DType) -> float:
    if math.isinf(value):
        return value
    digits, exponent = _FORMATS[dtype]
    spacing = math.ldexp(1, max(math.frexp(value)[1], 2 - exponent) - digits)
    return value // spacing * spacing


@register
class random_normal(RandomFill):
    """Fills `y` with normally distributed numbers."""

    mean: Finite = 0
    std: Finite = 1
    seed: Seed = None

    def check_parameters(self) -> None:
        if self.std < 0:
            raise ParameterError(f"std must be at least 0, found {self.std}", "std")


@register
class dropout(ShapeKeeping):
    """`y = x·mask / (1 - p)`, where the uint8 `mask` is 0 with probability `p`, and else 1.

    With `entirety`, one draw keeps or drops the whole tensor. Outside training, `y` is a copy of
    `x` and `mask` is all 1. `training=None` means training in `cmd_exec`, and in a graph only under
    `minimize`.
    """

    p: Fraction = 0.5
    training: Mode = None
    entirety: Flag = False
    seed: Seed = None
    outputs = "y, mask?"
    backward_reads = "dy, mask"
    no_gradient = "mask"
    in_place = "y=x, dx=dy"

    @property
    def is_random(self) -> bool:
        return self.training is not False

    def is_identity(self, x: Spec) -> bool:
        return not self.is_random

    @property
    def gain(self) -> float:
        """The factor on the elements that are kept in training."""
        return 1 / (1 - self.p) if self.p < 1 else 0

    def infer(self, x: Spec) -> Specs:
        return Spec(x.shape, rules.common_dtype(x=x)), Spec(x.shape, DType.UINT8)

    def ignored_by_backward(self) -> tuple[str, ...]:
        return () if self.is_random else ("mask",)


class keyed(Forward):
    """Wraps a random command so that the input `key`, `stream` and its seed fix its numbers."""

    command: Annotated[Forward, unchecked]
    stream: Annotated[int, integer]
    in_place = "y=x"

    @property
    def title(self) -> str:
        return self.command.title

    @property
    def is_random(self) -> bool:
        return self.command.is_random

    @property
    def reads(self) -> tuple[Slot, ...]:
        return (Slot("key"), *self.command.reads)

    @property
    def writes(self) -> tuple[Slot, ...]:
        return self.command.writes

    def infer(self, key: Spec, **inputs: Spec) -> Spec | Specs:
        rules.require_spec("key", key, Spec((2,), DType.INT64))
        return self.command.infer(**inputs)

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        self.command.check_outputs(known)

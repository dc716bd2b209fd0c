"""Activation functions."""

from __future__ import annotations

import functools
from typing import Annotated, Any, Literal

from nnc.commands.elementwise import Elementwise, Unary
from nnc.commands.framework import rules
from nnc.commands.framework.base import Command
from nnc.commands.framework.parameters import Finite, one_of
from nnc.commands.framework.registry import register
from nnc.core.dtypes import NUMBERS
from nnc.core.errors import ParameterError
from nnc.core.shapes import Spec

__all__ = [
    "elu",
    "gelu",
    "hard_sigmoid",
    "hard_swish",
    "leaky_relu",
    "mish",
    "prelu",
    "relu",
    "sigmoid",
    "softplus",
    "swish",
    "tanh",
]


@register
class relu(Unary):
    """`y = max(x, 0)`. NaN stays NaN, and the gradient passes where `y > 0`."""

    backward_reads = "dy, y"


@register
class leaky_relu(Unary):
    """`y = x` where `x > 0`, else `negative_slope·x`. A slope below 0 has no backward."""

    negative_slope: Finite = 0.01
    backward_reads = "dy, y"

    @functools.cached_property
    def backward(self) -> Command:
        # The backward takes the sign of x from y, which a negative slope would hide.
        if self.negative_slope < 0:
            raise ParameterError(
                f"{self.name} backward: negative_slope must be at least 0, "
                f"found {self.negative_slope}",
                "negative_slope",
            )
        return super().backward


@register
class sigmoid(Unary):
    """`y = 1 / (1 + exp(-x))`."""

    backward_reads = "dy, y"


@register
class tanh(Unary):
    """The hyperbolic tangent."""

    backward_reads = "dy, y"


@register
class swish(Unary):
    """`y = x·sigmoid(x)`, also known as SiLU."""

    backward_reads = "dy, x"


@register
class gelu(Unary):
    """`y = x·Φ(x)`, where Φ is the standard normal distribution function.

    `approximate="tanh"` gives `½x·(1 + tanh(√(2/π)·(x + 0.044715x³)))`.
    """

    approximate: Annotated[Literal["none", "tanh"], one_of("none", "tanh")] = "none"
    backward_reads = "dy, x"


@register
class prelu(Elementwise):
    """`y = x` where `x > 0`, else `slope·x`. `slope` broadcasts to `x`."""

    inputs = "x, slope"
    in_place = "y=x"
    accepted_dtypes = NUMBERS
    backward_reads = "dy, x, slope"

    def infer(self, **operands: Any) -> Spec:
        rules.require_broadcast("slope", operands["slope"], operands["x"])
        return super().infer(**operands)


@register
class hard_sigmoid(Unary):
    """`y = alpha·x + beta`, clamped to [0, 1]."""

    alpha: Finite = 1 / 6
    beta: Finite = 0.5
    backward_reads = "dy, x"


@register
class hard_swish(Unary):
    """`y = x·hard_sigmoid(x)`."""

    backward_reads = "dy, x"


@register
class elu(Unary):
    """`y = x` where `x > 0`, else `alpha·(exp(x) - 1)`."""

    alpha: Finite = 1
    backward_reads = "dy, x"


@register
class softplus(Unary):
    """`y = log(1 + exp(x))`, which is finite for any finite `x`."""

    backward_reads = "dy, x"


@register
class mish(Unary):
    """`y = x·tanh(softplus(x))`."""

    backward_reads = "dy, x"

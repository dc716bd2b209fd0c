"""Trigonometric and hyperbolic functions. `tanh` is among the activation functions."""

from __future__ import annotations

from nnc.commands.elementwise import Binary, Unary
from nnc.commands.framework.registry import register

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "sin",
    "sinh",
    "tan",
]


@register
class sin(Unary):
    """The sine."""

    backward_reads = "dy, x"


@register
class cos(Unary):
    """The cosine."""

    backward_reads = "dy, x"


@register
class tan(Unary):
    """The tangent."""

    backward_reads = "dy, y"


@register
class atan(Unary):
    """The inverse tangent."""

    backward_reads = "dy, x"


@register
class asin(Unary):
    """The inverse sine, which is NaN outside `[-1, 1]`."""

    backward_reads = "dy, x"


@register
class acos(Unary):
    """The inverse cosine, which is NaN outside `[-1, 1]`."""

    backward_reads = "dy, x"


@register
class sinh(Unary):
    """The hyperbolic sine."""

    backward_reads = "dy, x"


@register
class cosh(Unary):
    """The hyperbolic cosine."""

    backward_reads = "dy, x"


@register
class asinh(Unary):
    """The inverse hyperbolic sine."""

    backward_reads = "dy, x"


@register
class acosh(Unary):
    """The inverse hyperbolic cosine, which is NaN below 1."""

    backward_reads = "dy, x"


@register
class atanh(Unary):
    """The inverse hyperbolic tangent, which is NaN outside `[-1, 1]`."""

    backward_reads = "dy, x"


@register
class atan2(Binary):
    """The angle of the point `(b, a)`, in `[-π, π]`. At the origin, the gradient is 0."""

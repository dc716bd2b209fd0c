"""Trigonometric and hyperbolic functions, under the names of the array API and of NumPy."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from nnc import cmd
from nnc.expressions.dispatch import apply
from nnc.expressions.promotion import promote
from nnc.expressions.signatures import Input, R, floating, public


@public
def sin(x: Input[R], /) -> R:
    """The sine."""
    return apply(cmd.sin(), floating(x))


@public
def cos(x: Input[R], /) -> R:
    """The cosine."""
    return apply(cmd.cos(), floating(x))


@public
def tan(x: Input[R], /) -> R:
    """The tangent."""
    return apply(cmd.tan(), floating(x))


@public
def atan(x: Input[R], /) -> R:
    """The inverse tangent."""
    return apply(cmd.atan(), floating(x))


@public
def tanh(x: Input[R], /) -> R:
    """The hyperbolic tangent."""
    return apply(cmd.tanh(), floating(x))


@public
def asin(x: Input[R], /) -> R:
    """The inverse sine, which is NaN outside `[-1, 1]`."""
    return apply(cmd.asin(), floating(x))


@public
def acos(x: Input[R], /) -> R:
    """The inverse cosine, which is NaN outside `[-1, 1]`."""
    return apply(cmd.acos(), floating(x))


@public
def sinh(x: Input[R], /) -> R:
    """The hyperbolic sine."""
    return apply(cmd.sinh(), floating(x))


@public
def cosh(x: Input[R], /) -> R:
    """The hyperbolic cosine."""
    return apply(cmd.cosh(), floating(x))


@public
def asinh(x: Input[R], /) -> R:
    """The inverse hyperbolic sine."""
    return apply(cmd.asinh(), floating(x))


@public
def acosh(x: Input[R], /) -> R:
    """The inverse hyperbolic cosine, which is NaN below 1."""
    return apply(cmd.acosh(), floating(x))


@public
def atanh(x: Input[R], /) -> R:
    """The inverse hyperbolic tangent, which is NaN outside `[-1, 1]`."""
    return apply(cmd.atanh(), floating(x))


@public
def atan2(a: Input[R], b: Input[R], /) -> R:
    """The angle of the point `(b, a)`, in `[-π, π]`."""
    return apply(cmd.atan2(), *promote(a, b, floating=True))


arcsin, arccos, arctan, arctan2 = asin, acos, atan, atan2
arcsinh, arccosh, arctanh = asinh, acosh, atanh

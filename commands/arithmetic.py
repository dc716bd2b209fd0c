"""Element-wise signs, rounding, remainders, powers and trigonometry."""

from __future__ import annotations

from nnc.commands.elementwise import Binary, Unary
from nnc.commands.framework.parameters import Flag
from nnc.commands.framework.registry import register
from nnc.core.dtypes import INTEGERS, NUMBERS

__all__ = [
    "abs",
    "atan",
    "ceil",
    "cos",
    "erf",
    "floor",
    "mod",
    "neg",
    "pow",
    "reciprocal",
    "round",
    "sign",
    "sin",
    "sub",
    "tan",
    "trunc_div",
]


class Stepwise(Unary):
    """A function whose gradient is 0."""

    backward_reads = "dy"


@register
class abs(Unary):  # noqa: A001
    """The absolute value. Its gradient is 0 at 0."""

    dtypes = NUMBERS
    backward_reads = "dy, x"


@register
class neg(Unary):
    """`y = -x`."""

    dtypes = NUMBERS
    backward_reads = "dy"


@register
class sign(Stepwise):
    """-1, 0 or 1, and NaN for NaN. The gradient is 0."""

    dtypes = NUMBERS


@register
class reciprocal(Unary):
    """`y = 1/x`."""

    backward_reads = "dy, y"


@register
class floor(Stepwise):
    """Rounds down. The gradient is 0."""


@register
class ceil(Stepwise):
    """Rounds up. The gradient is 0."""


@register
class round(Stepwise):  # noqa: A001
    """Rounds to the nearest whole number, and to the even one at a tie. The gradient is 0."""


@register
class erf(Unary):
    """The error function."""

    backward_reads = "dy, x"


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
class sub(Binary):
    """`y = a - b`."""

    dtypes = NUMBERS
    backward_reads = "dy"


@register
class pow(Binary):  # noqa: A001
    """`a` to the power `b`, with the special cases of C's `pow`.

    Integers wrap around, and their negative powers are 0 unless `a` is 1 or -1.
    """

    dtypes = NUMBERS


@register
class mod(Binary):
    """The remainder of `a/b`. It has the sign of `b`, or with `fmod` that of `a`.

    A divisor of 0 gives NaN, or 0 for integers.
    """

    fmod: Flag = False
    dtypes = NUMBERS


@register
class trunc_div(Binary):
    """The quotient of integers, rounded toward 0. A divisor of 0 gives 0."""

    dtypes = INTEGERS
    backward_reads = None

"""Element-wise commands on the bits of integers, which are in two's complement."""

from __future__ import annotations

from nnc.commands.elementwise import Elementwise
from nnc.commands.framework.registry import register
from nnc.core.dtypes import INTEGERS

__all__ = ["bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"]


class Bitwise(Elementwise):
    inputs = "a, b"
    in_place = "y=a, y=b"
    accepted_dtypes = INTEGERS


@register
class bitwise_and(Bitwise):
    """The bits that are set in both `a` and `b`."""


@register
class bitwise_or(Bitwise):
    """The bits that are set in at least one of `a` and `b`."""


@register
class bitwise_xor(Bitwise):
    """The bits that are set in exactly one of `a` and `b`."""


@register
class bitwise_not(Bitwise):
    """Inverts every bit."""

    inputs = "x"
    in_place = "y=x"


@register
class left_shift(Bitwise):
    """Shifts `a` left by `b` bits. The result is 0 if `b` is negative, or the width or more."""


@register
class right_shift(Bitwise):
    """Shifts `a` right by `b` bits, and fills in its sign.

    If `b` is negative, or the width or more, the result is -1 for a negative `a` and else 0.
    """

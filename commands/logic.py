"""Element-wise tests, comparisons and logic, which give bool, and `where`, which selects by it."""

from __future__ import annotations

from typing import Any

from nnc.commands.elementwise import Elementwise
from nnc.commands.framework import rules
from nnc.commands.framework.parameters import Flag
from nnc.commands.framework.registry import register
from nnc.core.dtypes import EVERY_DTYPE, DType
from nnc.core.shapes import Spec

__all__ = [
    "equal",
    "greater",
    "greater_equal",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "not_equal",
    "where",
]


class Predicate(Elementwise):
    no_gradient = "y"

    def infer(self, **operands: Spec | None) -> Spec:
        return Spec(super().infer(**operands).shape, DType.BOOL)


class Comparison(Predicate):
    inputs = "a, b"
    accepted_dtypes = EVERY_DTYPE


class Connective(Predicate):
    inputs = "a, b"
    in_place = "y=a, y=b"
    accepted_dtypes = (DType.BOOL,)


@register
class isnan(Predicate):
    """True where `x` is NaN."""


@register
class isinf(Predicate):
    """True where `x` is infinite. `positive` and `negative` choose the signs that count."""

    positive: Flag = True
    negative: Flag = True


@register
class equal(Comparison):
    """`a = b`. NaN equals nothing."""


@register
class not_equal(Comparison):
    """`a ≠ b`, which is true if either is NaN."""


@register
class less(Comparison):
    """`a < b`."""


@register
class less_equal(Comparison):
    """`a ≤ b`."""


@register
class greater(Comparison):
    """`a > b`."""


@register
class greater_equal(Comparison):
    """`a ≥ b`."""


@register
class logical_and(Connective):
    """True where both `a` and `b` are true."""


@register
class logical_or(Connective):
    """True where at least one of `a` and `b` is true."""


@register
class logical_xor(Connective):
    """True where exactly one of `a` and `b` is true."""


@register
class logical_not(Predicate):
    """True where `x` is false."""

    in_place = "y=x"
    accepted_dtypes = (DType.BOOL,)


@register
class where(Elementwise):
    """`a` where the bool `condition` is true, else `b`."""

    inputs = "condition, a, b"
    in_place = "y=a, y=b"
    accepted_dtypes = EVERY_DTYPE
    backward_reads = "dy, condition"
    no_gradient = "condition"

    def infer(self, **operands: Any) -> Spec:
        rules.common_dtype((DType.BOOL,), condition=operands["condition"])
        dtype = rules.common_dtype(self.accepted_dtypes, a=operands["a"], b=operands["b"])
        return Spec(rules.broadcast_shape(**operands), dtype)

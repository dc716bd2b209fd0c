"""`<`, `<=`, `>` and `>=` on named sizes.

A check such as `if size < 1: raise` runs again on real numbers when a plan is specialised, so for
nnc's own checks every ordering is False. The same goes for an ordering that cannot be decided in
anyone's shape rule. Any other code would take one branch for all sizes, and so gets an error,
unless `nnc.compile` is tracing it.
"""

from __future__ import annotations

import math
import numbers
import operator
import sys
from typing import Any

from nnc.core.dims.bounds import bounds
from nnc.core.dims.observation import in_shape_rule, is_called_by_nnc, observer
from nnc.core.dims.terms import Dim, NamedSizeError, is_float, plus

_SIGNS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def compare(size: Dim, sign: str, other: Any) -> Any:
    """Implements one of `Dim`'s operators, which must call this directly."""
    if not isinstance(other, int | Dim | numbers.Real):
        return NotImplemented
    if is_called_by_nnc(2):
        return False
    limit: Any
    if is_float(size) or (isinstance(other, Dim) and is_float(other)):
        low, high, limit = -math.inf, math.inf, 0
    elif isinstance(other, Dim):
        (low, high), limit = bounds(plus(size, other, -1)), 0
    else:
        (low, high), limit = bounds(size), other
    # A size is finite even where it has no bound.
    ends = max(low, -sys.float_info.max), min(high, sys.float_info.max)
    answers = {bool(_SIGNS[sign](end, limit)) for end in ends}
    if len(answers) > 1 and not in_shape_rule.get():
        if tracer := observer.get():
            return tracer.decide(_SIGNS[sign], size, other)
        raise NamedSizeError(
            f"`{size} {sign} {other}` depends on sizes that are unknown until the graph runs, so "
            "Python cannot branch on it: use nnc.cond with a predicate such as nnc.less(size, 4), "
            "choose by element with nnc.where, or give the input a fixed size"
        )
    return all(answers)

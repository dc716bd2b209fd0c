"""Arithmetic on named sizes in a float dtype, which rounds after each step as ONNX does.

A result that no rounding can change stays a whole size, since those simplify: `floor(2.0 * h)` is
`2*h`. Any other becomes an expression of `dims.floats`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from nnc.core import dims
from nnc.core.dims import Dim, Size, floats, terms
from nnc.core.dtypes import DType
from nnc.core.errors import ShapeError
from nnc.core.shapes import concrete

# A step counts as exact if it is so for named sizes up to this one.
_LONGEST_AXIS = 2**20
_LARGEST_EXACT = {DType.FLOAT32: 2**24, DType.FLOAT64: 2**53}


def as_whole(entry: Any) -> Any:
    """The entry as a size, or None if it may be no whole number."""
    if isinstance(entry, Dim):
        return None if dims.is_float(entry) else entry
    return int(entry) if float(entry).is_integer() else None


def whole_part(entry: Any) -> Any:
    """What a cast to an integer gives."""
    if (size := as_whole(entry)) is not None:
        return size
    ratio = _as_ratio(entry)
    return truncated(*ratio) if ratio else floats.call("int", entry)


def truncated(a: Size, b: Size) -> Size:
    """Division that rounds towards zero."""
    if isinstance(b, int) and b > 0:
        return (a + (b - 1) * dims.below(a, 0)) // b
    sign = (1 - 2 * dims.below(a, 0)) * (1 - 2 * dims.below(b, 0))
    return sign * (dims.larger(a, -a) // dims.larger(b, -b))


def before_rounding(entry: Any) -> tuple[DType | None, Any]:
    """The dtype to which this entry was rounded last, and what it was before."""
    factor = terms.only_factor(entry)
    if factor and factor.is_float and factor.operation in floats.ROUNDINGS:
        return DType(factor.operation), factor.operands[0]
    return None, entry


def is_own_quotient(entry: Any) -> bool:
    """Whether this is a size divided by itself, which is 1 unless that size is 0."""
    factor = terms.only_factor(before_rounding(entry)[1])
    return bool(factor and factor.operation == "div" and operator.eq(*factor.operands))


def _as_ratio(entry: Any) -> tuple[Size, int] | None:
    """A dividend and a divisor whose quotient lies between the same whole numbers as `entry`."""
    dtype, unrounded = before_rounding(entry)
    match terms.only_factor(unrounded):
        case terms.Factor(operation="mul" | "div" as name, operands=(Dim() as size, number)):
            if isinstance(number, Dim) or dims.is_float(size) or not 0 < abs(number) < math.inf:
                return None
            top, bottom = float(number).as_integer_ratio()[:: 1 if name == "mul" else -1]
            dividend = size * top * (1 if bottom > 0 else -1)
            return (dividend, abs(bottom)) if _is_exact(dividend, dtype) else None
    return None


def _is_exact(size: Size, dtype: DType | None) -> bool:
    """Whether `dtype` holds the size, and each of its terms."""
    longest = dict.fromkeys(terms.names_in(size), _LONGEST_AXIS)
    try:
        parts = [dims.evaluate(terms.collect([t]), longest) for t in terms.terms_of(size).items()]
    except ShapeError:
        return False
    return dtype in _LARGEST_EXACT and sum(map(abs, concrete(parts))) <= _LARGEST_EXACT[dtype]


def _converted(dtype: DType, entry: Any) -> Any:
    if isinstance(entry, Dim) and not dims.is_float(entry) and _is_exact(entry, dtype):
        return entry
    return floats.call(dtype.value, entry)


def _computed(name: str, dtype: DType, *entries: Any) -> Any:
    """One step. Whole sizes go through it as such, unless it may round or give -0.0."""
    sizes = list(map(as_whole, entries))
    if dims.mentioned(entries) and None not in sizes and not any(map(_is_minus_zero, entries)):
        size = _ON_WHOLE[name](*sizes) if name in _ON_WHOLE else None
        if size is not None and _is_exact(size, dtype):
            return size
    return floats.call(dtype.value, floats.call(name, *entries))


def _is_minus_zero(entry: Any) -> bool:
    return isinstance(entry, float) and entry == 0 and math.copysign(1, entry) < 0


def _product(a: Size, b: Size) -> Size | None:
    may_be_minus_zero = not any(dims.at_most(1, size) for size in (a, b)) and not all(
        dims.at_most(0, size) for size in (a, b)
    )
    return None if may_be_minus_zero else a * b


def _multiplied(dtype: DType, a: Any, b: Any) -> Any:
    """With the size first, where `_as_ratio` looks for it."""
    return _computed("mul", dtype, *((a, b) if isinstance(a, Dim) else (b, a)))


def _to_whole(name: str, dtype: DType, entry: Any) -> Any:
    if isinstance(entry, Dim) and not dims.is_float(entry):
        return entry
    if name != "round" and (ratio := _as_ratio(entry)):
        dividend, divisor = ratio
        return (dividend + (divisor - 1 if name == "ceil" else 0)) // divisor
    return floats.call(name, entry)


def _chosen(dtype: DType, condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(condition, Dim):
        return a if condition else b
    return _computed("where", dtype, condition, a, b)


_ON_WHOLE: dict[str, Callable[..., Size | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": _product,
    "abs": lambda x: dims.larger(x, -x),
    "minimum": dims.smaller,
    "maximum": dims.larger,
    "where": lambda condition, a, b: b + condition * (a - b),
}
_FUNCTION_OF_COMMAND = {
    **{name: name for name in ("add", "sub", "abs", "sign", "pow", "mod", "fmod")},
    **{f"ew{name}": name for name in ("div", "sqrt", "exp", "log")},
    "min": "minimum",
    "max": "maximum",
}
FORMULAS: dict[str, Callable[..., Any]] = {
    **{key: functools.partial(_computed, name) for key, name in _FUNCTION_OF_COMMAND.items()},
    **{name: functools.partial(_to_whole, name) for name in ("floor", "ceil", "round")},
    "convert": _converted,
    "mul": _multiplied,
    "neg": lambda dtype, x: _multiplied(dtype, x, -1),
    "reciprocal": lambda dtype, x: _computed("div", dtype, 1, x),
    "where": _chosen,
}
"""By the command's name. Each takes the dtype of its result, and an entry of each input."""

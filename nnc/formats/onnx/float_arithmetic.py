"""Arithmetic on symbolic sizes in a float dtype, which rounds after each step as ONNX does.

A result that rounding cannot change stays an integer size, because those simplify: `floor(2.0 * h)`
is `2*h`. Any other result becomes an expression of `dims.floats`.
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

# A step counts as exact if it is exact for all named dimensions up to this length.
_MAX_AXIS_LENGTH = 2**20
_LARGEST_EXACT = {DType.FLOAT32: 2**24, DType.FLOAT64: 2**53}


def as_integer(entry: Any) -> Any:
    """Returns the entry as an integer size, or None if it may have a fractional part."""
    if isinstance(entry, Dim):
        return None if dims.is_float(entry) else entry
    return int(entry) if float(entry).is_integer() else None


def to_integer(entry: Any) -> Any:
    """Casts an entry to an integer, rounding towards zero."""
    if (size := as_integer(entry)) is not None:
        return size
    ratio = _as_ratio(entry)
    return trunc_div(*ratio) if ratio else floats.call("int", entry)


def trunc_div(a: Size, b: Size) -> Size:
    """Divides, rounding towards zero."""
    if isinstance(b, int) and b > 0:
        return (a + (b - 1) * dims.below(a, 0)) // b
    sign = (1 - 2 * dims.below(a, 0)) * (1 - 2 * dims.below(b, 0))
    return sign * (dims.larger(a, -a) // dims.larger(b, -b))


def before_rounding(entry: Any) -> tuple[DType | None, Any]:
    """Strips the outermost rounding. Returns its dtype, or None, and the unrounded entry."""
    factor = terms.only_factor(entry)
    if factor and factor.is_float and factor.operation in floats.ROUNDINGS:
        return DType(factor.operation), factor.operands[0]
    return None, entry


def is_self_quotient(entry: Any) -> bool:
    """Returns True for a size divided by itself, which is 1 unless that size is 0."""
    factor = terms.only_factor(before_rounding(entry)[1])
    return bool(factor and factor.operation == "div" and operator.eq(*factor.operands))


def _as_ratio(entry: Any) -> tuple[Size, int] | None:
    """Returns an integer ratio with the same floor and ceiling as `entry`, if there is one."""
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
    """Returns True if `dtype` represents the size, and each of its terms, exactly."""
    longest = dict.fromkeys(terms.names_in(size), _MAX_AXIS_LENGTH)
    try:
        parts = [dims.evaluate(terms.collect([t]), longest) for t in terms.terms_of(size).items()]
        largest = sum(map(abs, concrete(parts)))
    except ShapeError:  # which includes a number beyond 64 bits
        return False
    return dtype in _LARGEST_EXACT and largest <= _LARGEST_EXACT[dtype]


def _convert(dtype: DType, entry: Any) -> Any:
    if isinstance(entry, Dim) and not dims.is_float(entry) and _is_exact(entry, dtype):
        return entry
    return floats.call(dtype.value, entry)


def _compute(name: str, dtype: DType, *entries: Any) -> Any:
    """Applies one function. Integer sizes stay integers unless the result may round or be -0.0."""
    sizes = list(map(as_integer, entries))
    if dims.mentioned(entries) and None not in sizes and not any(map(_is_minus_zero, entries)):
        formula = _product if name == "mul" else SHARED_FORMULAS.get(name)
        if formula and (size := formula(*sizes)) is not None and _is_exact(size, dtype):
            return size
    return floats.call(dtype.value, floats.call(_FLOAT_FUNCTIONS.get(name, name), *entries))


def _is_minus_zero(entry: Any) -> bool:
    return isinstance(entry, float) and entry == 0 and math.copysign(1, entry) < 0


def _product(a: Size, b: Size) -> Size | None:
    may_be_minus_zero = not any(dims.at_most(1, size) for size in (a, b)) and not all(
        dims.at_most(0, size) for size in (a, b)
    )
    return None if may_be_minus_zero else a * b


def _multiply(dtype: DType, a: Any, b: Any) -> Any:
    """Multiplies with the symbolic operand first, which is where `_as_ratio` looks for it."""
    return _compute("mul", dtype, *((a, b) if isinstance(a, Dim) else (b, a)))


def _round(name: str, dtype: DType, entry: Any) -> Any:
    if isinstance(entry, Dim) and not dims.is_float(entry):
        return entry
    if name != "round" and (ratio := _as_ratio(entry)):
        dividend, divisor = ratio
        return (dividend + (divisor - 1 if name == "ceil" else 0)) // divisor
    return floats.call(name, entry)


def _where(dtype: DType, condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(condition, Dim):
        return a if condition else b
    return _compute("where", dtype, condition, a, b)


SHARED_FORMULAS: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "abs": lambda x: dims.larger(x, -x),
    "min": dims.smaller,
    "max": dims.larger,
    "where": lambda condition, a, b: b + condition * (a - b),
}
"""Formulas on integer sizes, by command name, that hold in integer and float dtypes alike."""

_FLOAT_FUNCTIONS = {"min": "minimum", "max": "maximum"}
FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_compute, name) for name in ("add", "sub", "abs", "min", "max")},
    **{name: functools.partial(_compute, name) for name in ("sign", "pow", "mod", "fmod")},
    **{f"ew{name}": functools.partial(_compute, name) for name in ("div", "sqrt", "exp", "log")},
    **{name: functools.partial(_round, name) for name in ("floor", "ceil", "round")},
    "convert": _convert,
    "mul": _multiply,
    "neg": lambda dtype, x: _multiply(dtype, x, -1),
    "reciprocal": lambda dtype, x: _compute("div", dtype, 1, x),
    "where": _where,
}
"""Formulas by command name. Each takes the result's dtype, then one entry of each input."""

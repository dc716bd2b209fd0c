"""What commands make of arrays whose entries are named sizes.

Such an array has NumPy's dtype `object`. An entry is a number, a `Dim`, or a `Quotient`, and a
truth value is a size that is 0 or 1. Every rule is exact, or else declines.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnc import cmd
from nnc.commands.base import Command
from nnc.core import dims
from nnc.core.dims import Dim, Size
from nnc.core.dtypes import INDICES, Array, DType

# Types that hold every size of a real model exactly.
_WIDE = (*INDICES, DType.FLOAT32, DType.FLOAT64)
# A factor of 8 bits leaves a float32 product exact for sizes up to 65,536.
_SHORTEST_INEXACT = 2**8


@dataclass(frozen=True)
class Quotient:
    """A float that awaits rounding to a size, as in `floor(1.5 * height)`."""

    dividend: Size
    divisor: Size


class _NoSizeError(Exception):
    """The result is no function of sizes that a `Dim` can express."""


def apply(command: Command, inputs: Sequence[Array], dtype: DType) -> Array | None:
    """The result of `command`, which has `dtype`, or None if it must be computed as data."""
    try:
        if dtype not in _WIDE and dtype is not DType.BOOL:
            raise _NoSizeError
        return np.asarray(_result(command, inputs, dtype), object)
    except (_NoSizeError, ZeroDivisionError, IndexError):
        return None


def _result(command: Command, inputs: Sequence[Array], dtype: DType) -> Any:
    x = inputs[0]
    match command:
        case cmd.concat(axis=axis):
            return np.concatenate([part.astype(object) for part in inputs], axis)
        case cmd.index_select(axis=axis) if inputs[1].dtype.kind == "i":
            return np.take(x, inputs[1], axis)
        case cmd.reduce_prod() | cmd.reduce_sum():
            combine: Any = np.multiply if isinstance(command, cmd.reduce_prod) else np.add
            return combine.reduce(_each(_size, [x]), command.axis, keepdims=command.keepdims)
    return _each(_formula(command, dtype), inputs)


def _formula(command: Command, dtype: DType) -> Callable[..., Any]:
    match command:
        case cmd.datatype_conversion() if dtype.is_float:
            return _size
        case cmd.datatype_conversion() if dtype is DType.BOOL:
            return _on_sizes(lambda x: _unequal(x, 0))
        case cmd.datatype_conversion():
            return lambda x: _truncated(*_fraction(x))
        case cmd.mod(fmod=fmod):
            divide = _truncated if fmod else operator.floordiv
            return _on_sizes(lambda a, b: a - divide(a, b) * b)
        case cmd.clamp(min=low, max=high):
            return lambda x: _clamped(_size(x), low, high)
    if command.forward.explicit_params or command.name not in _FORMULAS:
        raise _NoSizeError
    return _FORMULAS[command.name]


def _each(formula: Callable[..., Any], inputs: Sequence[Array]) -> Array:
    return np.asarray(np.frompyfunc(formula, len(inputs), 1)(*map(_boxed, inputs)), object)


def _boxed(array: Array) -> Array:
    return array.astype(object)


def _size(entry: Any) -> Size:
    if isinstance(entry, Dim):
        return entry
    if isinstance(entry, Quotient) or not float(entry).is_integer():
        raise _NoSizeError
    return int(entry)


def _on_sizes(formula: Callable[..., Size]) -> Callable[..., Size]:
    return lambda *entries: formula(*map(_size, entries))


def _fraction(entry: Any) -> tuple[Size, Size]:
    if isinstance(entry, Quotient):
        return entry.dividend, entry.divisor
    if isinstance(entry, float) and np.isfinite(entry):
        return entry.as_integer_ratio()
    return _size(entry), 1


def _product(a: Any, b: Any) -> Any:
    for factor, other in ((a, b), (b, a)):
        if isinstance(factor, float) and not factor.is_integer():
            top, bottom = _fraction(factor)
            if not -_SHORTEST_INEXACT < top < _SHORTEST_INEXACT:
                raise _NoSizeError
            return Quotient(_size(other) * top, bottom)
    return _size(a) * _size(b)


def _floor(entry: Any) -> Size:
    dividend, divisor = _fraction(entry)
    return dividend // divisor


def _ceiling(entry: Any) -> Size:
    dividend, divisor = _fraction(entry)
    if isinstance(divisor, int) and divisor > 0:
        return (dividend + divisor - 1) // divisor
    return -(-dividend // divisor)


def _magnitude(x: Size) -> Size:
    return dims.larger(x, -x)


def _truncated(a: Size, b: Size) -> Size:
    """Division that rounds towards zero."""
    if isinstance(b, int) and b > 0:
        return (a + (b - 1) * dims.below(a, 0)) // b
    sign = (1 - 2 * dims.below(a, 0)) * (1 - 2 * dims.below(b, 0))
    return sign * (_magnitude(a) // _magnitude(b))


def _unequal(a: Size, b: Size) -> Size:
    return dims.larger(dims.below(a, b), dims.below(b, a))


def _clamped(x: Size, low: float | None, high: float | None) -> Size:
    x = x if low is None else dims.larger(x, _size(low))
    return x if high is None else dims.smaller(x, _size(high))


_ON_SIZES: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "abs": _magnitude,
    "trunc_div": _truncated,
    "min": dims.smaller,
    "max": dims.larger,
    "less": dims.below,
    "greater": lambda a, b: dims.below(b, a),
    "less_equal": lambda a, b: 1 - dims.below(b, a),
    "greater_equal": lambda a, b: 1 - dims.below(a, b),
    "not_equal": _unequal,
    "equal": lambda a, b: 1 - _unequal(a, b),
    "logical_not": lambda x: 1 - x,
    "logical_and": dims.smaller,
    "logical_or": dims.larger,
    "logical_xor": _unequal,
    "where": lambda condition, a, b: b + condition * (a - b),
}
_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: _on_sizes(formula) for name, formula in _ON_SIZES.items()},
    "mul": _product,
    "ewdiv": lambda a, b: Quotient(_size(a), _size(b)),
    "floor": _floor,
    "ceil": _ceiling,
}

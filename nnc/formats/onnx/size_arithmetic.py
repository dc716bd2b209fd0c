"""Symbolic evaluation of commands on arrays whose entries may be symbolic sizes.

Such an array has NumPy's dtype `object`. Each entry is a number or a `Dim`, and a boolean is a size
that is 0 or 1. Each rule either gives exactly the command's result or raises `_NoRuleError`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.commands.reduction import Reduction
from nnc.core import dims
from nnc.core.dims import Size, floats
from nnc.core.dtypes import Array, DType
from nnc.core.errors import BoundsError
from nnc.execute import cmd_exec
from nnc.formats.onnx import float_arithmetic
from nnc.formats.onnx.float_arithmetic import as_integer, to_integer, trunc_div

Formula = Callable[..., Any]


class _NoRuleError(Exception):
    """Raised when the result cannot be expressed as a `Dim`."""


def apply(command: Command, inputs: Sequence[Array], dtype: DType) -> Array | None:
    """Returns the result of `command`, which has `dtype`, or None if only a run can compute it."""
    try:
        # NumPy would otherwise warn of the floating-point flags that a formula raises.
        with np.errstate(all="ignore"):
            return np.asarray(_result(command, inputs, dtype), object)
    except (_NoRuleError, ArithmeticError, BoundsError):
        return None


def _result(command: Command, inputs: Sequence[Array], dtype: DType) -> Any:
    match command:
        case cmd.concat() | cmd.tile() | cmd.pad() | cmd.trilu():
            return _move_entries(command, inputs)
        case cmd.index_select() | cmd.gather_elements() | cmd.gather_nd():
            return _move_entries(command, inputs, indices=1)
        case cmd.scatter_elements(reduction="none") | cmd.scatter_nd(reduction="none"):
            return _move_entries(command, inputs, indices=1)
        case cmd.cumsum():
            return _running_sums(command, inputs[0], dtype)
        case Reduction():
            return _reduce(command, inputs[0], dtype)
    return _elementwise(_formula(command, dtype), *inputs)


def _move_entries(command: Command, inputs: Sequence[Array], indices: int | None = None) -> Array:
    """Evaluates a command that only moves data: runs it on entry numbers, then gathers those.

    `indices` is the position of the input that holds indices, if there is one.
    """
    entries, operands = [command.params.get("value", 0)], []
    for slot, array in enumerate(inputs):
        if slot != indices:
            operands.append(len(entries) + np.arange(array.size).reshape(array.shape))
            entries += array.ravel().tolist()
        elif array.dtype.kind == "i":
            operands.append(array)
        else:
            raise _NoRuleError
    mover = command.replace(value=0) if isinstance(command, cmd.pad) else command
    (positions,) = cmd_exec(mover, operands)
    return np.asarray(np.take(np.array(entries, object), positions.numpy()), object)


def _running_sums(command: cmd.cumsum, x: Array, dtype: DType) -> Array:
    order = slice(None, None, -1 if command.reverse else 1)
    terms = np.moveaxis(x, command.axis, 0)[order]
    terms = np.concatenate([np.zeros_like(terms[:1]), terms])
    sums = np.frompyfunc(_formula(cmd.add(), dtype), 2, 1).accumulate(terms)
    return np.moveaxis((sums[:-1] if command.exclusive else sums[1:])[order], 0, command.axis)


def _reduce(command: Reduction, x: Array, dtype: DType) -> Array:
    def each(step: Command, *operands: Any) -> Array:
        return _elementwise(_formula(step, dtype), *operands)

    def total(step: Command, terms: Array) -> Array:
        combine = np.frompyfunc(_formula(step, dtype), 2, 1)
        for axis in axes:
            terms = combine.reduce(terms, axis, keepdims=True)
        return terms if command.keepdims else terms.squeeze(axes)

    axes = tuple(command.axes(x.ndim))
    match command:
        case cmd.reduce_sum():
            return total(cmd.add(), x)
        case cmd.reduce_prod():
            return total(cmd.mul(), x)
        case cmd.reduce_min():
            return total(cmd.min(), x)
        case cmd.reduce_max():
            return total(cmd.max(), x)
        case cmd.reduce_norm1():
            return total(cmd.add(), each(cmd.abs(), x))
        case cmd.reduce_norm2():
            return each(cmd.ewsqrt(), total(cmd.add(), each(cmd.mul(), x, x)))
        case cmd.reduce_mean():
            count = dims.product(x.shape[axis] for axis in axes)
            return each(cmd.ewdiv(), total(cmd.add(), x), count)
    raise _NoRuleError


def _elementwise(formula: Formula, *inputs: Any) -> Array:
    boxed = (np.asarray(operand).astype(object) for operand in inputs)
    return np.asarray(np.frompyfunc(formula, len(inputs), 1)(*boxed), object)


def _formula(command: Command, dtype: DType) -> Formula:
    """Returns the scalar function of an element-wise command, on one entry of each input."""
    match command:
        case cmd.clamp(min=low, max=high):
            above, under = _formula(cmd.max(), dtype), _formula(cmd.min(), dtype)
            at_least: Formula = (lambda x: x) if low is None else functools.partial(above, low)
            return at_least if high is None else lambda x: under(at_least(x), high)
        case cmd.relu():
            return _formula(cmd.clamp(min=0), dtype)
        case cmd.ewsum():
            return lambda *terms: functools.reduce(_formula(cmd.add(), dtype), terms)
        case cmd.mod(fmod=fmod):
            name = "fmod" if fmod else "mod"
        case cmd.datatype_conversion():
            name = "is_nonzero" if dtype is DType.BOOL else "convert"
        case _ if command.forward.explicit_params:
            raise _NoRuleError
        case _:
            name = command.name
    if dtype.is_float and name in float_arithmetic.FORMULAS:
        return functools.partial(float_arithmetic.FORMULAS[name], dtype)
    if dtype.is_float or name not in _INTEGER_FORMULAS:
        raise _NoRuleError
    formula = _INTEGER_FORMULAS[name]
    return lambda *entries: _wrap_around(formula(*map(_bool_to_int, entries)), dtype)


def _bool_to_int(entry: Any) -> Any:
    return int(entry) if isinstance(entry, bool) else entry


def _wrap_around(size: Size, dtype: DType) -> Size:
    """Applies integer overflow. From 32 bits on, only an unsigned value below 0 is assumed to."""
    if dtype in (DType.UINT32, DType.UINT64) and not dims.at_most(0, size):
        raise _NoRuleError
    if dtype is DType.BOOL or dtype.itemsize >= 4:
        return size
    least, span = int(np.iinfo(dtype.numpy).min), 1 << 8 * dtype.itemsize
    return size - (size - least) // span * span


def _less(a: Any, b: Any) -> Any:
    sizes = as_integer(a), as_integer(b)
    return floats.call("less", a, b) if None in sizes else dims.below(*sizes)


def _equal(a: Any, b: Any) -> Any:
    if as_integer(a) is None or as_integer(b) is None:
        return floats.call("equal", a, b)
    return 1 - dims.larger(_less(a, b), _less(b, a))


def _less_equal(a: Any, b: Any) -> Any:
    """Returns `a <= b`. For floats, which may be NaN, that is not the negation of `b < a`."""
    are_integers = as_integer(a) is not None and as_integer(b) is not None
    return 1 - _less(b, a) if are_integers else _less(a, b) + _equal(a, b)


def _power(base: Size, exponent: Size) -> Any:
    if isinstance(exponent, int) and 0 <= exponent < 64:
        return dims.product([base] * exponent)
    return floats.call("int", floats.call("pow", base, exponent))


_INTEGER_FORMULAS: dict[str, Formula] = {
    "convert": to_integer,
    **float_arithmetic.SHARED_FORMULAS,
    "mul": operator.mul,
    "neg": operator.neg,
    "sign": lambda x: dims.below(0, x) - dims.below(x, 0),
    "pow": _power,
    "trunc_div": trunc_div,
    "fmod": lambda a, b: a - trunc_div(a, b) * b,
    "mod": lambda a, b: a - a // b * b,
    "less": _less,
    "greater": lambda a, b: _less(b, a),
    "less_equal": _less_equal,
    "greater_equal": lambda a, b: _less_equal(b, a),
    "equal": _equal,
    "not_equal": lambda a, b: 1 - _equal(a, b),
    "is_nonzero": lambda x: 1 - _equal(x, 0),
    "logical_not": lambda x: 1 - x,
    "logical_and": dims.smaller,
    "logical_or": dims.larger,
    "logical_xor": lambda a, b: 1 - _equal(a, b),
}

"""Python's operators on tensors and symbols, with NumPy's meaning."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from nnc.commands import bitwise, elementwise, logic
from nnc.commands.framework.base import Command
from nnc.commands.matrix import gemm
from nnc.core.dtypes import EVERY_DTYPE, SIGNED, DType
from nnc.core.errors import DTypeError
from nnc.core.recording import recorders
from nnc.core.storage import Derived
from nnc.core.tensor import Tensor
from nnc.execute import cmd_exec
from nnc.expressions.dispatch import OPERANDS, apply
from nnc.expressions.einsum import matrix_product
from nnc.expressions.promotion import (
    NUMBERS,
    as_operand,
    astype,
    constant,
    convert,
    promote,
    result_type,
)
from nnc.ir.shared import mark_derived, traces

Binary: TypeAlias = Callable[[Any, Any], Any]


_ACCEPTED = (*OPERANDS, *NUMBERS, list, tuple)


def is_operand(value: object) -> bool:
    """False for a value whose own operators get their turn, such as an array of complex numbers."""
    if isinstance(value, np.ndarray):
        return value.dtype.name in EVERY_DTYPE and not hasattr(value, "mask")
    return isinstance(value, _ACCEPTED)


def _operator(function: Binary, on_floats: Command | None = None) -> Binary:
    """Makes an operator of `function`, which on floats of one dtype may be just `on_floats`."""

    def operator(a: Any, b: Any) -> Any:
        # The usual cases need no promotion, which would take longer than a small command does.
        # Even the property `dtype` would add a tenth to that.
        # While a module is traced, `apply` must see its parameters.
        if on_floats is not None and not traces:
            if isinstance(a, Tensor) and (dtype := a._layout.dtype).is_float:  # noqa: SLF001
                if isinstance(b, Tensor) and b._layout.dtype is dtype:  # noqa: SLF001
                    return _run(on_floats, a, b)
                if type(b) is float or type(b) is int:
                    return _run(on_floats, a, constant(b, dtype, a.device))
            elif type(a) in (float, int) and isinstance(b, Tensor) and b.dtype.is_float:
                return _run(on_floats, constant(a, b.dtype, b.device), b)
        return function(a, b) if is_operand(a) and is_operand(b) else NotImplemented

    return operator


def _run(command: Command, a: Tensor, b: Tensor) -> Tensor:
    results: tuple[Tensor, ...] = cmd_exec(command, [a, b])
    # Testing here first spares plain tensors a call.
    if not recorders and (
        type(a) is not Tensor
        or type(b) is not Tensor
        or type(a._storage) is Derived  # noqa: SLF001
        or type(b._storage) is Derived  # noqa: SLF001
    ):
        mark_derived((a, b), results)
    return results[0]


def _reflected(function: Binary) -> Binary:
    return lambda self, other: function(other, self)


def _arithmetic(command: Command, on_bools: Command | None = None) -> Binary:
    def compute(a: Any, b: Any) -> Any:
        a, b = promote(a, b)
        return apply(on_bools if on_bools and a.dtype is DType.BOOL else command, a, b)

    return _operator(compute, command)


def _comparison(command: Command) -> Binary:
    return _operator(functools.partial(compare, command), command)


def _bitwise(sign: str, command: Command, on_bools: Command | None = None) -> Binary:
    def compute(a: Any, b: Any) -> Any:
        _refuse_floats(sign, dtype := result_type(a, b))
        return apply(on_bools if on_bools and dtype is DType.BOOL else command, *promote(a, b))

    return _operator(compute)


def _refuse_floats(sign: str, dtype: DType) -> None:
    if dtype.is_float:
        raise DTypeError(
            f"`{sign}` takes integers or bools, found {dtype}: comparisons need brackets, as in "
            "`(x > 0) & (x < 1)`"
        )


def compare(command: Command, a: Any, b: Any) -> Any:
    """Applies a comparison. Integers compare by value, even if no dtype holds both operands."""
    arrays: list[Any] = [x if isinstance(x, NUMBERS) else as_operand(x, a, b) for x in (a, b)]
    dtypes = [x.dtype for x in arrays if isinstance(x, OPERANDS)]
    if DType.UINT64 in dtypes and any(dtype in SIGNED for dtype in dtypes):
        # Whether each is at least 0 decides, unless both are.
        signs = [x >= 0 for x in arrays]
        by_bits = apply(command, *convert(arrays, DType.UINT64))
        return apply(logic.where(), signs[0] & signs[1], by_bits, apply(command, *signs))
    dtype = result_type(*arrays)
    low, high = elementwise.range_of(dtype)
    beyond = [isinstance(x, int | np.integer) and not low <= int(x) <= high for x in (a, b)]
    if all(beyond):
        return compare(command, int(a > b) - int(a < b), 0)
    if any(beyond):  # such a number compares as an infinity does
        a, b = (
            x if not out else math.inf if x > 0 else -math.inf
            for x, out in zip((a, b), beyond, strict=True)
        )
        dtype = DType.FLOAT32
    # Lists go straight to the dtype, since float32 in between would round a float64.
    return apply(command, *convert((a, b), dtype))


def _divide(a: Any, b: Any) -> Any:
    return apply(elementwise.ewdiv(), *promote(a, b, floating=True))


@_operator
def floor_divide(a: Any, b: Any) -> Any:
    """Divides as Python does, for which `1 // 0.1` is 9 although `1 / 0.1` rounds to 10."""
    a, b = promote(a, b)
    rest = apply(elementwise.mod(fmod=True), a, b)
    # The symbols of file readers compare by identity, so this avoids `==` and `!=`.
    is_inexact: Any = rest.astype(DType.BOOL)
    was_rounded_up = is_inexact & ((rest < 0) ^ (b < 0))
    if not a.dtype.is_float:
        return apply(elementwise.trunc_div(), a, b) - was_rounded_up
    quotient = apply(logic.where(), b.astype(DType.BOOL), a - rest, a) / b
    return apply(elementwise.round(), quotient) - was_rounded_up


@_operator
def power(a: Any, b: Any) -> Any:
    base, exponent = promote(a, b)
    if isinstance(b, int | float) and b == 2:  # exact, and much faster than `pow`
        return apply(elementwise.mul(), base, base)
    return apply(elementwise.pow(), base, exponent)


def _matmul(a: Any, b: Any) -> Any:
    return matrix_product(*promote(a, b))


add = _arithmetic(elementwise.add(), logic.logical_or())
subtract = _arithmetic(elementwise.sub())
multiply = _arithmetic(elementwise.mul(), logic.logical_and())
divide = _operator(_divide, elementwise.ewdiv())
matmul = _operator(_matmul, gemm())
remainder = _arithmetic(elementwise.mod())
and_ = _bitwise("&", bitwise.bitwise_and(), logic.logical_and())
or_ = _bitwise("|", bitwise.bitwise_or(), logic.logical_or())
xor = _bitwise("^", bitwise.bitwise_xor(), logic.logical_xor())
left_shift = _bitwise("<<", bitwise.left_shift())
right_shift = _bitwise(">>", bitwise.right_shift())
less = _comparison(logic.less())
less_equal = _comparison(logic.less_equal())
greater = _comparison(logic.greater())
greater_equal = _comparison(logic.greater_equal())

reflected_add = _reflected(add)
reflected_subtract = _reflected(subtract)
reflected_multiply = _reflected(multiply)
reflected_divide = _reflected(divide)
reflected_floor_divide = _reflected(floor_divide)
reflected_remainder = _reflected(remainder)
reflected_power = _reflected(power)
reflected_matmul = _reflected(matmul)
reflected_and = _reflected(and_)
reflected_or = _reflected(or_)
reflected_xor = _reflected(xor)
reflected_left_shift = _reflected(left_shift)
reflected_right_shift = _reflected(right_shift)


def negative(x: Any) -> Any:
    return apply(elementwise.neg(), x)


def positive(x: Any) -> Any:
    return astype(x, x.dtype)


def absolute(x: Any) -> Any:
    return positive(x) if x.dtype is DType.BOOL else apply(elementwise.abs(), x)


def invert(x: Any) -> Any:
    _refuse_floats("~", x.dtype)
    return apply(logic.logical_not() if x.dtype is DType.BOOL else bitwise.bitwise_not(), x)

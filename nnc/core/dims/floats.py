"""Floats that depend on named sizes, such as 60% of a sequence's length.

Each function computes in float64. Rounding to a narrower dtype is a function too, so a product in
float32 is `float32(mul(a, b))`, which has the same bits as one computed in float32. `int`, `less`
and `equal` give integers again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnc.core.dims.bounds import bounds
from nnc.core.dims.terms import Dim, all_factors, is_float, new_factor, only_factor
from nnc.core.dtypes import FLOATS, DType

Real: TypeAlias = "float | Dim"


class Function(NamedTuple):
    compute: Callable[..., Any]
    operands: int
    keeps_sign: bool = True
    """True if non-negative operands always give a non-negative result."""


def _rounding(dtype: DType) -> Function:
    return Function(lambda x: np.asarray(x).astype(dtype.numpy), 1)


ROUNDINGS = {dtype.value: _rounding(dtype) for dtype in FLOATS}
FUNCTIONS = {
    **ROUNDINGS,
    "add": Function(np.add, 2),
    "sub": Function(np.subtract, 2, keeps_sign=False),
    "mul": Function(np.multiply, 2),
    "div": Function(np.divide, 2),
    "pow": Function(np.power, 2),
    "fmod": Function(np.fmod, 2),
    "mod": Function(np.mod, 2),
    "minimum": Function(np.minimum, 2),
    "maximum": Function(np.maximum, 2),
    "abs": Function(np.abs, 1),
    "sign": Function(np.sign, 1),
    "sqrt": Function(np.sqrt, 1),
    "exp": Function(np.exp, 1),
    "log": Function(np.log, 1, keeps_sign=False),
    "floor": Function(np.floor, 1),
    "ceil": Function(np.ceil, 1),
    "round": Function(np.rint, 1),
    "where": Function(np.where, 3),
    "less": Function(np.less, 2),
    "equal": Function(np.equal, 2),
    "int": Function(np.trunc, 1),
}
_COMPARISONS = ("less", "equal")


def call(name: str, *operands: Real) -> Any:
    """Applies a function. Returns a number if all operands are numbers, and otherwise a `Dim`."""
    function, is_integer = FUNCTIONS[name], name == "int" or name in _COMPARISONS
    if not any(isinstance(operand, Dim) for operand in operands):
        with np.errstate(all="ignore"):
            value = float(function.compute(*np.array(operands, np.float64)))
        if is_integer and not math.isfinite(value):
            raise ArithmeticError(f"{value} is no whole number")
        return int(value) if is_integer else value
    if any(isinstance(operand, float) and math.isnan(operand) for operand in operands):
        raise ArithmeticError("NaN has no text")
    is_positive = function.keeps_sign and all(_lower_bound(operand) >= 0 for operand in operands)
    limits = (0, 1) if name in _COMPARISONS else (0 if is_positive else -math.inf, math.inf)
    return new_factor(name, operands, bounds=limits, is_float=not is_integer)


def scaled_in_float32(size: Real, scale: Real) -> Any:
    """Returns `int(size·scale)`, with the operands and the product rounded to float32."""
    product = call("mul", call("float32", size), call("float32", scale))
    return call("int", call("float32", product))


def involves_floats(value: object) -> bool:
    """Returns True if any subexpression of `value` is a float."""
    return isinstance(value, Dim) and any(factor.is_float for factor in all_factors(value))


def _lower_bound(operand: Real) -> float:
    if not isinstance(operand, Dim):
        return operand
    factor = only_factor(operand)
    return factor.bounds[0] if factor and is_float(operand) else bounds(operand)[0]

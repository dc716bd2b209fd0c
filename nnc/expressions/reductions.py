"""Reductions and scans, and softmax.

`axis` is one axis, a list of them, or None for all. With `keepdims`, the reduced axes stay, at
size 1. Integers and bools sum in int64, except that uint64 keeps its dtype. They give float32 where
the result has fractions.
"""

# mypy: disable-error-code="no-any-return"
# ruff: noqa: A001

from __future__ import annotations

from typing import Any

from nnc import cmd
from nnc.commands.reduction import Scan
from nnc.core.dtypes import DType, DTypeLike
from nnc.core.errors import ParameterError, brief
from nnc.core.methods import Methods
from nnc.expressions.dispatch import apply
from nnc.expressions.manipulation import pad, ravel, reshape
from nnc.expressions.signatures import Axes, Input, R, axis_in, floating, operand, public


def _summable(x: object, dtype: DTypeLike | None) -> Any:
    value = operand(x)
    if isinstance(dtype, bool):
        raise ParameterError(f"the third argument is dtype: write keepdims={dtype}", "dtype")
    if dtype is None and (value.dtype.is_float or value.dtype is DType.UINT64):
        return value
    return value.astype(DType.INT64 if dtype is None else dtype, copy=False)


def _refuse_operand(axis: object, name: str) -> None:
    if isinstance(axis, Methods | float):
        message = f"expected an axis, found {brief(axis)}: nnc.{name}(a, b) compares two operands"
        raise ParameterError(message, "axis")


def _correction(ddof: float, correction: float | None) -> float:
    if ddof and correction is not None:
        raise ParameterError("ddof and correction mean the same: give only one", "ddof")
    return ddof if correction is None else correction


def _position(command: type[cmd.argmax | cmd.argmin], x: Any, axis: int | None, keep: bool) -> Any:
    if axis is not None:
        return apply(command(axis=axis, keepdims=keep), x)
    position = apply(command(axis=0, keepdims=keep), ravel(x))
    return reshape(position, (1,) * x.ndim) if keep else position


def _scan(command: type[Scan], x: Any, axis: int | None) -> Any:
    return apply(command(axis=0 if axis is None else axis), ravel(x) if axis is None else x)


def _cumulative(command: type[Scan], x: Any, axis: int | None, initial: int | None) -> Any:
    if axis is None and x.ndim > 1:
        raise ParameterError(f"axis is required for an x of rank {x.ndim}", "axis")
    totals = _scan(command, x, axis)
    along = axis_in(axis or 0, totals.ndim)
    margins = [(int(each == along), 0) for each in range(totals.ndim)]
    return totals if initial is None else pad(totals, margins, constant_values=initial)


@public
def sum(
    x: Input[R], /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> R:
    """The sum. `dtype` converts `x` first."""
    return apply(cmd.reduce_sum(axis, keepdims), _summable(x, dtype))


@public
def prod(
    x: Input[R], /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> R:
    """The product. `dtype` converts `x` first."""
    return apply(cmd.reduce_prod(axis, keepdims), _summable(x, dtype))


@public
def mean(
    x: Input[R], /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> R:
    """The mean, which is NaN for no elements. `dtype` converts `x` first."""
    value = floating(x) if dtype is None else _summable(x, dtype)
    return apply(cmd.reduce_mean(axis, keepdims), value)


@public
def max(x: Input[R], /, axis: Axes = None, *, keepdims: bool = False) -> R:
    """The largest value, or NaN if there is one."""
    _refuse_operand(axis, "maximum")
    return apply(cmd.reduce_max(axis, keepdims), operand(x))


@public
def min(x: Input[R], /, axis: Axes = None, *, keepdims: bool = False) -> R:
    """The smallest value, or NaN if there is one."""
    _refuse_operand(axis, "minimum")
    return apply(cmd.reduce_min(axis, keepdims), operand(x))


@public
def var(
    x: Input[R],
    /,
    axis: Axes = None,
    *,
    ddof: float = 0,
    correction: float | None = None,
    keepdims: bool = False,
) -> R:
    """The variance, with the divisor `n - ddof`. `correction` is another name for `ddof`."""
    return apply(cmd.reduce_var(axis, keepdims, _correction(ddof, correction)), floating(x))


@public
def std(
    x: Input[R],
    /,
    axis: Axes = None,
    *,
    ddof: float = 0,
    correction: float | None = None,
    keepdims: bool = False,
) -> R:
    """The standard deviation, which is the square root of `var`."""
    return apply(cmd.reduce_std(axis, keepdims, _correction(ddof, correction)), floating(x))


@public
def logsumexp(x: Input[R], /, axis: Axes = None, *, keepdims: bool = False) -> R:
    """`log(sum(exp(x)))`, even where the exponentials would overflow."""
    return apply(cmd.reduce_logsumexp(axis, keepdims), floating(x))


@public
def count_nonzero(x: Input[R], /, axis: Axes = None, *, keepdims: bool = False) -> R:
    """The number of nonzero elements, as int64."""
    return sum(operand(x).astype(DType.BOOL, copy=False), axis, keepdims=keepdims)


@public
def any(x: Input[R], /, axis: Axes = None, *, keepdims: bool = False) -> R:
    """True if any element is nonzero."""
    # A comparison comes last, so that Python refuses to branch on a symbol.
    return operand(count_nonzero(x, axis, keepdims=keepdims)) > 0


@public
def all(x: Input[R], /, axis: Axes = None, *, keepdims: bool = False) -> R:
    """True if no element is zero."""
    zero = ~operand(x).astype(DType.BOOL, copy=False)
    return ~any(zero, axis, keepdims=keepdims)


@public
def argmax(x: Input[R], /, axis: int | None = None, *, keepdims: bool = False) -> R:
    """The int64 index of the first maximum or NaN. Without `axis`, it counts in row-major order."""
    return _position(cmd.argmax, operand(x), axis, keepdims)


@public
def argmin(x: Input[R], /, axis: int | None = None, *, keepdims: bool = False) -> R:
    """The int64 index of the first minimum or NaN. Without `axis`, it counts in row-major order."""
    return _position(cmd.argmin, operand(x), axis, keepdims)


@public
def cumsum(x: Input[R], /, axis: int | None = None, dtype: DTypeLike | None = None) -> R:
    """The cumulative sums along `axis`, or without one over all elements in row-major order."""
    return _scan(cmd.cumsum, _summable(x, dtype), axis)


@public
def cumprod(x: Input[R], /, axis: int | None = None, dtype: DTypeLike | None = None) -> R:
    """The cumulative products along `axis`, or without one over all elements in row-major order."""
    return _scan(cmd.cumprod, _summable(x, dtype), axis)


@public
def logcumsumexp(x: Input[R], /, axis: int | None = None) -> R:
    """`log(cumsum(exp(x), axis))`, even where the exponentials would overflow."""
    return _scan(cmd.logcumsumexp, floating(x), axis)


@public
def cumulative_sum(
    x: Input[R],
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> R:
    """The array API's `cumsum`. With `include_initial`, the sums start with a 0."""
    return _cumulative(cmd.cumsum, _summable(x, dtype), axis, 0 if include_initial else None)


@public
def cumulative_prod(
    x: Input[R],
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> R:
    """The array API's `cumprod`. With `include_initial`, the products start with a 1."""
    return _cumulative(cmd.cumprod, _summable(x, dtype), axis, 1 if include_initial else None)


@public
def softmax(x: Input[R], /, axis: int = -1) -> R:
    """`exp(x) / sum(exp(x))` along one axis. It does not overflow, and `-inf` gives 0."""
    return apply(cmd.softmax(axis), floating(x))


@public
def log_softmax(x: Input[R], /, axis: int = -1) -> R:
    """The logarithm of `softmax`, which stays accurate where that would round to 0 or 1."""
    return apply(cmd.log_softmax(axis), floating(x))

"""Norms and determinants, under the names that NumPy and the array API give them."""

# mypy: disable-error-code="no-any-return"
# ruff: noqa: A002

from __future__ import annotations

import math
from typing import Literal

from nnc import cmd
from nnc.commands.framework.parameters import checked, number
from nnc.core.errors import ParameterError, ShapeError, brief
from nnc.expressions import reductions
from nnc.expressions.dispatch import apply
from nnc.expressions.manipulation import squeeze
from nnc.expressions.signatures import Axes, Input, R, axes_in, floating, public

__all__ = ["det", "norm", "vector_norm"]


@public
def det(x: Input[R], /) -> R:
    """The determinant of each square matrix in the last two axes."""
    return apply(cmd.det(), floating(x))


@public
def vector_norm(x: Input[R], /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> R:
    """`sum(abs(x) ** ord) ** (1 / ord)` over the given axes, or by default over all.

    An infinite `ord` gives the largest or smallest magnitude, and 0 counts the nonzero elements.
    """
    value, power = floating(x), checked("ord", ord, number)
    if power in (1, 2):
        return apply((cmd.reduce_norm1 if power == 1 else cmd.reduce_norm2)(axis, keepdims), value)
    if math.isinf(power):
        return (reductions.max if power > 0 else reductions.min)(
            abs(value), axis, keepdims=keepdims
        )
    if power == 0:
        return reductions.count_nonzero(value, axis, keepdims=keepdims).astype(value.dtype)
    # The powers of 16-bit or large values would overflow where the norm does not.
    terms = abs(value.astype("float64", copy=False)) ** power
    return (terms.sum(axis, keepdims=keepdims) ** (1 / power)).astype(value.dtype, copy=False)


@public
def norm(
    x: Input[R],
    /,
    ord: float | Literal["fro"] | None = None,
    axis: Axes = None,
    keepdims: bool = False,
) -> R:
    """The Euclidean norm, or with `ord` a vector norm over one axis, or a matrix norm over two.

    The matrix norms are "fro", ±1 for the sums of columns, and ±inf for the sums of rows.
    """
    value = floating(x)
    axes = axes_in(axis, value.ndim)
    if ord is None or (ord == "fro" and len(axes) == 2):
        return vector_norm(value, axis=axes, keepdims=keepdims)
    if len(axes) not in (1, 2):
        raise ShapeError(f"norm: ord needs one or two axes, found {len(axes)}: use vector_norm")
    power = checked("ord", ord, number)
    if len(axes) == 1:
        return vector_norm(value, axis=axes, keepdims=keepdims, ord=power)
    if abs(power) not in (1, math.inf):
        message = f"norm: a matrix's ord must be 'fro', ±1 or ±inf, found {brief(ord)}"
        raise ParameterError(message, "ord")
    summed, compared = axes if abs(power) == 1 else axes[::-1]
    sums = vector_norm(value, axis=summed, keepdims=True, ord=1)
    result = (reductions.max if power > 0 else reductions.min)(sums, compared, keepdims=True)
    return result if keepdims else squeeze(result, axes)

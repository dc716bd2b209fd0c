"""Sums that do not drift. NumPy adds pairwise only along an axis that is contiguous in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnc.core.dtypes import Array


def rows(x: Array, axes: Sequence[int]) -> Array:
    """`x` with `axes` merged into one contiguous last axis."""
    moved = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
    length = math.prod(x.shape[axis] for axis in axes)
    return np.ascontiguousarray(moved.reshape(*moved.shape[: x.ndim - len(axes)], length))


def total(x: Array, axes: Sequence[int]) -> Array:
    """The sum over `axes`, which stay at size 1."""
    return np.expand_dims(rows(np.asarray(x), axes).sum(-1), tuple(axes))


def average(x: Array, axes: Sequence[int]) -> Array:
    return total(x, axes) / math.prod(x.shape[axis] for axis in axes)


def log_total(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """`log Σexp(x)` as two terms, of which the first keeps the exponentials in range."""
    shift = np.nan_to_num(x.max(tuple(axes), keepdims=True, initial=-np.inf), posinf=0, neginf=0)
    rest, peaks = total(np.where(x == shift, 0, np.exp(x - shift)), axes), total(x == shift, axes)
    return shift, np.log1p(rest + (peaks - 1))


def log_shares(x: Array, axis: int) -> Array:
    shift, excess = log_total(x, [axis])
    return np.asarray(x - shift - excess)


def sum_into(gradient: Array | None, terms: Array) -> None:
    """Write the gradient, if it is wanted, of an operand that was broadcast to `terms`' shape."""
    if gradient is not None:
        shape = (1,) * (terms.ndim - gradient.ndim) + gradient.shape
        repeated = [axis for axis, size in enumerate(shape) if size == 1]
        # A sum starts from +0, so it would lose the sign of a lone -0.
        gradient[...] = (total(terms, repeated) if repeated else terms).reshape(gradient.shape)

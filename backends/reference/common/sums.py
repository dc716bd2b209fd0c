"""Accurate sums. NumPy sums pairwise only along a contiguous axis, so these make it one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnc.core.dtypes import Array


def rows(x: Array, axes: Sequence[int]) -> Array:
    """Returns `x` with `axes` merged into one contiguous last axis."""
    moved = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
    length = math.prod(x.shape[axis] for axis in axes)
    return np.ascontiguousarray(moved.reshape(*moved.shape[: x.ndim - len(axes)], length))


def total(x: Array, axes: Sequence[int]) -> Array:
    """Sums over `axes`, which stay at size 1."""
    return np.expand_dims(rows(np.asarray(x), axes).sum(-1), tuple(axes))


def average(x: Array, axes: Sequence[int]) -> Array:
    return total(x, axes) / math.prod(x.shape[axis] for axis in axes)


def logsumexp_terms(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """Returns `log Σexp(x)` as two terms. The first is the shift that prevents overflow."""
    shift = np.nan_to_num(x.max(tuple(axes), keepdims=True, initial=-np.inf), posinf=0, neginf=0)
    rest, ties = total(np.where(x == shift, 0, np.exp(x - shift)), axes), total(x == shift, axes)
    return shift, np.log1p(rest + (ties - 1))


def log_softmax(x: Array, axis: int) -> Array:
    shift, excess = logsumexp_terms(x, [axis])
    return np.asarray(x - shift - excess)


def sum_into(gradient: Array | None, terms: Array) -> None:
    """Sums `terms` into the gradient of an operand that was broadcast, if that is wanted."""
    if gradient is not None:
        shape = (1,) * (terms.ndim - gradient.ndim) + gradient.shape
        repeated = [axis for axis, size in enumerate(shape) if size == 1]
        # A sum starts from +0, so it would lose the sign of a lone -0.
        gradient[...] = (total(terms, repeated) if repeated else terms).reshape(gradient.shape)

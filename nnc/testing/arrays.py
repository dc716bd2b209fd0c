"""Making, rounding and comparing the arrays of a sample call."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnc.core.dtypes import Array, DType, as_dtype
from nnc.core.shapes import Spec, concrete

# The error allowed in an element, in epsilons of the terms that it is summed from. Roundings of
# terms with random signs add up to about one; the rest is room for the worst of a million elements.
ROUNDINGS = 8


def is_close(found: Array, expected: Array, magnitude: ArrayLike) -> Array:
    """Compares element-wise, allowing a few roundings in the compute type and one when storing.

    `magnitude` is the size of the terms that they are summed from.
    """
    stored_epsilon, stored_tiny = _precision(found.dtype)
    epsilon, tiny = _precision(np.dtype(np.float64 if found.dtype == np.float64 else np.float32))
    found = found.astype(np.float64)
    with np.errstate(all="ignore"):
        error = ROUNDINGS * epsilon * np.asarray(magnitude) + tiny
        error = error + stored_epsilon / 2 * np.maximum(abs(expected), stored_tiny)
        near: Array = np.isfinite(expected) & (abs(found - expected) <= error)
    return near | (np.isnan(found) & np.isnan(expected))


def _precision(dtype: np.dtype[Any]) -> tuple[float, float]:
    """Returns the machine epsilon and the smallest normal number."""
    if as_dtype(dtype) is DType.BFLOAT16:  # which NumPy cannot describe
        return 2.0**-7, 2.0**-126
    return float(np.finfo(dtype).eps), float(np.finfo(dtype).tiny)


def generator(*seeds: object) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(repr(seeds).encode()))


def noise(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> Array:
    """Floats of order 1, or integers from the dtype's whole range."""
    kind = DType(dtype)
    if kind.is_float:
        return rng.standard_normal(shape)
    if kind is DType.BOOL:
        return rng.random(shape) < 0.5
    limits = np.iinfo(kind.numpy)
    return rng.integers(limits.min, limits.max, shape, kind.numpy, endpoint=True)


def poison(spec: Spec) -> Array:
    """Returns the values to fill an output with, so that unwritten elements stand out."""
    return np.full(concrete(spec.shape), np.nan if spec.dtype.is_float else 113, spec.dtype.numpy)


def spec_of(array: Array | None) -> Spec | None:
    return None if array is None else Spec(array.shape, as_dtype(array.dtype))


def is_float(array: Array | None) -> bool:
    return array is not None and array.dtype.kind not in "iub"


def wide(dtype: DType) -> np.dtype[Any]:
    return (DType.FLOAT64 if dtype.is_float else dtype).numpy


def widened(array: Array | None) -> Array | None:
    return array.astype(np.float64) if array is not None and is_float(array) else array


def rounded(values: ArrayLike, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(DType(dtype).numpy, copy=False)

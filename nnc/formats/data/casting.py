"""Casts arrays from files to another dtype, and detects the values that a cast would change."""

from __future__ import annotations

import numpy as np

from nnc.core.dtypes import Array, DType
from nnc.core.errors import DTypeError


def upcast_bfloat16(array: Array) -> Array:
    """Casts bfloat16, which NumPy lacks, to float32. Returns other arrays as they are."""
    return array.astype(np.float32) if array.dtype.name == DType.BFLOAT16 else array


def checked_cast(array: Array, dtype: DType) -> Array:
    """Casts to `dtype`. A float may round to another float, but any other change is an error."""
    if array.dtype == dtype.numpy:
        return array
    if array.dtype.kind not in "biuf":
        raise DTypeError(f"expected numbers to make {dtype} of, found dtype {array.dtype}")
    result, changed = cast_and_compare(array, dtype)
    if changed.any():
        raise DTypeError(f"{dtype} cannot hold the {array.dtype.name} value {array[changed][0]}")
    return result


def cast_and_compare(array: Array, dtype: DType) -> tuple[Array, Array]:
    """Returns the cast array, and a mask of the values that changed by more than float rounding."""
    with np.errstate(all="ignore"):
        result = array.astype(dtype.numpy)
        if array.dtype.kind == "f" and dtype.is_float:
            return result, np.isinf(result) & ~np.isinf(array)
        return result, (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))

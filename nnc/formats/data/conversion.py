"""Changes the dtypes of arrays from files, without changing what they say."""

from __future__ import annotations

import numpy as np

from nnc.core.dtypes import Array, DType
from nnc.core.errors import DTypeError


def widened(array: Array) -> Array:
    """`array` in a dtype that NumPy itself knows."""
    return array.astype(np.float32) if array.dtype.name == DType.BFLOAT16 else array


def converted(array: Array, dtype: DType) -> Array:
    """`array` in `dtype`. Floats may round to other floats; any other change is refused."""
    if array.dtype == dtype.numpy:
        return array
    if array.dtype.kind not in "biuf":
        raise DTypeError(f"expected numbers to make {dtype} of, found dtype {array.dtype}")
    result, changed = cast(array, dtype)
    if changed.any():
        raise DTypeError(f"{dtype} cannot hold the {array.dtype.name} value {array[changed][0]}")
    return result


def cast(array: Array, dtype: DType) -> tuple[Array, Array]:
    """`array` in `dtype`, and where that changes more than a float's last digits."""
    with np.errstate(all="ignore"):
        result = array.astype(dtype.numpy)
        if array.dtype.kind == "f" and dtype.is_float:
            return result, np.isinf(result) & ~np.isinf(array)
        return result, (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))

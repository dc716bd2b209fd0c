"""The element types."""

from __future__ import annotations

import enum
import functools
from typing import Any, TypeAlias

import numpy as np

from nnc.core.errors import DTypeError, brief, suggestion

# This is `numpy.typing.NDArray[Any]`, whose module is slow to import.
Array: TypeAlias = np.ndarray[tuple[Any, ...], np.dtype[Any]]
DTypeLike: TypeAlias = "str | type | np.dtype[Any]"


class DType(enum.StrEnum):
    """An element type. It equals its name and the NumPy dtype of that name."""

    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    INT8 = "int8"
    UINT8 = "uint8"
    INT16 = "int16"
    UINT16 = "uint16"
    INT32 = "int32"
    UINT32 = "uint32"
    INT64 = "int64"
    UINT64 = "uint64"
    BOOL = "bool"

    @functools.cached_property
    def itemsize(self) -> int:
        """The number of bytes in one element."""
        return 2 if self is DType.BFLOAT16 else self.numpy.itemsize

    @functools.cached_property
    def is_float(self) -> bool:
        """Whether this is a floating-point dtype."""
        return "float" in self.value

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """NumPy's dtype. That of bfloat16 needs the package ml_dtypes."""
        if self is not DType.BFLOAT16:
            return np.dtype(self.value)
        try:
            import ml_dtypes
        except ImportError:
            raise DTypeError("NumPy needs ml_dtypes for bfloat16: pip install ml_dtypes") from None
        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16

    def __eq__(self, other: object) -> bool:
        if isinstance(other, np.dtype | type):
            other = _numpy_name(other)
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __repr__(self) -> str:
        return repr(self.value)


FLOATS = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64)
INDICES = (DType.INT32, DType.INT64)
SIGNED = (DType.INT8, DType.INT16, *INDICES)
UNSIGNED = (DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64)
INTEGERS = tuple(dtype for dtype in DType if dtype in SIGNED + UNSIGNED)
NUMBERS = (*FLOATS, *INTEGERS)
EVERY_DTYPE = (*NUMBERS, DType.BOOL)

_BY_NAME = {dtype.value: dtype for dtype in DType}
# Older NumPy converts these to some concrete dtype with a warning, but nnc refuses them.
_ABSTRACT_TYPES = (
    *(np.generic, np.number, np.integer, np.signedinteger, np.unsignedinteger),
    *(np.inexact, np.floating, np.complexfloating, np.flexible, np.character),
)


def as_dtype(value: object) -> DType:
    """Converts a name, a NumPy dtype or a scalar type to a `DType`."""
    name = _numpy_name(value) if isinstance(value, np.dtype | type) else value
    if isinstance(name, str) and name in _BY_NAME:
        return _BY_NAME[name]
    raise DTypeError(f"unsupported dtype {brief(name)}{suggestion(name, _BY_NAME)}")


@functools.lru_cache(maxsize=64)  # NumPy takes microseconds to format a name
def _numpy_name(value: np.dtype[Any] | type) -> str:
    if isinstance(value, type) and value in _ABSTRACT_TYPES:
        return str(value)
    try:
        return np.dtype(value).name
    except TypeError:
        return str(value)

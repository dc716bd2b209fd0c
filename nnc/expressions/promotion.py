"""Brings operands to one dtype, and turns Python numbers and named sizes into operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnc.commands import creation
from nnc.commands.communication import data_transfer
from nnc.commands.conversion import datatype_conversion
from nnc.commands.elementwise import clamp
from nnc.core import dims
from nnc.core.creation import as_tensor, tensor
from nnc.core.dims import Dim
from nnc.core.dtypes import INDICES, SIGNED, UNSIGNED, DType, DTypeLike, as_dtype
from nnc.core.errors import DTypeError, brief
from nnc.core.storage import Immutable
from nnc.core.tensor import Tensor
from nnc.expressions.dispatch import OPERANDS, Operand, apply, device_of, graph_for, graph_of

# NumPy's scalars count as Python's, so that `x / np.sqrt(2)` does not turn `x` into float64.
NUMBERS = (int, float, np.integer, np.floating, np.bool_, Dim)
_LISTS = (list, tuple, range)
_BOOL = DType.BOOL  # an enum's members are slow to look up


def promote(*operands: Any, floating: bool = False) -> list[Any]:
    """Converts tensors, symbols, arrays, lists and numbers to tensors or symbols of one dtype.

    With `floating`, integers and bools become float32.
    """
    dtype = result_type(*operands)
    return convert(operands, DType.FLOAT32 if floating and not dtype.is_float else dtype)


def result_type(*operands: Any) -> DType:
    """The dtype to which operands promote. A number counts only if it is of a higher kind."""
    strong = weak = _BOOL
    for x in operands:
        if isinstance(x, OPERANDS):
            dtype = x.dtype
        elif isinstance(x, NUMBERS):
            weak = promote_types(weak, _default_dtype(x))
            continue
        else:
            dtype = as_operand(x).dtype
            if isinstance(x, _LISTS) and dtype is DType.INT64 and _has_uint64(operands):
                continue  # the list's numbers become uint64, or are refused if they are negative
        strong = dtype if strong is _BOOL or strong is dtype else promote_types(strong, dtype)
    return strong if weak is _BOOL or kind_of(weak) <= kind_of(strong) else weak


def _has_uint64(operands: Sequence[Any]) -> bool:
    return any(getattr(x, "dtype", None) == DType.UINT64 for x in operands)


@functools.cache
def promote_types(a: DType, b: DType) -> DType:
    """The array API's promotion. Besides, a float wins over any integer, and both over bool."""
    if a is b or kind_of(a) != kind_of(b):
        return max(a, b, key=kind_of)
    if (a in UNSIGNED) != (b in UNSIGNED):
        unsigned, signed = (a, b) if a in UNSIGNED else (b, a)
        if unsigned is DType.UINT64:
            raise DTypeError(f"no dtype holds both uint64 and {signed}: convert one with astype")
        return promote_types(signed, SIGNED[UNSIGNED.index(unsigned) + 1])
    # Neither of float16 and bfloat16 holds the other.
    return DType.FLOAT32 if a.itemsize == b.itemsize else max(a, b, key=lambda x: x.itemsize)


def convert(operands: Sequence[Any], dtype: DType, beside: Sequence[Any] = ()) -> list[Any]:
    """Gives each operand `dtype`. Numbers and arrays join the others, and those `beside` them."""
    converted = []
    for x in operands:
        if isinstance(x, OPERANDS):
            converted.append(x if x.dtype is dtype else apply(_conversion(dtype), x))
        elif isinstance(x, NUMBERS):
            converted.append(scalar(x, dtype, *operands, *beside))
        elif isinstance(x, _LISTS):  # directly, since float32 in between would round a float64
            converted.append(tensor(x, dtype, device_of((*operands, *beside))))
        else:
            converted.append(astype(as_operand(x, *operands, *beside), dtype, copy=False))
    return converted


def as_operand(value: Any, *peers: Any) -> Operand:
    """Converts an array, list or number to a tensor, on the device of the tensors in `peers`."""
    if isinstance(value, OPERANDS):
        return value
    if isinstance(value, NUMBERS):
        number: Operand = scalar(value, _default_dtype(value), *peers)
        return number
    found = tensor(value) if isinstance(value, _LISTS) else as_tensor(value)
    return found.to(device_of(peers))


def scalar(value: Any, dtype: DType, *peers: Any) -> Any:
    """A number or named size as a read-only operand of rank 0, for use with `peers`."""
    if isinstance(value, Dim):
        graph = graph_of(peers)
        graph = graph_for([value]) if graph is None else graph
        return graph.add(creation.set(value), [], {"shape": (), "dtype": dtype})
    number = value.item() if isinstance(value, np.generic) else value
    return constant(number, dtype, device_of(peers))


def constant(number: float, dtype: DType, device: str) -> Tensor:
    """A Python number as a read-only tensor of rank 0."""
    return _constant(number, dtype, device, number == 0 and math.copysign(1, number))


def astype(x: Any, dtype: DTypeLike, *, copy: bool = True) -> Any:
    """Converts `x` to `dtype`. Without `copy`, a tensor that has that dtype is itself returned."""
    x, target = as_operand(x), as_dtype(dtype)
    if x.dtype is not target:
        return apply(_conversion(target), x)
    if copy:
        return apply(data_transfer(), x) if isinstance(x, Tensor) else x.copy()
    return x


def as_indices(x: Any) -> Any:
    """Converts integers to a dtype that commands take as indices."""
    if x.dtype is DType.UINT64:  # which must not wrap around to an index from the end
        x = apply(clamp(max=2**63 - 1), x)
    return x if x.dtype in INDICES else astype(x, DType.INT64)


@functools.cache
def _conversion(dtype: DType) -> datatype_conversion:
    return datatype_conversion(dtype)


@functools.lru_cache(maxsize=1024)
def _constant(number: float, dtype: DType, device: str, sign_of_zero: float) -> Tensor:
    """Caches a number as a tensor. The sign is in the key since Python takes -0.0 for 0.0."""
    if isinstance(number, int) and dtype is not DType.BOOL:
        limits = np.iinfo(dtype.numpy) if not dtype.is_float else None
        if number.bit_length() > 1023 or (limits and not limits.min <= number <= limits.max):
            raise DTypeError(f"the number {brief(number)} is out of range for {dtype}")
    x = tensor(float(number) if dtype.is_float else number, dtype, device)
    return Tensor(Immutable(x.address, x.nbytes, device, x.storage), x.layout, 0, False)


def _default_dtype(number: Any) -> DType:
    if isinstance(number, bool | np.bool_):
        return DType.BOOL
    is_float = isinstance(number, np.floating) or dims.is_float(number)
    return DType.FLOAT32 if is_float else DType.INT64


def kind_of(dtype: DType) -> int:
    """Ranks the kinds of dtype: 0 for bool, 1 for integers and 2 for floats."""
    return 2 if dtype.is_float else int(dtype is not DType.BOOL)

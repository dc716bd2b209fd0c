"""Functions that create tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from nnc.core import dlpack, shapes
from nnc.core.devices import as_device, driver_of
from nnc.core.dtypes import Array, DType, DTypeLike, as_dtype
from nnc.core.errors import DTypeError, OperandError, OutOfMemoryError, ParameterError, brief
from nnc.core.layout import Layout
from nnc.core.storage import address_of
from nnc.core.tensor import Tensor

TensorLike: TypeAlias = "Tensor | Array"
Order: TypeAlias = Literal["C", "F"]


def empty(
    shape: int | Sequence[int],
    dtype: DTypeLike = "float32",
    device: str = "cpu",
    *,
    order: Order = "C",
) -> Tensor:
    """An uninitialised tensor, row-major or, with `order="F"`, column-major."""
    if not isinstance(order, str) or order not in ("C", "F"):
        raise ParameterError(f"order must be 'C' or 'F', found {brief(order)}")
    sizes = shapes.concrete(shapes.as_shape(shape))
    axes = range(len(sizes))[:: 1 if order == "C" else -1]
    return Tensor.allocate(Layout.dense(sizes, as_dtype(dtype), axes), as_device(device))


def full(
    shape: int | Sequence[int],
    value: float,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
    *,
    order: Order = "C",
) -> Tensor:
    """A tensor with `value` in every element."""
    element = _to_array(value, as_dtype(dtype))
    if element.ndim:
        raise ParameterError(f"value must be one number, found {brief(value)}")
    return _fill(empty(shape, dtype, device, order=order), element)


def zeros(
    shape: int | Sequence[int],
    dtype: DTypeLike = "float32",
    device: str = "cpu",
    *,
    order: Order = "C",
) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype, device, order=order)


def tensor(
    data: object, dtype: DTypeLike | None = None, device: str = "cpu", *, order: Order = "C"
) -> Tensor:
    """A copy of `data`: a tensor, an array, a number or nested lists.

    Without `dtype`, an array keeps its own, and Python numbers become float32, int64 or bool.
    """
    if isinstance(data, Tensor):
        if order == "C" and (dtype is None or as_dtype(dtype) is data.dtype):
            return data.copy(device)
        data = data.to("cpu").numpy()
    array = _to_array(data, None if dtype is None else as_dtype(dtype))
    return _fill(empty(array.shape, array.dtype, device, order=order), array)


def from_numpy(array: Array) -> Tensor:
    """A tensor that shares `array`'s memory, whatever its strides."""
    if not isinstance(array, np.ndarray):
        raise OperandError(f"expected a NumPy array, found {type(array).__name__}")
    layout = _layout_of(array.shape, array.strides, array.dtype)
    if not _is_shareable(array):
        raise OperandError(
            "the array is misaligned or in foreign byte order, so its memory cannot be shared: "
            "copy it with nnc.tensor()"
        )
    return Tensor.borrow(address_of(array), layout, "cpu", array, array.flags.writeable)


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of any object with `__dlpack__`."""
    return source if isinstance(source, Tensor) else Tensor.borrow(*dlpack.receive(source))


def as_tensor(value: object, *, written: bool = False) -> Tensor:
    """Converts an operand to a tensor that shares its memory.

    An array whose memory cannot be shared is copied if it is an input, and refused if `written`.
    """
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray) and (written or _is_shareable(value)):
        return from_numpy(value)
    if isinstance(value, np.ndarray | np.generic):
        return tensor(value).read_only()
    raise OperandError(f"expected a tensor or a NumPy array, found {type(value).__name__}")


def _fill(result: Tensor, values: Array) -> Tensor:
    """Broadcasts `values` into the dense tensor `result`, and returns it."""
    if result.device == "cpu":
        result.numpy()[...] = values
    elif values.size != result.size:
        one = tensor(values, device=result.device).view(result.shape, 0, [0] * result.ndim)
        driver_of(result.device).rearrange(result, one)
    elif result.size:
        host = _fill(Tensor.allocate(result.layout, "cpu"), values)
        driver_of(result.device).copy(result.address, host.address, result.nbytes, result.device)
    return result


@functools.lru_cache(maxsize=1024)
def _layout_of(
    shape: tuple[int, ...], byte_strides: tuple[int, ...], kind: np.dtype[Any]
) -> Layout:
    dtype = as_dtype(kind)
    return Layout(shape, tuple(stride // dtype.itemsize for stride in byte_strides), dtype)


def _is_shareable(array: Array) -> bool:
    return array.dtype.isnative and array.flags.aligned


def exact_array(data: Any) -> Array:
    """As `np.asarray`, which would round a list of integers on both sides of 2^63 to floats."""
    array = np.asarray(data)
    if array.dtype == np.float64 and isinstance(data, list | tuple) and array.size > 1:
        is_in_range = array.max() >= 2**63 and array.min() >= 0
        if is_in_range and all(isinstance(x, int) for x in np.asarray(data, object).flat):
            return np.asarray(data, np.uint64)
    return array


def _to_array(data: Any, dtype: DType | None) -> Array:
    try:
        array = exact_array(data)
        if array.dtype.kind in "SUcmM" or (array.dtype.kind == "O" and None in array):
            raise ValueError("expected real numbers")
        if dtype is None and array.dtype == np.float64 and not hasattr(data, "dtype"):
            dtype = DType.FLOAT32
        with np.errstate(over="ignore", invalid="raise"):
            # Convert `data` and not `array`: NumPy checks for overflow in Python integers only.
            return array if dtype is None else np.asarray(data, dtype.numpy)
    except MemoryError:
        raise OutOfMemoryError("the data does not fit in memory") from None
    except (ValueError, TypeError, ArithmeticError) as error:
        raise DTypeError(f"cannot make a tensor of {brief(data)}: {error}") from None

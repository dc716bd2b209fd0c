"""Zero-copy exchange with other libraries, by the DLPack protocol."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

from nnc.core import shapes
from nnc.core.devices import as_device, index_of
from nnc.core.dtypes import DType
from nnc.core.errors import Error
from nnc.core.layout import Layout
from nnc.native import ffi, lib

if TYPE_CHECKING:
    from nnc.core.tensor import Tensor


class ExchangeError(Error, BufferError):
    """Memory that cannot be exchanged. The protocol asks for a `BufferError`."""


_CPU, _CUDA, _PINNED = 1, 2, 3
_LEGACY_STREAM = 1
_READ_ONLY, _IS_COPIED = 1, 2
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
# DLPack describes a dtype by a type code and a width in bits.
_TYPES = {dtype: (_TYPE_CODES[dtype.rstrip("0123456789")], 8 * dtype.itemsize) for dtype in DType}
_DTYPES = {code: dtype for dtype, code in _TYPES.items()}


def _holding_gil(function: str, result: Any, *arguments: Any) -> Any:
    """Wraps a native function with ctypes, since cffi cannot pass Python objects."""
    address = int(ffi.cast("uintptr_t", ffi.addressof(lib, function)))
    return ctypes.PYFUNCTYPE(result, *arguments)(address)


_wrap = _holding_gil(
    "nnc_dlpack_wrap", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_int
)
_claim = _holding_gil("nnc_dlpack_claim", ctypes.c_void_p, ctypes.py_object, ctypes.c_int)


def device_code(device: str) -> tuple[int, int]:
    return _CPU if device == "cpu" else _CUDA, index_of(device)


def export(tensor: Tensor, owner: object, *, versioned: bool, copied: bool) -> object:
    """Returns a capsule for a consumer's `from_dlpack`, which keeps `owner` alive.

    `copied` tells the consumer that the tensor is a copy that nothing else uses.
    """
    if not (tensor.writable or versioned):
        raise ExchangeError("a read-only tensor needs a consumer of DLPack 1.0 or later, or a copy")
    layout = tensor.layout
    shape, strides = ffi.new("int64_t[]", layout.shape), ffi.new("int64_t[]", layout.strides)
    description = {
        "data": ffi.cast("void *", tensor.address),
        "device": device_code(tensor.device),
        "ndim": len(layout.shape),
        "dtype": (*_TYPES[layout.dtype], 1),
        "shape": shape,
        "strides": strides,
    }
    if versioned:
        flags = (0 if tensor.writable else _READ_ONLY) | (_IS_COPIED if copied else 0)
        fields = {"major": 1, "flags": flags, "tensor": description}
        managed = ffi.new("nnc_dl_versioned *", fields)
    else:
        managed = ffi.new("nnc_dl_legacy *", {"tensor": description})
    return _wrap(int(ffi.cast("uintptr_t", managed)), (owner, managed, shape, strides), versioned)


def receive(source: Any) -> tuple[int, Layout, str, object, bool]:
    """Takes over the memory that `source` exports, as the arguments of `Tensor.borrow`."""
    capsule = _request(source)
    if address := _claim(capsule, True):
        managed = ffi.gc(ffi.cast("nnc_dl_versioned *", address), _release)
        if managed.major != 1:
            raise ExchangeError(f"expected DLPack 1, found version {managed.major}")
        writable = not managed.flags & _READ_ONLY
    elif address := _claim(capsule, False):
        managed, writable = ffi.gc(ffi.cast("nnc_dl_legacy *", address), _release), True
    else:
        raise ExchangeError("expected an unused DLPack capsule")

    found = managed.tensor
    if found.device.kind not in (_CPU, _CUDA, _PINNED):
        raise ExchangeError(f"DLPack device type {found.device.kind} is not supported")
    dtype = _DTYPES.get((found.dtype.code, found.dtype.bits))
    if dtype is None or found.dtype.lanes != 1:
        raise ExchangeError(
            f"DLPack type code {found.dtype.code} with {found.dtype.bits} bits is not supported"
        )
    shape = shapes.concrete(shapes.as_shape([found.shape[axis] for axis in range(found.ndim)]))
    layout = Layout.dense(shape, dtype)
    if found.strides:
        layout = layout._replace(strides=tuple(found.strides[0 : found.ndim]))
    first = int(ffi.cast("uintptr_t", found.data)) + found.byte_offset
    if first % dtype.itemsize:
        raise ExchangeError("the memory is misaligned for its dtype: copy it first")
    device = as_device(f"cuda:{found.device.index}") if found.device.kind == _CUDA else "cpu"
    return first, layout, device, managed, writable


def _request(source: Any) -> object:
    if not hasattr(source, "__dlpack__"):
        raise ExchangeError(f"expected an object with __dlpack__, found {type(source).__name__}")
    # Our streams all synchronise with CUDA's legacy default stream, so only that one must wait.
    on_gpu = hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] == _CUDA
    options = {"stream": _LEGACY_STREAM} if on_gpu else {}
    try:
        try:
            return source.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # a producer from before version 1
            return source.__dlpack__(**options)
    except (BufferError, RuntimeError) as error:
        raise ExchangeError(f"{type(source).__name__} refused to export: {error}") from error


def _release(managed: Any) -> None:
    if managed.deleter:
        managed.deleter(managed)

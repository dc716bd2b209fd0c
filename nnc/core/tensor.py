"""The tensor: a view, by offset and strides, of a storage."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from nnc.core import dlpack, recording, shapes, views
from nnc.core.deferred import deferred
from nnc.core.devices import as_device, driver_of
from nnc.core.dtypes import INTEGERS, Array, DType
from nnc.core.errors import DeviceError, DTypeError, OperandError, ShapeError
from nnc.core.expression import MutableExpression
from nnc.core.layout import Layout
from nnc.core.shapes import format_shape
from nnc.core.storage import ALIGNMENT, LARGE_BYTES, Borrowed, Export, Storage, host_array
from nnc.native import calls

_EMPTY = np.empty(0)


class Tensor(MutableExpression["Tensor", "Tensor | Array | float"]):
    """A strided view of memory on one device. `nnc.tensor`, `nnc.zeros` and the like make one.

    Strides and offsets count elements.
    """

    # For speed, native/runtime/calls.c reads and fills in these slots, and a storage's, by name.
    __slots__ = ("__weakref__", "_address", "_layout", "_signature", "_storage", "_writable")

    def __init__(self, storage: Storage, layout: Layout, offset: int, writable: bool) -> None:
        self._storage = storage
        self._layout = layout
        self._writable = writable
        self._address = storage.address + offset * layout.dtype.itemsize
        self._signature = _signature(layout, storage.device, writable)

    @staticmethod
    def allocate(layout: Layout, device: str) -> Tensor:
        """Uninitialised memory for a dense layout."""
        tensor = allocator(layout, device)()
        if recording.recorders and (recorder := recording.current()):
            recorder.allocated(tensor)
        return tensor

    @staticmethod
    def borrow(address: int, layout: Layout, device: str, owner: object, writable: bool) -> Tensor:
        """A tensor over memory that `owner` keeps valid, with its first element at `address`."""
        offset, start, nbytes = _span(layout)
        return Tensor(Borrowed(address + start, nbytes, device, owner), layout, offset, writable)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, counted in elements."""
        return self._layout.strides

    @property
    def offset(self) -> int:
        """The distance of the first element from the start of the storage."""
        return (self._address - self._storage.address) // self.dtype.itemsize

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._layout.dtype

    @property
    def device(self) -> str:
        """Where the memory lies, such as "cpu" or "cuda:0"."""
        return self._storage.device

    @property
    def layout(self) -> Layout:
        """The dtype, shape and strides as one value."""
        return self._layout

    @property
    def storage(self) -> Storage:
        return self._storage

    @property
    def address(self) -> int:
        """The address of the first element, on the tensor's device."""
        return self._address

    @property
    def writable(self) -> bool:
        """Whether writes through this view are allowed."""
        return self._writable

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._layout.size

    @property
    def nbytes(self) -> int:
        """The number of elements times the size of each."""
        return self._layout.nbytes

    @property
    def is_contiguous(self) -> bool:
        """True if the elements lie in row-major order without gaps."""
        return self._layout.is_contiguous

    @shapes.warns_of_separate_sizes
    def view(
        self,
        shape: int | Sequence[int],
        offset: int | Sequence[int] = 0,
        strides: Sequence[int] | None = None,
    ) -> Tensor:
        """Any view of the same storage.

        `offset` counts from this tensor's first element: a number, or one index per axis.
        Without `strides`, a view at such indices keeps this tensor's, and any other is row-major.
        """
        layout, start = self._layout.view(shape, offset, strides)
        layout.require_within(self.offset + start, self._storage.nbytes // self.dtype.itemsize)
        return self._with_layout(layout, start)

    def __getitem__(self, key: Any) -> Tensor:
        """As in NumPy: a view by integers, slices, `...` and `None`, or a copy by arrays."""
        view = views.selected(self._layout, key)
        return self._select(key) if view is None else self._with_layout(*view)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """A view with another shape, in which one size may be -1. It never copies."""
        return self._with_layout(views.reshaped(self._layout, shape))

    def permute(self, *axes: int | Sequence[int]) -> Tensor:
        """A view with its axes in the given order."""
        return self._with_layout(views.permuted(self._layout, axes))

    def expand(self, *shape: int | Sequence[int]) -> Tensor:
        """A view of this tensor broadcast with `shape`."""
        return self._with_layout(views.expanded(self._layout, shape))

    def read_only(self) -> Tensor:
        """A view that no command may write to."""
        return Tensor(self._storage, self._layout, self.offset, False)

    def copy(self, device: str | None = None) -> Tensor:
        """A row-major copy, on this tensor's device unless another is named."""
        target = self.device if device is None else as_device(device)
        if recorder := recording.current():
            return cast("Tensor", recorder.copy(self, target))
        result = Tensor.allocate(Layout.dense(self.shape, self.dtype), target)
        if target == self.device == "cpu":
            np.copyto(raw_array(result), raw_array(self))
        elif target == self.device and not self.is_contiguous:
            driver_of(target).rearrange(result, self)
        elif self.size:
            if self.device not in ("cpu", target):
                driver_of(self.device).synchronize(self.device)
            source, gpu = self.contiguous(), self.device if target == "cpu" else target
            driver_of(gpu).copy(result.address, source.address, self.nbytes, gpu)
        return result

    def contiguous(self) -> Tensor:
        """This tensor if it is row-major, or else a copy that is."""
        return self if self.is_contiguous else self.copy()

    def to(self, device: str) -> Tensor:
        """This tensor if it is on `device`, or else a copy that is."""
        return self if as_device(device) == self.device else self.copy(device)

    def numpy(self) -> Array:
        """A NumPy array that shares this tensor's memory, which must be the CPU's."""
        if self.device != "cpu":
            raise DeviceError(f"NumPy cannot reach a tensor on {self.device}: call to('cpu') first")
        owner = self._export("NumPy")
        return host_array(self._address, self._layout, writable=self._writable, owner=owner)

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return self._elements().tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"expected a single element, found shape {format_shape(self.shape)}")
        return self._elements().item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else str(self)

    def __index__(self) -> int:
        if self.shape or self.dtype not in INTEGERS:
            raise DTypeError(
                f"only an integer of rank 0 can be an index, found {self._layout.spec}"
            )
        return int(self.item())

    def __contains__(self, value: object) -> bool:
        found: object = self == value
        return isinstance(found, Tensor) and bool(found.to("cpu").numpy().any())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self.numpy()
        if copy is False and dtype is not None and np.dtype(dtype) != array.dtype:
            raise OperandError(
                f"converting a tensor of {self.dtype} to {np.dtype(dtype)} needs a copy, "
                "which copy=False forbids"
            )
        return np.array(array, dtype, copy=copy)

    @property
    def __array_priority__(self) -> float:
        """Makes NumPy leave `array + tensor` to a tensor whose gradient is being recorded."""
        recorder = recording.current()
        return math.inf if recorder and recorder.follows(self) else -math.inf

    def __array_function__(
        self, function: Any, types: Any, positional: Sequence[Any], named: dict[str, Any]
    ) -> Any:
        """Gives NumPy's functions arrays. Otherwise `np.sum` would call this tensor's `sum`."""
        if not all(issubclass(each, Tensor | np.ndarray) for each in types):
            return NotImplemented
        if function not in (np.shape, np.ndim, np.size):  # these work on any device
            positional = [_for_numpy(value) for value in positional]
            named = {name: _for_numpy(value) for name, value in named.items()}
        return _EMPTY.__array_function__(function, (np.ndarray,), tuple(positional), named)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.device
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            # The array API asks every producer for a way to the CPU, and for no other move.
            if tuple(dl_device) != dlpack.device_code("cpu") or copy is False:
                raise dlpack.ExchangeError(f"the tensor is on {device}: move it with to() first")
            device, copy = "cpu", True
        exported = self._export("DLPack")
        source = self.copy(device) if copy else self
        owner: object = source if copy else exported
        if device != "cpu":
            if stream != -1:  # -1 asks for no synchronisation
                driver_of(device).synchronize(device)
            owner = owner, driver_of(device).lend(source, device)
        versioned = max_version is not None and max_version[0] >= 1
        return dlpack.export(source, owner, versioned=versioned, copied=bool(copy))

    def __reduce__(self) -> tuple[Any, ...]:
        self._export("a pickle")
        return _unpickle, (raw_array(self.to("cpu")), self.dtype, self.device)

    @deferred("inspection.notebook.tensor_html")
    def _repr_html_(self) -> Any: ...

    def __repr__(self) -> str:
        prefix = "nnc.tensor("
        values = np.array2string(self._elements(), separator=", ", prefix=prefix)
        details = f"shape={self.shape}, dtype={self.dtype!r}"
        if not self.is_contiguous:
            details += f", strides={self.strides}"
        if self.device != "cpu":
            details += f", device={self.device!r}"
        return f"{prefix}{values}, {details})"

    def _export(self, receiver: str) -> Export:
        if recorder := recording.current():
            recorder.before_export(self, receiver)
        return Export(self._storage.root)

    def _elements(self) -> Array:
        """The elements on the CPU, for a caller that only reads them, and at once."""
        if recorder := recording.current():
            recorder.before_read(self)
            with recording.using(None):
                return self._elements()
        return self.to("cpu").numpy()

    def _with_layout(self, layout: Layout, start: int = 0) -> Tensor:
        offset = (self._address - self._storage.address) // layout.dtype.itemsize
        return Tensor(self._storage, layout, offset + start, self._writable)


@functools.lru_cache(maxsize=4096)
def allocator(layout: Layout, device: str, recycles: bool = False) -> Callable[[], Tensor]:
    """Returns a function that does `Tensor.allocate`, with all that it can worked out before.

    Eager results set `recycles`, since more of their sizes will follow. Memory that weights had
    should rather go back to the system.
    """
    nbytes = layout.nbytes
    if device == "cpu" and nbytes < LARGE_BYTES:
        # In Python, making a small tensor would take longer than running a command on it.
        signature = _signature(layout, device, True)
        return functools.partial(
            calls.new_tensor, Tensor, Storage, layout, signature, nbytes, ALIGNMENT
        )
    if device == "cpu" and recycles:
        return lambda: Tensor(Storage.recycled(nbytes), layout, 0, True)
    return lambda: Tensor(Storage.allocate(nbytes, device), layout, 0, True)


def _for_numpy(value: object) -> object:
    return np.asarray(value) if isinstance(value, Tensor) else value


def raw_array(tensor: Tensor) -> Array:
    """Views a CPU tensor as an array for copying. bfloat16 poses as float16, which NumPy has."""
    carrier = DType.FLOAT16 if tensor.dtype is DType.BFLOAT16 else tensor.dtype
    layout = tensor.layout._replace(dtype=carrier)
    return host_array(tensor.address, layout, writable=tensor.writable, owner=tensor)


@functools.lru_cache(maxsize=4096)
def _signature(layout: Layout, device: str, writable: bool) -> str:
    """Returns a tensor's part of `cmd_exec`'s cache key: a string, since that caches its hash."""
    return f"{layout.shape}{layout.strides}{layout.dtype} {device} {writable}"


@functools.lru_cache(maxsize=1024)  # uncached, this is most of the cost of passing a NumPy array
def _span(layout: Layout) -> tuple[int, int, int]:
    """Measures the smallest storage that holds `layout`.

    Returns the first element's offset in it, then in bytes its start relative to that element,
    and its size.
    """
    shapes.checked(layout.shape)
    (low, high), itemsize = layout.extent, layout.dtype.itemsize
    return -low, low * itemsize, (high - low) * itemsize


def _unpickle(bits: Array, dtype: DType, device: str) -> Tensor:
    result = Tensor.allocate(Layout.dense(bits.shape, dtype), "cpu")
    np.copyto(raw_array(result), bits)
    return result.to(device)

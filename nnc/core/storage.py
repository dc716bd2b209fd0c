"""The blocks of memory that tensors are views of."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np

from nnc.core.devices import driver_of
from nnc.core.dtypes import Array
from nnc.core.errors import OutOfMemoryError
from nnc.core.layout import Layout
from nnc.native import calls

# A cache line, and the widest vector.
ALIGNMENT = 64
# Large blocks are page-aligned to avoid 4K aliasing. With malloc, each starts a little further into
# its page than the last. A loop's loads then wait for its earlier stores to the same low address
# bits, which can halve its speed.
_PAGE_BYTES, LARGE_BYTES = 4096, 128 << 10
address_of: Callable[[Array], int] = calls.address_of


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Storage:
    """`nbytes` bytes at `address`, which stay valid while `owner` lives."""

    __slots__ = ("__weakref__", "address", "device", "nbytes", "owner")

    def __init__(self, address: int, nbytes: int, device: str, owner: object) -> None:
        self.address = address
        self.nbytes = nbytes
        self.device = device
        self.owner = owner

    @property
    def root(self) -> Storage:
        """The storage that this one is an alias of, or else itself."""
        return self

    @property
    def is_shared(self) -> bool:
        """Whether NumPy or another library can reach this memory."""
        return Export in map(type, weakref.getweakrefs(self))

    @staticmethod
    def allocate(nbytes: int, device: str) -> Storage:
        if device != "cpu":
            address, owner = driver_of(device).allocate(nbytes, device)
            return Storage(address, nbytes, device, owner)
        alignment = ALIGNMENT if nbytes < LARGE_BYTES else _PAGE_BYTES
        try:
            block = np.empty(nbytes + alignment, np.uint8)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes on {device}") from None
        return Storage(-(-address_of(block) // alignment) * alignment, nbytes, device, block)

    @staticmethod
    def recycled(nbytes: int) -> Storage:
        """A large block on the CPU, from the cache in native/runtime/blocks.c."""
        try:
            address, block = calls.take_block(nbytes)
        except MemoryError:
            raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes on cpu") from None
        return Storage(address, nbytes, "cpu", block)


class Borrowed(Storage):
    """Memory that belongs to NumPy or another library."""

    __slots__ = ()

    @property
    def is_shared(self) -> bool:
        return True


class Alias(Storage):
    """A part of another storage, under an identity of its own. A tape tells arguments apart so."""

    __slots__ = ()
    owner: Storage

    @property
    def root(self) -> Storage:
        return self.owner.root

    @property
    def is_shared(self) -> bool:
        return self.owner.is_shared


class Immutable(Storage):
    """Memory that nothing writes to, so that a trace may take its contents for constants."""

    __slots__ = ()


class Derived(Storage):
    """Holds what an expression has computed from a trainable parameter, outside any tape."""

    __slots__ = ()


class Export(weakref.ref[Storage]):
    """Keeps a storage alive for another library.

    It is also a weak reference, so the storage can find its live exports without keeping a list.
    """

    __slots__ = ("_storage",)

    def __init__(self, storage: Storage) -> None:
        self._storage = storage


def host_array(address: int, layout: Layout, *, writable: bool, owner: object = None) -> Array:
    """Wraps host memory in a NumPy array that keeps `owner` alive."""
    itemsize = layout.dtype.itemsize
    interface = {
        "version": 3,
        "data": (address or ALIGNMENT, not writable),  # NumPy refuses null, even when empty
        "shape": layout.shape,
        "strides": tuple(stride * itemsize for stride in layout.strides),
        "typestr": f"=u{itemsize}",
    }
    exporter = SimpleNamespace(__array_interface__=interface, owner=owner)
    return np.asarray(exporter).view(layout.dtype.numpy)

"""The blocks of memory that tensors are views of."""

from __future__ import annotations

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
_PAGE_BYTES, _LARGE_BYTES = 4096, 128 << 10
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

    @staticmethod
    def allocate(nbytes: int, device: str) -> Storage:
        if device != "cpu":
            address, owner = driver_of(device).allocate(nbytes, device)
            return Storage(address, nbytes, device, owner)
        alignment = ALIGNMENT if nbytes < _LARGE_BYTES else _PAGE_BYTES
        try:
            block = np.empty(nbytes + alignment, np.uint8)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes on {device}") from None
        return Storage(-(-address_of(block) // alignment) * alignment, nbytes, device, block)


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

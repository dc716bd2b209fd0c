"""The blocks of memory that tensors are views of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nnc.core.devices import driver_of
from nnc.core.dtypes import Array
from nnc.core.errors import OutOfMemoryError
from nnc.core.layout import Layout
from nnc.native import calls

# A cache line, and the widest vector.
ALIGNMENT = 64
# Left to malloc, each large block starts a little further into its page than the last. A loop's
# loads then wait for its stores to the same low address bits, which can halve its speed.
_PAGE_BYTES, _LARGE_BYTES = 4096, 128 << 10
address_of: Callable[[Array], int] = calls.address_of


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Storage:
    """`nbytes` bytes at `address`, which stay valid while `owner` lives."""

    __slots__ = ("address", "device", "nbytes", "owner")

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
    """Host memory as a NumPy array that keeps `owner` alive."""
    itemsize = layout.dtype.itemsize
    interface = {
        "version": 3,
        "data": (address or ALIGNMENT, not writable),  # NumPy refuses null, even when empty
        "shape": layout.shape,
        "strides": tuple(stride * itemsize for stride in layout.strides),
        "typestr": f"=u{itemsize}",
    }
    return np.asarray(_Exporter(interface, owner)).view(layout.dtype.numpy)


class _Exporter:
    __slots__ = ("__array_interface__", "owner")

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner

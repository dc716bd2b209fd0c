"""Host memory for weights, which is quick to fill and goes back to the system when it is freed.

With malloc, a weight of a few megabytes gets small pages, whose faults take longer than reading the
weight from a file. Its memory may also stay with the process for good. So the weights that are made
together share one mapping of huge pages, and each gives up its own pages when it dies.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap

import numpy as np

from nnc.core.errors import OutOfMemoryError
from nnc.core.layout import Layout
from nnc.core.storage import Storage
from nnc.core.tensor import Tensor

# Smaller tensors come from malloc. They tend to outlive their neighbours, and would each keep a
# huge page from being freed whole.
_SMALLEST_BYTES = 64 << 10
# The system refuses a mapping that is far larger than its memory, however little of it is used.
_LARGEST_MAPPING_BYTES = 256 << 20


class Slab:
    """A bump allocator for one thread. `expected_bytes` only decides how much is mapped at once."""

    def __init__(self, expected_bytes: int, device: str = "cpu") -> None:
        self._expected, self._device = expected_bytes, device
        self._mapping: mmap.mmap | None = None
        self._used = 0

    def allocate(self, layout: Layout) -> Tensor:
        """Uninitialised memory for a dense layout."""
        if self._device != "cpu" or layout.nbytes < _SMALLEST_BYTES:
            return Tensor.allocate(layout, self._device)
        nbytes = -(-layout.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        if self._mapping is None or self._used + nbytes > len(self._mapping):
            self._mapping = _map(max(nbytes, min(self._expected, _LARGEST_MAPPING_BYTES)))
            self._used = 0
        start = self._used
        self._used += nbytes
        self._expected -= layout.nbytes
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping, start))
        # The cycle collector cannot see into an array. It would otherwise free the pages while the
        # finalisers of other garbage can still read them.
        owner = np.array(_Pages(self._mapping, start, nbytes), object)
        return Tensor(Storage(address, layout.nbytes, "cpu", owner), layout, 0, True)


class _Pages:
    """Keeps a mapping alive, and frees one range of it on dying."""

    # A finaliser written in Python would swallow a Ctrl-C that arrives while it runs. This one is a
    # native callable in a slot.
    __slots__ = ("__del__",)

    def __init__(self, mapping: mmap.mmap, start: int, nbytes: int) -> None:
        self.__del__ = functools.partial(mapping.madvise, mmap.MADV_DONTNEED, start, nbytes)


def _map(nbytes: int) -> mmap.mmap:
    try:
        mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes on cpu") from None
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def trim_heap() -> None:
    """Has glibc's malloc return its free pages. Other allocators do that unasked."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)

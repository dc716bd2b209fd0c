"""A caching allocator for device memory, as the `Driver` of nnc.core.devices.

cudaMalloc and cudaFree wait for the whole GPU, so freed blocks are kept and handed out again.
Reusing one at once is safe: a call without a stream has finished when it returns, and a stream
keeps the operands of its queued work alive. Other libraries may release a block while their own
streams still use it. So a block that was lent to one is reused only after a wait for the device.
"""

from __future__ import annotations

import contextlib
import gc
from collections import defaultdict
from typing import Any

from nnc.backends.axes import ceil_div
from nnc.backends.cuda import installation, runtime
from nnc.commands.communication import data_transfer
from nnc.commands.framework.base import Command
from nnc.core.devices import index_of
from nnc.core.errors import OutOfMemoryError
from nnc.native import ffi, lib

# Addresses of free blocks, by device and size. There is no lock, since finalisers append at any
# moment, and operations on lists are atomic.
_free_blocks: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
# By device, the owners of memory that other libraries have let go of since the last wait.
_returned: defaultdict[str, list[object]] = defaultdict(list)


class _Lease:
    """Appends a value to a list when it is garbage collected."""

    __slots__ = ("returns_to", "value")

    def __init__(self, value: object, returns_to: list[Any]) -> None:
        self.value = value
        self.returns_to = returns_to

    def __del__(self) -> None:
        self.returns_to.append(self.value)


def size_class(nbytes: int) -> int:
    """Round up by at most an eighth, or 512 bytes, so that similar sizes share their blocks."""
    step = max(1 << max(nbytes.bit_length() - 4, 0), 512)
    return max(ceil_div(nbytes, step), 1) * step


def device_count() -> int:
    return len(installation.gpus())


def allocate(nbytes: int, device: str) -> tuple[int, object]:
    index, size = index_of(device), size_class(nbytes)
    free = _free_blocks[index, size]
    if not free and _returned[device]:
        synchronize(device)
    try:
        address = free.pop()
    except IndexError:
        address = _malloc(index, size) or _malloc_after_cleanup(index, size)
    if not address:
        raise OutOfMemoryError(
            f"cannot allocate {nbytes:,} bytes on {device}: free tensors or use a smaller batch"
        )
    return address, _Lease(address, free)


def lend(owner: object, device: str) -> object:
    # The release only records the owner. Waiting for the device at that moment would stall the
    # other library, and spoil any CUDA graph that it is capturing.
    return _Lease(owner, _returned[device])


def _malloc(index: int, size: int) -> int:
    """Return the address of a new block, or 0 if the memory is full."""
    address = ffi.new("uintptr_t *")
    status = runtime.api().allocate(index, size, address)
    if status != lib.NNC_NO_MEMORY:
        runtime.check(status)
    return int(address[0])


def _malloc_after_cleanup(index: int, size: int) -> int:
    gc.collect()  # graphs are cycles, and may be all that holds on to a plan's memory
    release_cache()
    return _malloc(index, size)


def release_cache() -> None:
    for device, returned in list(_returned.items()):
        if returned:
            synchronize(device)
    for (index, _), free in list(_free_blocks.items()):
        with contextlib.suppress(IndexError):  # another thread took the last one
            while free:
                runtime.api().release(index, free.pop())


def copy(target: int, source: int, nbytes: int, device: str) -> None:
    runtime.check(runtime.api().copy(index_of(device), target, source, nbytes))


def rearrange(target: Any, source: Any) -> None:
    Command.executor(data_transfer(), [source], [target])


def synchronize(device: str) -> None:
    # Only blocks that were returned before the wait began are sure to be unused when it ends.
    returned, settled = _returned[device], []
    with contextlib.suppress(IndexError):  # another thread took the last one
        while returned:
            settled.append(returned.pop())
    runtime.check(runtime.api().synchronize(index_of(device)))
    settled.clear()

"""Device memory, as the `Driver` of nnc.core.devices.

Allocating and freeing wait for the whole GPU, so freed blocks are kept and handed out again. That
is safe at once, since a call without a stream has finished when it returns, and a stream holds on
to what its queued work uses. Other libraries do not: they may let go of a block while their own
streams still use it. So a block that was lent to one waits for the device before it is reused.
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

# Addresses by device and size. No lock: finalisers add to it at any moment, and lists are atomic.
_spare: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
# By device, the owners of memory that other libraries have let go of since the last wait.
_returned: defaultdict[str, list[object]] = defaultdict(list)


class _Lease:
    __slots__ = ("address", "spare")

    def __init__(self, address: int, spare: list[int]) -> None:
        self.address = address
        self.spare = spare

    def __del__(self) -> None:
        self.spare.append(self.address)


class _Loan:
    __slots__ = ("owner", "returned")

    def __init__(self, owner: object, returned: list[object]) -> None:
        self.owner = owner
        self.returned = returned

    def __del__(self) -> None:
        # Waiting here would stall the other library, and spoil any CUDA graph that it is capturing.
        self.returned.append(self.owner)


def size_class(nbytes: int) -> int:
    """At most an eighth more than asked for, so that similar sizes share their blocks."""
    step = max(1 << max(nbytes.bit_length() - 4, 0), 512)
    return max(ceil_div(nbytes, step), 1) * step


def device_count() -> int:
    return len(installation.gpus())


def allocate(nbytes: int, device: str) -> tuple[int, object]:
    index, size = index_of(device), size_class(nbytes)
    spare = _spare[index, size]
    if not spare and _returned[device]:
        synchronize(device)
    try:
        address = spare.pop()
    except IndexError:
        address = _fresh(index, size) or _fresh_after_tidying(index, size)
    if not address:
        raise OutOfMemoryError(
            f"cannot allocate {nbytes:,} bytes on {device}: free tensors or use a smaller batch"
        )
    return address, _Lease(address, spare)


def lend(owner: object, device: str) -> object:
    return _Loan(owner, _returned[device])


def _fresh(index: int, size: int) -> int:
    """0 if the memory is full."""
    address = ffi.new("uintptr_t *")
    status = runtime.api().allocate(index, size, address)
    if status != lib.NNC_NO_MEMORY:
        runtime.check(status)
    return int(address[0])


def _fresh_after_tidying(index: int, size: int) -> int:
    gc.collect()  # graphs are cycles, and may be all that holds on to a plan's memory
    release_cache()
    return _fresh(index, size)


def release_cache() -> None:
    for device, returned in list(_returned.items()):
        if returned:
            synchronize(device)
    for (index, _), spare in list(_spare.items()):
        while spare:
            try:
                address = spare.pop()
            except IndexError:  # another thread took it
                break
            runtime.api().release(index, address)


def copy(target: int, source: int, nbytes: int, device: str) -> None:
    runtime.check(runtime.api().copy(index_of(device), target, source, nbytes))


def rearrange(target: Any, source: Any) -> None:
    Command.executor(data_transfer(), [source], [target])


def synchronize(device: str) -> None:
    # Only what came back before the wait began is sure to be unused when it ends.
    returned, settled = _returned[device], []
    with contextlib.suppress(IndexError):  # another thread took the last one
        while returned:
            settled.append(returned.pop())
    runtime.check(runtime.api().synchronize(index_of(device)))
    settled.clear()

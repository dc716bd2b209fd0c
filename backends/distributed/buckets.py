"""Gradient bucketing, which overlaps the all-reduce of gradients with the backward pass.

As in PyTorch's DistributedDataParallel, the gradients of each dtype lie end to end in one buffer,
which is cut into buckets. A bucket's all-reduce starts once all of its gradients have been written.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from nnc.backends.distributed.mpi import MpiGroup, chunks
from nnc.core.creation import empty
from nnc.core.devices import driver_of
from nnc.core.dtypes import Array, DType
from nnc.core.layout import Layout
from nnc.core.storage import address_of, aligned
from nnc.core.tensor import Tensor

if TYPE_CHECKING:
    from mpi4py import MPI

# MPI makes progress only while it is polled, so a thread polls this often during the backward pass.
_POLL_SECONDS = 0.002
# The most all-reduces in progress. Each takes a buffer, and on one host 12 at once took three times
# as long as in turn. The second keeps the network busy while the first waits for the next poll.
_IN_FLIGHT = 2


class _Bucket(NamedTuple):
    last: int
    """The position of the last gradient that it holds a part of."""
    host: Array
    address: int
    """On the device."""


class Buckets:
    """The gradient buffers of one plan, and the state of their all-reduces within a step."""

    current: ClassVar[Buckets | None] = None
    """The buckets of the step in progress, where its program's callbacks find them."""

    def __init__(self, group: MpiGroup, layouts: Sequence[Layout], device: str) -> None:
        self._group, self._device = group, device
        self._buckets: list[_Bucket] = []
        self.gradients: dict[int, Tensor] = {}
        """Dense tensors on the device, by position. They keep the buckets' memory alive."""
        for dtype in dict.fromkeys(layout.dtype for layout in layouts):
            self._lay_out({i: each for i, each in enumerate(layouts) if each.dtype is dtype}, dtype)
        self._buckets.sort(key=lambda bucket: bucket.last)
        self._filled: set[int] = set()
        self._full = self._started = 0
        """The number of buckets that are full, and of those whose all-reduce has started."""
        self._in_flight: list[MPI.Request] = []
        self._lock = threading.Lock()
        self._should_stop = threading.Event()
        self._poller: threading.Thread | None = None

    @contextlib.contextmanager
    def step(self, is_idle: bool) -> Iterator[None]:
        """Wraps a step. If it fails on any rank it fails on all, and leaves no sum half done."""
        Buckets.current, self._filled = self, set()
        self._full = self._started = 0
        self._group.is_idle = is_idle
        try:
            with self._group.propagating_errors():
                yield
        finally:
            Buckets.current, self._group.is_idle = None, False
            self._drain()

    def fill(self, position: int) -> None:
        """Marks a gradient as written, and starts to all-reduce the buckets that it completes."""
        self._filled.add(position)
        unfilled = next(i for i in itertools.count() if i not in self._filled)
        for bucket in self._buckets[self._full :]:
            if bucket.last >= unfilled:
                break
            if self._group.is_idle:
                bucket.host[...] = 0
            else:
                self._copy(address_of(bucket.host), bucket.address, bucket.host.nbytes)
            self._full += 1
        self._advance()
        if not self._poller and self._group.has_threads and 0 < self._full < len(self._buckets):
            self._should_stop.clear()
            self._poller = threading.Thread(target=self._poll, daemon=True)
            self._poller.start()

    def finish(self) -> None:
        """Waits until every rank has come this far, and the gradients hold their sums."""
        self._stop_polling()
        self._group.checked_barrier("the end of a backward pass")
        self._drain()
        for bucket in self._buckets:
            self._copy(bucket.address, address_of(bucket.host), bucket.host.nbytes)

    def _lay_out(self, layouts: dict[int, Layout], dtype: DType) -> None:
        sizes = (aligned(layout.nbytes) // dtype.itemsize for layout in layouts.values())
        starts = [0, *itertools.accumulate(sizes)]
        memory = empty((starts[-1],), dtype, self._device)
        host = memory if self._device == "cpu" else empty((starts[-1],), dtype)
        host.numpy()[...] = 0
        self._copy(memory.address, host.address, host.layout.nbytes)
        for (position, layout), start in zip(layouts.items(), starts, strict=False):
            self.gradients[position] = memory.view(layout.shape, start, layout.strides)
        end = 0
        for chunk in chunks(host.numpy()):
            address, end = memory.address + end * dtype.itemsize, end + chunk.size
            last = max(position for position, at in zip(layouts, starts, strict=False) if at < end)
            self._buckets.append(_Bucket(last, chunk, address))

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        if self._device != "cpu":
            driver_of(self._device).copy(target, source, nbytes, self._device)

    def _advance(self) -> None:
        """Polls MPI, and starts the next full buckets as it finishes others."""
        with self._lock:
            self._in_flight = [request for request in self._in_flight if not request.Test()]
            while len(self._in_flight) < _IN_FLIGHT and self._started < self._full:
                self._in_flight.append(
                    self._group.start_all_reduce(self._buckets[self._started].host)
                )
                self._started += 1

    def _poll(self) -> None:
        while not self._should_stop.wait(_POLL_SECONDS):
            self._advance()

    def _stop_polling(self) -> None:
        if self._poller:
            self._should_stop.set()
            self._poller.join()
            self._poller = None

    def _drain(self) -> None:
        self._stop_polling()
        self._full = len(self._buckets)
        self._advance()
        while self._in_flight:
            self._group.wait(self._in_flight[0])
            self._advance()

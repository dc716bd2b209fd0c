"""One step's exchange between ranks, which goes on while the backward pass computes."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from nnc.backends.distributed.mpi import MpiGroup, pieces
from nnc.core.creation import empty
from nnc.core.devices import driver_of
from nnc.core.dtypes import Array, DType
from nnc.core.layout import Layout
from nnc.core.storage import address_of, aligned
from nnc.core.tensor import Tensor

if TYPE_CHECKING:
    from mpi4py import MPI

# MPI only moves data while it is asked, so a thread asks this often during the backward pass.
_NUDGE_SECONDS = 0.002
# Sums that MPI works on at once. Each takes a buffer, and 12 at once took three times as long as
# in turn, on one host. The second keeps a link busy while the first waits to be nudged.
_IN_FLIGHT = 2


class _Bucket(NamedTuple):
    last: int
    """The last slot that it holds a part of."""
    host: Array
    address: int
    """On the device."""


class Buckets:
    """Slots that lie end to end, cut into messages that are summed as soon as they are full."""

    current: ClassVar[Buckets | None] = None
    """Those of the step in progress, for its program to find."""

    def __init__(self, job: MpiGroup, layouts: Sequence[Layout], device: str) -> None:
        self._job, self._device = job, device
        self._buckets: list[_Bucket] = []
        self._memory: list[Tensor] = []
        self.slots: dict[int, Tensor] = {}
        """Dense tensors on the device, by position."""
        for dtype in dict.fromkeys(layout.dtype for layout in layouts):
            self._lay_out({i: each for i, each in enumerate(layouts) if each.dtype is dtype}, dtype)
        self._buckets.sort(key=lambda bucket: bucket.last)
        self._filled: set[int] = set()
        self._full = self._started = 0
        """How many buckets are ready to be summed, and how many of those MPI has been given."""
        self._in_flight: list[MPI.Request] = []
        self._turn = threading.Lock()
        self._is_over = threading.Event()
        self._nudger: threading.Thread | None = None

    @contextlib.contextmanager
    def step(self, is_idle: bool) -> Iterator[None]:
        """If the step fails on any rank it fails on all, and leaves no sum half done."""
        Buckets.current, self._filled = self, set()
        self._full = self._started = 0
        self._job.is_idle = is_idle
        try:
            with self._job.propagating_errors():
                yield
        finally:
            Buckets.current, self._job.is_idle = None, False
            self._sum_the_rest()

    def fill(self, position: int) -> None:
        """Note that a slot has been written."""
        self._filled.add(position)
        unfilled = next(i for i in itertools.count() if i not in self._filled)
        for bucket in self._buckets[self._full :]:
            if bucket.last >= unfilled:
                break
            if self._job.is_idle:
                bucket.host[...] = 0
            else:
                self._copy(address_of(bucket.host), bucket.address, bucket.host.nbytes)
            self._full += 1
        self._advance()
        if not self._nudger and self._job.has_threads and 0 < self._full < len(self._buckets):
            self._is_over.clear()
            self._nudger = threading.Thread(target=self._nudge, daemon=True)
            self._nudger.start()

    def finish(self) -> None:
        """Once this returns, every rank has come this far, and the slots hold their sums."""
        self._stop_nudging()
        self._job.checked_barrier("the end of a backward pass")
        self._sum_the_rest()
        for bucket in self._buckets:
            self._copy(bucket.address, address_of(bucket.host), bucket.host.nbytes)

    def _lay_out(self, layouts: dict[int, Layout], dtype: DType) -> None:
        sizes = (aligned(layout.nbytes) // dtype.itemsize for layout in layouts.values())
        starts = [0, *itertools.accumulate(sizes)]
        memory = empty((starts[-1],), dtype, self._device)
        host = memory if self._device == "cpu" else empty((starts[-1],), dtype)
        self._memory += [memory, host]
        host.numpy()[...] = 0
        self._copy(memory.address, host.address, host.layout.nbytes)
        for (position, layout), start in zip(layouts.items(), starts, strict=False):
            self.slots[position] = memory.view(layout.shape, start, layout.strides)
        end = 0
        for piece in pieces(host.numpy()):
            address, end = memory.address + end * dtype.itemsize, end + piece.size
            last = max(position for position, at in zip(layouts, starts, strict=False) if at < end)
            self._buckets.append(_Bucket(last, piece, address))

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        if self._device != "cpu":
            driver_of(self._device).copy(target, source, nbytes, self._device)

    def _advance(self) -> None:
        """Lets MPI work, and gives it the next full buckets as it finishes others."""
        with self._turn:
            self._in_flight = [request for request in self._in_flight if not request.Test()]
            while len(self._in_flight) < _IN_FLIGHT and self._started < self._full:
                self._in_flight.append(self._job.start_sum(self._buckets[self._started].host))
                self._started += 1

    def _nudge(self) -> None:
        while not self._is_over.wait(_NUDGE_SECONDS):
            self._advance()

    def _stop_nudging(self) -> None:
        if self._nudger:
            self._is_over.set()
            self._nudger.join()
            self._nudger = None

    def _sum_the_rest(self) -> None:
        self._stop_nudging()
        self._full = len(self._buckets)
        self._advance()
        while self._in_flight:
            self._job.wait(self._in_flight[0])
            self._advance()

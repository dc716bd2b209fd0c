"""Streams and signals, for work that overlaps with the caller and with other streams."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from typing import Self

from nnc.backends.base import find_backend
from nnc.backends.queues import Event
from nnc.backends.scratch import ScratchPool
from nnc.core.devices import as_device
from nnc.core.errors import DeviceError, brief
from nnc.native import CData

# After this many calls, a stream checks which work has finished, and releases its memory.
_CALLS_PER_POLL = 16


class Signal:
    """Marks the work that a stream had been given when `Stream.signal` was called."""

    def __init__(self, event: Event) -> None:
        self.event = event

    @property
    def done(self) -> bool:
        """Whether the work before the signal has finished."""
        return self.event.is_done()

    def synchronize(self) -> None:
        """Block until that work is done."""
        self.event.synchronize()


class Stream:
    """An ordered queue on one device. Pass it as `stream=` to `cmd_exec` or `Plan.run`.

    On a GPU those then return before the work is done. A call without a stream, `to` included,
    first waits for all of the device's streams. On the CPU a stream runs everything at once.
    """

    def __init__(self, device: str = "cuda:0") -> None:
        self.device = as_device(device)
        self._queue = find_backend(None, self.device).queue(self.device, own=True)
        self._scratch = ScratchPool()
        self._lock = threading.RLock()
        # Memory that queued work uses must not be handed out again until that work is done.
        self._recent: list[object] = []
        self._held: deque[tuple[Event, list[object]]] = deque()

    def signal(self) -> Signal:
        """A signal that is done when all the work so far is."""
        with self._lock:
            event = self._queue.record()
            self._held.append((event, self._recent))
            self._recent = []
            self._release_finished()
        return Signal(event)

    def wait(self, signal: Signal) -> None:
        """Hold later work on this stream back until `signal` is done. This does not block."""
        if not isinstance(signal, Signal):
            raise DeviceError(f"expected a signal from Stream.signal(), found {brief(signal)}")
        self._queue.wait(signal.event)

    def synchronize(self) -> None:
        """Block until all the work so far is done."""
        self.signal().synchronize()
        with self._lock:
            self._release_finished()

    def submit(
        self, handle: CData, addresses: Sequence[int], scratch_bytes: int, uses: object
    ) -> int:
        """Queues a program. Its first buffer is scratch, and `uses` keeps the others alive."""
        block, needed = self._scratch.take(scratch_bytes, self.device)
        with self._lock:
            self._recent.append((block, uses))
            status = self._queue.run(handle, [block.address, *addresses[1:]])
            if len(self._recent) >= _CALLS_PER_POLL or self.device == "cpu":
                self.signal()
        self._scratch.give_back(block, needed)  # whatever takes it next runs later on this stream
        return status

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.synchronize()

    def __repr__(self) -> str:
        return f"nnc.Stream({self.device!r})"

    def __del__(self) -> None:
        # Dropping the queue waits for its work, which must come before its memory is released.
        self.__dict__.pop("_queue", None)  # not vars(): at exit, built-in names may be gone

    def _release_finished(self) -> None:
        while self._held and self._held[0][0].is_done():
            self._held.popleft()


def require_stream(stream: object, device: str) -> None:
    if not isinstance(stream, Stream):
        raise DeviceError(f"stream must be an nnc.Stream, found {brief(stream)}")
    if stream.device != device:
        raise DeviceError(f"the stream is on {stream.device}, but the work is on {device}")

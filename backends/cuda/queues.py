"""CUDA's streams and events."""

from __future__ import annotations

import functools

from nnc.backends.cuda import runtime
from nnc.backends.queues import Event, Queue
from nnc.core.devices import index_of
from nnc.native import CData, ffi


class CudaEvent(Event):
    def __init__(self, index: int, handle: CData) -> None:
        self._index = index
        self.handle = ffi.gc(handle, functools.partial(runtime.api().drop_event, index))

    def is_done(self) -> bool:
        return self._check(blocks=False)

    def synchronize(self) -> None:
        self._check(blocks=True)

    def _check(self, blocks: bool) -> bool:
        passed = ffi.new("bool *")
        runtime.check(runtime.api().check_event(self._index, self.handle, blocks, passed))
        return bool(passed[0])


class CudaQueue(Queue):
    def __init__(self, device: str, own: bool) -> None:
        api, opened = runtime.api(), ffi.new("nnc_cuda_queue **")
        self._index = index_of(device)
        runtime.check(api.open_queue(self._index, own, opened))
        self._handle = ffi.gc(opened[0], api.close_queue) if own else opened[0]
        self.run = functools.partial(api.run, self._handle)

    def record(self) -> Event:
        event = ffi.new("void **")
        runtime.check(runtime.api().record(self._handle, event))
        return CudaEvent(self._index, event[0])

    def wait(self, event: Event) -> None:
        if isinstance(event, CudaEvent):
            runtime.check(runtime.api().wait(self._handle, event.handle))


@functools.cache
def immediate_queue(device: str) -> CudaQueue:
    return CudaQueue(device, own=False)

"""CUDA's streams and events."""

from __future__ import annotations

import copy
import functools

from nnc.backends.cuda import runtime
from nnc.backends.queues import Event, Queue
from nnc.core.devices import index_of
from nnc.core.layout import Layout
from nnc.core.tensor import Tensor
from nnc.native import CData, ffi

# Up to this size, an input goes through a second buffer on the host, and its copy needs no wait.
QUEUED_UPLOAD_BYTES = 64 << 10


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

    def with_late_checks(self) -> Queue:
        twin = copy.copy(self)
        twin.run = functools.partial(runtime.api().run_with_late_checks, self._handle)
        return twin

    def upload(self, tensor: Tensor, device: str) -> Tensor:
        if tensor.device != "cpu" or not 0 < tensor.nbytes <= QUEUED_UPLOAD_BYTES:
            return tensor.to(device)
        source = tensor.contiguous()
        result = Tensor.allocate(Layout.dense(source.shape, source.dtype), device)
        status = runtime.api().upload(self._index, result.address, source.address, source.nbytes)
        runtime.check(status)
        return result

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

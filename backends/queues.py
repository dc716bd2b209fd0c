"""Queues run programs, either synchronously or in order on a stream while the caller goes on."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnc.core.tensor import Tensor
from nnc.native import CData, lib


class Queue:
    """The CPU's queue, which runs each program before it returns. A GPU's subclasses it."""

    run: Callable[[CData, Sequence[int]], int] = lib.nnc_run
    """Takes a program's handle and its addresses, and returns a status."""

    def with_late_checks(self) -> Queue:
        """Returns a queue that may report a lookup's bad index only at the end of the run.

        Its programs must have no branches, and overwrite nothing that matters after a failure.
        """
        return self

    def upload(self, tensor: Tensor, device: str) -> Tensor:
        """Returns `tensor` on the device, where it is ready for the runs that follow."""
        return tensor.to(device)

    def record(self) -> Event:
        return Event()

    def wait(self, event: Event) -> None:
        event.synchronize()


class Event:
    """A point in a queue's work."""

    def is_done(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

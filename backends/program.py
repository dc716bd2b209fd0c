"""Routines linked into an array of steps that one native call runs."""

from __future__ import annotations

import bisect
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import NamedTuple, cast

from nnc.backends.builder import Builder, Routine
from nnc.backends.queues import Queue
from nnc.backends.region import Region
from nnc.core.errors import BoundsError, DeviceError, Error, OutOfMemoryError
from nnc.core.storage import Storage
from nnc.native import CData, ffi, lib


class Placed(NamedTuple):
    """A routine, and for each of its buffers the program's buffer and a byte offset in that."""

    title: str
    routine: Routine
    places: Sequence[tuple[int, int]]


class Hazard(NamedTuple):
    """Mirrors `nnc_hazard`."""

    written: int
    other: int
    low: int
    high: int
    may_coincide: bool


class Program:
    __slots__ = ("_arrays", "_ends", "_parts", "handle")

    def __init__(
        self,
        parts: Iterable[Placed],
        hazards: Sequence[Hazard] = (),
        stoppable_parts: int | None = None,
    ) -> None:
        """Past the first `stoppable_parts`, signals wait for the end of a run."""
        self._parts = list(parts)
        self._ends: list[int] = []
        steps, operands = [], []
        for _, routine, places in self._parts:
            for step in routine.steps:
                steps.append((step.kernel, step.arguments, len(step.operands)))
                for region in step.operands:
                    buffer, offset = (-1, 0) if region is None else places[region.buffer]
                    operands.append((buffer, offset + (region.offset if region else 0)))
            self._ends.append(len(steps))
        self._arrays = (
            ffi.new("nnc_step[]", steps),
            ffi.new("nnc_operand[]", operands),
            ffi.new("nnc_hazard[]", list(hazards)),
        )
        stoppable = sum(len(part.routine.steps) for part in self._parts[:stoppable_parts])
        self.handle = ffi.new("nnc_program *", (*self._arrays, len(steps), len(hazards), stoppable))

    @staticmethod
    def of(title: str, routine: Routine, buffers: int, hazards: Sequence[Hazard] = ()) -> Program:
        """One routine over its own buffers."""
        return Program([Placed(title, routine, [(i, 0) for i in range(buffers)])], hazards)

    @property
    def parts(self) -> Sequence[Placed]:
        return self._parts

    def run(self, addresses: Sequence[int], queue: Queue) -> None:
        if status := queue.run(self.handle, addresses):
            raise self.failure(status)

    def failure(self, status: int) -> BaseException:
        """The exception for what this thread's last run returned."""
        error = vars(_raised).pop("error") if status == lib.NNC_RAISED else last_error(status)
        step = lib.nnc_last_fault().step
        if isinstance(error, Exception) and step >= 0:
            title = self._parts[bisect.bisect_right(self._ends, step)].title
            if isinstance(error, Error):
                error.within(title)
            else:
                error.add_note(f"in {title}")
        return cast(BaseException, error)


def last_error(status: int) -> Error:
    """What native code has left in this thread's fault."""
    kind = {lib.NNC_BAD_INDEX: BoundsError, lib.NNC_NO_MEMORY: OutOfMemoryError}.get(
        status, DeviceError
    )
    error: Error = kind(ffi.string(lib.nnc_last_fault().message).decode(errors="replace"))
    return error


class ScratchPool:
    """Blocks of working memory, kept between runs since fresh pages are slow to touch.

    Each run in progress holds a block of its own. One that fails simply never returns it.
    """

    def __init__(self, largest_kept: float = float("inf")) -> None:
        self._largest_kept = largest_kept
        self._spare: dict[str, list[Storage]] = {}

    def take(self, nbytes: int, device: str) -> Storage:
        try:
            block = self._spare[device].pop()
        except LookupError:
            return Storage.allocate(nbytes, device)
        return block if block.nbytes >= nbytes else Storage.allocate(nbytes, device)

    def give_back(self, block: Storage) -> None:
        if block.nbytes <= self._largest_kept:
            self._spare.setdefault(block.device, []).append(block)


def emit_python(
    builder: Builder, function: Callable[[list[int]], None], operands: Sequence[Region]
) -> None:
    """Add steps that call `function` with the address of each operand."""
    width = lib.NNC_MAX_OPERANDS
    collected = threading.local()
    # A step has room for only so many operands, so earlier steps note down the rest.
    for first in range(0, len(operands), width):

        def step(addresses: CData, first: int = first) -> None:
            count = min(width, len(operands) - first)
            earlier = collected.addresses if first else []
            collected.addresses = earlier + list(ffi.cast("uintptr_t *", addresses)[0:count])
            if first + count == len(operands):
                function(collected.addresses)

        kernel = lib.nnc_call_python
        builder.emit(kernel, ffi.new_handle(step), *operands[first : first + width])


_raised = threading.local()


def _keep_exception(kind: type, error: BaseException, traceback: TracebackType | None) -> None:
    _raised.error = error.with_traceback(traceback)


def nnc_call_python(handle: CData, operands: CData) -> int:
    if handle:
        ffi.from_handle(handle)(operands)
    return int(lib.NNC_OK)


ffi.def_extern(error=lib.NNC_RAISED, onerror=_keep_exception)(nnc_call_python)
lib.nnc_watch_signals(threading.main_thread().ident)
os.register_at_fork(after_in_child=lambda: lib.nnc_watch_signals(threading.get_ident()))

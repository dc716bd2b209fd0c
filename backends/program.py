"""Subprograms linked into an array of steps that one native call runs."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nnc.backends import callbacks
from nnc.backends.builder import Subprogram
from nnc.backends.queues import Queue
from nnc.core.errors import BoundsError, DeviceError, Error, OutOfMemoryError
from nnc.native import ffi, lib


class LinkedSubprogram(NamedTuple):
    """A subprogram whose buffers are each bound to a buffer of the program and a byte offset."""

    title: str
    subprogram: Subprogram
    bindings: Sequence[tuple[int, int]]


class Hazards(NamedTuple):
    """The address ranges that a run first checks for overlap. Mirrors `nnc_hazards`."""

    outputs: Sequence[dict[str, int]] = ()
    inputs: Sequence[dict[str, int]] = ()
    in_place: Sequence[int] = ()


NO_HAZARDS = Hazards()
_ERROR_CLASSES = {lib.NNC_BAD_INDEX: BoundsError, lib.NNC_NO_MEMORY: OutOfMemoryError}


class Program:
    __slots__ = ("_arrays", "handle", "parts")

    def __init__(
        self,
        parts: Iterable[LinkedSubprogram],
        hazards: Hazards = NO_HAZARDS,
        stoppable_parts: int | None = None,
    ) -> None:
        """A signal such as Ctrl-C can interrupt a run only in its first `stoppable_parts`."""
        self.parts = list(parts)
        steps, operands = [], []
        for _, subprogram, bindings in self.parts:
            for step in subprogram.steps:
                steps.append((step.kernel, step.arguments, len(step.operands)))
                for region in step.operands:
                    buffer, offset = (-1, 0) if region is None else bindings[region.buffer]
                    operands.append((buffer, offset + (region.offset if region else 0)))
        self._arrays = (
            ffi.new("nnc_step[]", steps),
            ffi.new("nnc_operand[]", operands),
            ffi.new("nnc_extent[]", hazards.outputs),
            ffi.new("nnc_extent[]", hazards.inputs),
            ffi.new("int64_t[]", hazards.in_place),
        )
        checks = (*self._arrays[2:], len(hazards.outputs), len(hazards.inputs))
        stoppable = sum(len(part.subprogram.steps) for part in self.parts[:stoppable_parts])
        self.handle = ffi.new("nnc_program *", (*self._arrays[:2], checks, len(steps), stoppable))

    @staticmethod
    def of(
        title: str, subprogram: Subprogram, buffers: int, hazards: Hazards = NO_HAZARDS
    ) -> Program:
        """Links a single subprogram, whose buffers keep their numbers."""
        return Program(
            [LinkedSubprogram(title, subprogram, [(i, 0) for i in range(buffers)])], hazards
        )

    def run(self, addresses: Sequence[int], queue: Queue) -> None:
        if status := queue.run(self.handle, addresses):
            raise self.failure(status)

    def failure(self, status: int) -> BaseException:
        """Returns the exception for the status of this thread's last run."""
        error = callbacks.raised() if status == lib.NNC_RAISED else last_error(status)
        step = lib.nnc_last_fault().step
        if isinstance(error, Exception) and step >= 0:
            title = [part.title for part in self.parts for _ in part.subprogram.steps][step]
            if isinstance(error, Error):
                error.within(title)
            else:
                error.add_note(f"in {title}")
        return error


def last_error(status: int) -> Error:
    """Returns an exception with the message that native code has left for this thread."""
    kind = _ERROR_CLASSES.get(status, DeviceError)
    return kind(ffi.string(lib.nnc_last_fault().message).decode(errors="replace"))


lib.nnc_watch_signals(threading.main_thread().ident)
os.register_at_fork(after_in_child=lambda: lib.nnc_watch_signals(threading.get_ident()))

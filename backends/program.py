"""Subprograms linked into an array of steps that one native call runs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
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

    @property
    def routine(self) -> Subprogram:
        """The name under which version 0.1 offers `subprogram`."""
        return self.subprogram


class Code(NamedTuple):
    """The memory of an array of `nnc_step`, and of the `nnc_operand`s of all those steps."""

    steps: bytes
    operands: bytes


def assemble(subprogram: Subprogram) -> Code:
    """Returns the code of a subprogram over its own buffers. The subprogram must outlive it."""
    steps = [(step.kernel, step.arguments, len(step.operands)) for step in subprogram.steps]
    regions = (region for step in subprogram.steps for region in step.operands)
    operands = [(region.buffer, region.offset) if region else (-1, 0) for region in regions]
    arrays = ffi.new("nnc_step[]", steps), ffi.new("nnc_operand[]", operands)
    return Code(*(ffi.buffer(array)[:] for array in arrays))


class Hazards(NamedTuple):
    """The address ranges that a run first checks for overlap. Mirrors `nnc_hazards`."""

    outputs: Sequence[dict[str, int]] = ()
    inputs: Sequence[dict[str, int]] = ()
    in_place: Sequence[int] = ()


class Branching(NamedTuple):
    """What a program needs if it has control steps. Mirrors `nnc_branching_program`."""

    labels: Sequence[tuple[int, int]]
    """For each label, the index of its step and of that step's first operand."""
    buffer_count: int
    """Registers are numbered as buffers from this number on."""
    register_count: int


NO_HAZARDS = Hazards()
_ERROR_CLASSES = {lib.NNC_BAD_INDEX: BoundsError, lib.NNC_NO_MEMORY: OutOfMemoryError}


class Program:
    __slots__ = ("_arrays", "_list_parts", "_whole", "branching", "handle")

    def __init__(
        self,
        code: Code,
        list_parts: Callable[[], Sequence[LinkedSubprogram]],
        hazards: Hazards = NO_HAZARDS,
        stoppable_steps: int | None = None,
        branching: Branching | None = None,
    ) -> None:
        """`list_parts` keeps the subprograms of `code` alive, and is called only to describe it.

        A signal such as Ctrl-C can interrupt a run only in its first `stoppable_steps`.
        """
        self._list_parts = list_parts
        self._arrays = steps, operands, *checked = (
            ffi.from_buffer("nnc_step[]", code.steps),
            ffi.from_buffer("nnc_operand[]", code.operands),
            ffi.new("nnc_extent[]", hazards.outputs),
            ffi.new("nnc_extent[]", hazards.inputs),
            ffi.new("int64_t[]", hazards.in_place),
        )
        checks = (*checked, len(hazards.outputs), len(hazards.inputs))
        stoppable = len(steps) if stoppable_steps is None else stoppable_steps
        fields, self.branching = (steps, operands, checks, len(steps), stoppable), branching
        if branching is None:
            self.handle = ffi.new("nnc_program *", fields)
        else:
            labels = ffi.new("nnc_label[]", branching.labels)
            whole = ffi.new("nnc_branching_program *", (fields, labels, *branching[1:]))
            self._whole, self.handle = (whole, labels), ffi.addressof(whole, "program")

    @staticmethod
    def of(title: str, subprogram: Subprogram, hazards: Hazards = NO_HAZARDS) -> Program:
        """Returns a program that runs one subprogram over its own buffers."""
        parts = [LinkedSubprogram(title, subprogram, ())]
        return Program(assemble(subprogram), lambda: parts, hazards)

    @property
    def parts(self) -> Sequence[LinkedSubprogram]:
        return self._list_parts()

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

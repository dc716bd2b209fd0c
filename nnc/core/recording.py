"""Lets a tape, or a trace, see what its thread does with tensors.

Code that computes, copies, overwrites or gives away a tensor asks for the thread's recorder. The
hottest paths first test whether `recorders` is empty, which costs a few nanoseconds.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from threading import get_ident
from typing import Any, Protocol


class Recorder(Protocol):
    def execute(
        self, command: Any, inputs: Any, outputs: Any, backend: Any, stream: Any
    ) -> tuple[Any, ...]:
        """Takes the place of `cmd_exec`. The operands are lists of tensors and None."""

    def copy(self, tensor: Any, device: str) -> Any:
        """Takes the place of `Tensor.copy`."""

    def allocated(self, tensor: Any) -> None:
        """Is called for a new tensor that is no result of `execute` or `copy`."""

    def follows(self, tensor: Any) -> bool:
        """Whether something would be lost if `tensor` were computed on outside nnc."""

    def before_read(self, tensor: Any) -> None:
        """Is called before the elements become Python numbers."""

    def before_export(self, tensor: Any, receiver: str) -> None:
        """Is called before the memory goes to a `receiver` whose work no recorder sees."""

    def before_write(self, tensor: Any, writer: str) -> None:
        """Is called before a `writer` other than `cmd_exec` changes the elements."""

    def before_run(self, tensors: Iterable[Any]) -> None:
        """Is called before a plan reads `tensors`."""


recorders: dict[int, Recorder | None] = {}
"""The innermost recorder of each thread that has one."""


def current() -> Recorder | None:
    return recorders.get(get_ident()) if recorders else None


@contextlib.contextmanager
def using(recorder: Recorder | None) -> Iterator[None]:
    """Makes `recorder` this thread's for a block. With None, nothing in the block is recorded."""
    thread = get_ident()
    outer = recorders.get(thread)
    try:
        recorders[thread] = recorder
        yield
    finally:
        if outer is None:
            recorders.pop(thread, None)
        else:
            recorders[thread] = outer


def _forget_other_threads() -> None:
    """A forked child reuses the identifiers of the threads that it did not inherit."""
    for thread in recorders.keys() - {get_ident()}:
        del recorders[thread]


os.register_at_fork(after_in_child=_forget_other_threads)

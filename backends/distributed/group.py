"""The interface of a process group, for code that runs both alone and under MPI."""

from __future__ import annotations

import contextlib
from typing import TypeVar

T = TypeVar("T")


class ProcessGroup:
    """A group of one process, in which every collective is trivial. `MpiGroup` overrides them."""

    rank, size = 0, 1
    local_rank = 0
    """This rank's index among the ranks on its host."""

    def checked_barrier(self, *facts: str) -> None:
        """Waits for all ranks, and raises on each of them unless all have passed the same facts."""

    def all_gather(self, purpose: str, value: T) -> list[T]:
        """Returns the `value` of each rank. `purpose` names this collective in errors."""
        return [value]

    def propagating_errors(self) -> contextlib.AbstractContextManager[None]:
        """If the block raises, other ranks raise a `RankError` at their next checked barrier."""
        return contextlib.nullcontext()

    def was_propagated(self, error: BaseException) -> bool:
        """Returns True if all ranks know of `error`."""
        return False

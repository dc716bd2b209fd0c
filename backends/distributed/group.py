"""What code needs of its ranks if it also runs in a lone process."""

from __future__ import annotations

import contextlib
from typing import TypeVar

T = TypeVar("T")


class ProcessGroup:
    """A lone process, for which every exchange is trivial. `MpiGroup` is the real thing."""

    rank, size = 0, 1
    local_rank = 0
    """Which of its host's ranks this is."""

    def checked_barrier(self, *facts: str) -> None:
        """Wait for the others, and raise on all ranks unless they state the same facts."""

    def all_gather(self, purpose: str, value: T) -> list[T]:
        """The `value` of each rank."""
        return [value]

    def propagating_errors(self) -> contextlib.AbstractContextManager[None]:
        """If this raises, the other ranks raise a `RankError` with the cause when they meet."""
        return contextlib.nullcontext()

    def was_propagated(self, error: BaseException) -> bool:
        """Whether all ranks know of `error`."""
        return False

"""What code needs of its ranks if it also runs in a lone process."""

from __future__ import annotations

import contextlib
from typing import TypeVar

T = TypeVar("T")


class World:
    """A lone process, for which every exchange is trivial. `Job` is the real thing."""

    rank, size = 0, 1
    seat = 0
    """Which of its host's ranks this is."""

    def meet(self, *facts: str) -> None:
        """Wait for the others, and raise on all ranks unless they state the same facts."""

    def gather(self, purpose: str, value: T) -> list[T]:
        """The `value` of each rank."""
        return [value]

    def sharing_failures(self) -> contextlib.AbstractContextManager[None]:
        """If this raises, the other ranks raise a `RankError` with the cause when they meet."""
        return contextlib.nullcontext()

    def has_shared(self, error: BaseException) -> bool:
        """Whether all ranks know of `error`."""
        return False

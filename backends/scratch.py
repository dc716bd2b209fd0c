"""The working memory of programs."""

from __future__ import annotations

import contextlib
import weakref

from nnc.core.devices import on_release_memory
from nnc.core.storage import Storage

# A spare block is freed once this many runs in a row have not needed a quarter of it. Touching
# fresh pages costs about as much as one run, so a rare large request loses little.
_IDLE_RUNS = 64


class ScratchPool:
    """Blocks of working memory, kept between runs since fresh pages are slow to touch.

    Each run in progress holds a block of its own. One that fails simply never returns it. Threads
    need no lock: a race can only free a spare block early or late.
    """

    def __init__(self, largest_kept: float = float("inf")) -> None:
        self._largest_kept = largest_kept
        # For each device, blocks and the number of the last run that needed them.
        self._spare: dict[str, list[tuple[Storage, int]]] = {}
        self._runs = 0
        _pools.add(self)

    def take(self, nbytes: int, device: str) -> tuple[Storage, int]:
        """A block of at least `nbytes`, and what `give_back` needs to know of it."""
        self._runs = run = self._runs + 1
        if not run % _IDLE_RUNS:
            self._free_idle(run - _IDLE_RUNS)
        try:
            block, needed = self._spare[device].pop()
        except LookupError:
            return Storage.allocate(nbytes, device), run
        if block.nbytes < nbytes or run - needed > _IDLE_RUNS:
            del block  # so that the two never exist together
            return Storage.allocate(nbytes, device), run
        return block, run if 4 * nbytes >= block.nbytes else needed

    def give_back(self, block: Storage, needed: int) -> None:
        if block.nbytes <= self._largest_kept:
            self._spare.setdefault(block.device, []).append((block, needed))

    def clear(self) -> None:
        self._spare = {}

    def _free_idle(self, oldest: int) -> None:
        """Blocks move one at a time, so that no other thread can take one that also stays."""
        for spare in list(self._spare.values()):
            kept = []
            with contextlib.suppress(IndexError):
                while True:
                    kept.append(spare.pop())
            spare += [entry for entry in reversed(kept) if entry[1] >= oldest]


def _clear_all() -> None:
    for pool in list(_pools):
        pool.clear()


_pools: weakref.WeakSet[ScratchPool] = weakref.WeakSet()
on_release_memory(_clear_all)

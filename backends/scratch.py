"""A caching allocator for the scratch memory of programs."""

from __future__ import annotations

import contextlib
import gc

from nnc.core.devices import memory_release
from nnc.core.storage import Storage

# A spare block is freed once this many runs in a row have not needed a quarter of it. Touching
# fresh pages costs about as much as one run, so a rare large request loses little.
_IDLE_RUNS = 64
# Graphs are reference cycles, so one that has been replaced, as by `g = nnc.lora(g, ...)`, keeps
# its weights until Python next collects. Before a first block this large, that is worth a pause.
_COLLECTION_BYTES = 32 << 20


class ScratchPool:
    """Blocks of working memory, kept between runs since fresh pages are slow to touch.

    Each run in progress holds a block of its own. A run that fails never returns its block.
    Threads need no lock: a race can only free a spare block early or late.
    """

    def __init__(self, largest_kept: float = float("inf")) -> None:
        self._largest_kept = largest_kept
        # For each device, blocks and the number of the last run that needed them.
        self._spare: dict[str, list[tuple[Storage, int]]] = {}
        self._runs = 0
        memory_release.add(self.clear)

    def take(self, nbytes: int, device: str) -> tuple[Storage, int]:
        """Returns a block of at least `nbytes`, and its last needed run to pass to `give_back`."""
        self._runs = run = self._runs + 1
        if not run % _IDLE_RUNS:
            self._free_idle(run - _IDLE_RUNS)
        try:
            block, needed = self._spare[device].pop()
        except LookupError:
            if run == 1 and nbytes >= _COLLECTION_BYTES and gc.isenabled():
                gc.collect()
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
        """Frees the spare blocks that no run since `oldest` has needed.

        Each block is popped before it is looked at, so that no other thread can take a block that
        is also put back.
        """
        for spare in list(self._spare.values()):
            kept = []
            with contextlib.suppress(IndexError):
                while True:
                    kept.append(spare.pop())
            spare += [entry for entry in reversed(kept) if entry[1] >= oldest]

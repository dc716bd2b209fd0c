"""The working memory of programs."""

from __future__ import annotations

from nnc.core.storage import Storage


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

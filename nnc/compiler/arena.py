"""Static memory planning: places blocks with known lifetimes in one allocation, the arena.

Two blocks may share addresses if they are never live at the same step. The smallest such placement
is NP-hard to find (it is "dynamic storage allocation"), but the peak of the live bytes is a lower
bound, and greedy placement usually comes close to it.

The main method is greedy by size: the largest block goes first, each into the lowest gap that is
free throughout its lifetime. A segment tree over the steps records which addresses are taken when,
which keeps the search near linear. If the result is more than 2% above the peak, the order is
perturbed and the placement repeated, and the best attempt wins. With many blocks, a cheaper linear
scan in order of first use is tried first, and kept if it is good enough.

Placing takes milliseconds, which is too long for every new shape. `ArenaPlanner` therefore keeps
which block lies on top of which, and lets that stack settle again under the new sizes.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnc.core.dtypes import Array
from nnc.core.errors import OutOfMemoryError
from nnc.core.shapes import MAX_ELEMENTS
from nnc.core.storage import aligned


@dataclass(slots=True, eq=False)
class Block:
    nbytes: int
    first: int
    last: int
    """The block is in use from step `first` to step `last`, both included."""
    offset: int = 0


# Another order is tried while the arena exceeds the peak by more than this, within these limits.
_GOOD_ENOUGH, _MOST_ATTEMPTS, _MOST_PLACEMENTS = 1.02, 32, 10_000
_NEGLIGIBLE_BYTES = 16 << 10
# After skipping this many occupied ranges, a block goes above all of them. Otherwise graphs with
# many live values would take quadratic time.
_MOST_HOPS = 100
# From this many blocks on, the linear scan is tried first, since it takes a fifth of the time.
_MANY_BLOCKS = 64
# Blocks are placed afresh when new sizes would make every known stack this much more wasteful.
_TOLERATED_WASTE, _NEGLIGIBLE_WASTE, _MOST_STACKS = 1.15, 256 << 10, 4


class Placement(NamedTuple):
    nbytes: int
    offsets: Array
    blocks: Callable[[], list[Block]]
    """Lists the blocks that are not empty."""


class ArenaPlanner:
    """Places the same blocks for one set of sizes after another."""

    def __init__(self, blocks: Sequence[tuple[int, int, int]]) -> None:
        """Each block has the number of its size, its first step and its last step."""
        self._blocks = blocks
        self._sizes, self._firsts, self._lasts = np.array(blocks, np.intp).reshape(-1, 3).T
        self._stacks: deque[_Stack] = deque(maxlen=_MOST_STACKS)

    def place(self, sizes: Sequence[int]) -> Placement:
        """Reuses an earlier order of the blocks, unless that wastes too much under these sizes."""

        def blocks(offsets: Iterable[int]) -> list[Block]:
            pairs = zip(self._blocks, offsets, strict=False)
            return [Block(sizes[size], first, last, at) for (size, first, last), at in pairs]

        padded = list(map(aligned, sizes))
        for stack in list(self._stacks):
            nbytes, offsets = stack.settle(padded)
            excess = nbytes - _NEGLIGIBLE_WASTE
            if excess <= 0 or excess <= self._peak(padded) * stack.overhead * _TOLERATED_WASTE:
                break
        else:
            nbytes = place(placed := blocks(itertools.repeat(0)))
            if nbytes > MAX_ELEMENTS:
                raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes of working memory")
            offsets = np.array([block.offset for block in placed], np.int64)
            overhead = nbytes / self._peak(padded) if nbytes else 1
            self._stacks.appendleft(_Stack(self._blocks, placed, overhead))
        return Placement(nbytes, offsets, lambda: [b for b in blocks(offsets.tolist()) if b.nbytes])

    def _peak(self, sizes: Sequence[int]) -> float:
        nbytes, steps = np.array(sizes, float)[self._sizes], self._lasts.max(initial=0) + 2
        changes = np.bincount(self._firsts, nbytes, steps)
        return float((changes - np.bincount(self._lasts + 1, nbytes, steps)).cumsum().max())


class _Stack:
    """A placement without its sizes: each block starts where the highest block below it ends."""

    def __init__(
        self, blocks: Sequence[tuple[int, int, int]], placed: Sequence[Block], overhead: float
    ) -> None:
        self._blocks = blocks
        # A block that is empty now goes on top, where it displaces no other when it grows.
        self._heights = [block.offset if block.nbytes else math.inf for block in placed]
        self.overhead = overhead
        """The size of the original placement, as a multiple of its peak."""

    def settle(self, sizes: Sequence[int]) -> tuple[int, Array]:
        """Returns the size of the arena, and the offset of each block."""
        levels, level_of_block = self._levels
        starts, ends = [0], [0]
        for below, size in levels:
            starts.append(max(map(ends.__getitem__, below)))
            ends.append(starts[-1] + sizes[size])
        # Offsets too large for NumPy belong to an arena that the caller will reject.
        return max(ends), np.array([min(start, MAX_ELEMENTS) for start in starts])[level_of_block]

    @functools.cached_property
    def _levels(self) -> tuple[list[tuple[frozenset[int], int]], Array]:
        """Groups the blocks that have one size and lie on the same levels, as those of layers do.

        Level 0 is the floor. The skyline holds the top level at each step.
        """
        levels: dict[tuple[frozenset[int], int], int] = {}
        skyline = [0] * (1 + max((last for _, _, last in self._blocks), default=0))
        level_of_block = np.zeros(len(self._blocks), np.intp)
        for index in sorted(range(len(self._blocks)), key=self._heights.__getitem__):
            size, first, last = self._blocks[index]
            level = levels.setdefault((frozenset(skyline[first : last + 1]), size), 1 + len(levels))
            skyline[first : last + 1] = [level] * (last + 1 - first)
            level_of_block[index] = level
        return list(levels), level_of_block


def place(blocks: Sequence[Block]) -> int:
    """Set each block's offset, and return the size of the arena."""
    blocks = [block for block in blocks if block.nbytes]
    enough = peak(blocks) * _GOOD_ENOUGH + _NEGLIGIBLE_BYTES
    if len(blocks) >= _MANY_BLOCKS and (size := _linear_scan(blocks, enough)):
        return size
    attempts, generator = [], random.Random(0)
    order = sorted(blocks, key=lambda block: -block.nbytes)
    for _ in range(min(1 + _MOST_PLACEMENTS // max(len(blocks), 1), _MOST_ATTEMPTS)):
        size = _place_in_order(order)
        attempts.append((size, [block.offset for block in blocks]))
        if size <= enough:
            break
        # Long-lived blocks gain the most, since placing them late splits the most gaps.
        order.sort(key=lambda b: -b.nbytes * (2 + b.last - b.first) ** generator.uniform(0, 0.5))
    size, offsets = min(attempts)
    for block, offset in zip(blocks, offsets, strict=True):
        block.offset = offset
    return size


def peak(blocks: Sequence[Block]) -> int:
    """The most bytes that are in use at once, which no placement can beat."""
    changes: Counter[int] = Counter()
    for block in blocks:
        changes[block.first] += aligned(block.nbytes)
        changes[block.last + 1] -= aligned(block.nbytes)
    return max(itertools.accumulate(changes[step] for step in sorted(changes)), default=0)


def _linear_scan(blocks: Sequence[Block], most_bytes: float) -> int | None:
    """Places each block at its first step. Gives up if that is too wasteful or too slow."""
    live: list[tuple[int, int, int]] = []
    size = 0
    for block in sorted(blocks, key=lambda block: block.first):
        live = [entry for entry in live if entry[2] >= block.first]
        block.offset, nbytes = 0, aligned(block.nbytes)
        for start, end, _ in live:
            if block.offset + nbytes <= start:
                break
            block.offset = end
        bisect.insort(live, (block.offset, block.offset + nbytes, block.last))
        size = max(size, block.offset + nbytes)
        if size > most_bytes or len(live) > _MOST_HOPS:
            return None
    return size


def _place_in_order(blocks: Sequence[Block]) -> int:
    leaves = 1 << max((block.last for block in blocks), default=0).bit_length()
    # For each node of the tree, the addresses taken during all of its steps, and during any.
    always: defaultdict[int, list[int]] = defaultdict(list)
    ever: defaultdict[int, list[int]] = defaultdict(list)
    size = 0
    for block in blocks:
        nodes = list(_cover(leaves + block.first, leaves + block.last + 1))
        above = {node >> up for node in (nodes[0], nodes[-1]) for up in range(1, node.bit_length())}
        taken = [ever[node] for node in nodes] + [always[node] for node in above if node in always]
        block.offset = _lowest_gap(taken, aligned(block.nbytes))
        end = block.offset + aligned(block.nbytes)
        for node in nodes:
            _take(always[node], block.offset, end)
        for node in itertools.chain(nodes, above):
            _take(ever[node], block.offset, end)
        size = max(size, end)
    return size


def _cover(start: int, stop: int) -> Iterator[int]:
    """The fewest nodes whose leaves are those from `start` up to `stop`, from left to right."""
    while start < stop:
        width = min(start & -start, 1 << (stop - start).bit_length() - 1)
        yield start // width
        start += width


def _take(bounds: list[int], start: int, end: int) -> None:
    """Add a range to a set, kept as the sorted starts and ends of ranges that do not touch."""
    low, high = bisect.bisect_left(bounds, start), bisect.bisect_right(bounds, end)
    bounds[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)


def _lowest_gap(sets: list[list[int]], nbytes: int) -> int:
    offset, hops, hops_before = 0, 0, -1
    while hops != hops_before:
        hops_before = hops
        for bounds in sets:
            index = bisect.bisect_right(bounds, offset)
            while index < len(bounds) and (index % 2 or bounds[index] < offset + nbytes):
                index = (index | 1) + 1
                offset, hops = bounds[index - 1], hops + 1
                if hops > _MOST_HOPS:
                    return max(bounds[-1] for bounds in sets if bounds)
    return offset

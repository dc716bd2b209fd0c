"""Static memory planning: places blocks with known lifetimes in one allocation, the arena.

Two blocks may share addresses if they are never live at the same step. The smallest such placement
is NP-hard to find (it is "dynamic storage allocation"), but the peak of the live bytes is a lower
bound, and greedy placement usually comes close to it.

The main method is greedy by size: the largest block goes first, each into the lowest gap that is
free throughout its lifetime. A segment tree over the steps records which addresses are taken when,
which keeps the search near linear. If the result is more than 2% above the peak, the order is
perturbed and the placement repeated, and the best attempt wins. With many blocks, a cheaper linear
scan in order of first use is tried first, and kept if it is good enough.
"""

from __future__ import annotations

import bisect
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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
# The linear scan takes a fifth of the time, which matters when each run has a new sequence length.
_MANY_BLOCKS = 64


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

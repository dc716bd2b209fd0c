"""Finds the operands of a call that may share memory, without comparing all pairs of them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from nnc.backends.region import Region
from nnc.core.shapes import MAX_RANK


class Operand(NamedTuple):
    region: Region
    address: int
    is_written: bool

    def span(self, period: int = 0) -> tuple[int, int]:
        """Returns the half-open address range, ignoring strides that are multiples of `period`."""
        layout, itemsize = self.region.layout, self.region.dtype.itemsize
        if period:
            strides = tuple(step if step * itemsize % period else 0 for step in layout.strides)
            layout = layout._replace(strides=strides)
        low, high = layout.extent
        return self.address + low * itemsize, self.address + high * itemsize


Pair: TypeAlias = tuple[Operand, Operand]
_Interval: TypeAlias = tuple[int, int, Operand]


def candidate_pairs(operands: Sequence[Operand]) -> Iterator[Pair]:
    """Yields every pair that overlaps, and some that do not, each with a written operand first.

    A sweep line over address ranges finds the pairs. That alone would pair all the columns of a
    matrix, whose ranges interleave, so other sweeps take addresses modulo the commonest strides.
    Each sweep finds all true overlaps, so they advance in turn and stop when the first one ends.
    """
    for cluster in _clusters(operands):
        strides = Counter(
            abs(step) * each.region.dtype.itemsize
            for each in cluster
            for size, step in zip(each.region.shape, each.region.strides, strict=True)
            if size > 1 and step
        )
        sweeps = [_sweep([(*each.span(), each) for each in cluster])]
        sweeps += [
            _sweep(_intervals_modulo(cluster, period))
            for period, _ in strides.most_common(MAX_RANK)
        ]
        seen: set[Pair] = set()
        for pairs in zip(*sweeps, strict=False):
            yield from (pair for pair in dict.fromkeys(pairs) if pair not in seen)
            seen.update(pairs)


def _clusters(operands: Sequence[Operand]) -> list[list[Operand]]:
    """Groups operands whose address ranges are connected, and drops those that stand alone."""
    clusters: list[list[Operand]] = []
    reach = -math.inf
    for operand in sorted(operands, key=Operand.span):
        start, end = operand.span()
        if start >= reach:
            clusters.append([])
        clusters[-1].append(operand)
        reach = max(reach, end)
    return [cluster for cluster in clusters if len(cluster) > 1]


def _intervals_modulo(operands: Sequence[Operand], period: int) -> list[_Interval]:
    """Returns each operand's addresses modulo `period`: one interval, or two if it wraps."""
    intervals = []
    for operand in operands:
        low, high = operand.span(period)
        start, end = low % period, low % period + high - low
        intervals.append((start, min(end, period), operand))
        if end > period and start:
            intervals.append((0, min(end - period, start), operand))
    return intervals


def _sweep(intervals: Sequence[_Interval]) -> Iterator[Pair]:
    """Yields the pairs whose intervals intersect. Two inputs are never compared."""
    written: list[tuple[int, Operand]] = []
    read: list[tuple[int, Operand]] = []
    for start, end, operand in sorted(intervals, key=lambda interval: interval[0]):
        written = [entry for entry in written if entry[0] > start]
        yield from ((earlier, operand) for _, earlier in written)
        if operand.is_written:
            read = [entry for entry in read if entry[0] > start]
            yield from ((operand, earlier) for _, earlier in read)
        (written if operand.is_written else read).append((end, operand))

"""Chooses how a contraction meets the vector registers, by a model of its cost in cycles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from nnc.backends.axes import Axis, ceil_div, count, joined, merged, single
from nnc.native import CData, lib

C, A, B, ADDENDS = range(4)
OPERANDS = ADDENDS + 2


class Arrangement(NamedTuple):
    """The roles of a contraction's axes. A and B are as the kernel will see them."""

    product: int
    swapped: bool
    """Whether the caller's `a` is B."""
    columns: Axis
    rows: list[Axis]
    batch: list[Axis]
    depth: list[Axis]


class Choice(NamedTuple):
    cycles: float
    way: Arrangement


def cheapest(
    axes: list[Axis], registers: CData, itemsize: int, constant: tuple[bool, bool]
) -> Choice:
    """`constant` says whether the caller's `a` and `b` are."""
    kept = merged((axis for axis in axes if axis.strides[C]), by=C)
    summed = merged((axis for axis in axes if not axis.strides[C]), by=A)
    choices = (
        Choice(_cycles(way, registers, itemsize, constant[not way.swapped]), way)
        for way in _arrangements(kept, summed, itemsize)
    )
    return min(choices, key=lambda choice: choice.cycles)


def unfoldings(axes: list[Axis], operand: int) -> Iterator[list[Axis]]:
    """Orders, innermost first, for a dense copy of an operand that is far the smallest.

    Its axes then join as those of the others do, which spares rearranging these.
    """
    other = A + B - operand
    own = [axis for axis in axes if axis.strides[operand]]
    if 4 * count(own) > max(count(axis for axis in axes if axis.strides[i]) for i in (C, other)):
        return
    kept, summed = (
        sorted(
            (a for a in own if bool(a.strides[C]) == (by == C)), key=lambda a: abs(a.strides[by])
        )
        for by in (C, other)
    )
    if len(joined(kept)) > 1 or len(joined(summed)) > 1:
        yield from (kept + summed, summed + kept)


def _arrangements(kept: list[Axis], summed: list[Axis], itemsize: int) -> Iterator[Arrangement]:
    for swapped in (False, True):
        outer, depth = (
            [_swap(axis) if swapped else axis for axis in axes] for axes in (kept, summed)
        )
        dense_depth = any(axis.strides[A] == itemsize for axis in depth)
        # With no columns at all, any contraction can run.
        for columns in (*outer, single(OPERANDS)):
            others = [axis for axis in outer if axis is not columns]
            rows = [axis for axis in others if not axis.strides[B]]
            batch = [axis for axis in others if axis.strides[B]]
            products = {
                0: [lib.NNC_OUTER] + [lib.NNC_INNER] * dense_depth,
                itemsize: [lib.NNC_LANEWISE],
            }
            for product in products.get(columns.strides[A], []):
                yield Arrangement(product, swapped, columns, rows, batch, depth)


def _cycles(way: Arrangement, registers: CData, itemsize: int, b_is_constant: bool) -> float:
    """Assumes two multiply-adds and two loads a cycle, and a latency of four."""
    batch, rows, columns, depth = (
        count(way.batch),
        count(way.rows),
        way.columns.size,
        count(way.depth),
    )
    height = min(rows, registers.tile_rows)
    if way.product == lib.NNC_INNER:
        width = min(columns, registers.tile_vectors, registers.lanes)
        panels = ceil_div(columns, width)
        run = max(axis.size for axis in way.depth if axis.strides[A] == itemsize)
        # Both operands stream through unaligned loads, and every sum ends by folding its lanes.
        step = max(0.7 * height * width, height + width, 4)
        tile = depth // run * (ceil_div(run, registers.lanes) * step + 8) + 8 * height * width
        in_place = b_is_constant or shares_dense_depth(way, itemsize)
        moved = 0.0 if in_place else 2.0 * batch * depth * columns
    else:
        vectors = ceil_div(columns, registers.lanes)
        panels = ceil_div(vectors, registers.tile_vectors)
        width = vectors / panels
        loads = width + height * (width if way.product == lib.NNC_LANEWISE else 1)
        strided = way.product == lib.NNC_OUTER and all(
            axis.strides[A] != itemsize for axis in way.depth
        )
        tile = depth * max(height * width, loads, 8) / 2 * (1.1 if strided else 1)
        moved = 0 if b_is_constant else batch * depth * columns * _moving_cost(way, itemsize)
    if columns > 1 and way.columns.strides[C] != itemsize:
        moved += 0.6 * batch * rows * columns
    return float(batch * (200 + math.ceil(rows / height) * panels * (tile + 60)) + moved)


def shares_dense_depth(way: Arrangement, itemsize: int) -> bool:
    """Whether an inner product can read B where it lies."""
    return any(axis.strides[A] == axis.strides[B] == itemsize for axis in way.depth)


def _moving_cost(way: Arrangement, itemsize: int) -> float:
    """Cycles to pack an element of B: by whole vectors, by transposing, or one by one."""
    if way.columns.strides[B] == itemsize:
        return 0.15
    inner = min(way.depth, key=lambda axis: abs(axis.strides[A]) or math.inf, default=way.columns)
    return 0.5 if inner.strides[B] == itemsize else 1.5


def _swap(axis: Axis) -> Axis:
    c, a, b, *addends = axis.strides
    return Axis(axis.size, (c, b, a, *addends))

"""Maps the axes of a contraction onto the loops of the GEMM driver, by a cost model in cycles.

Axes on which C does not vary are the depth. One of the others becomes the columns, along which
vectors run. The rest are rows if B does not vary on them, and otherwise the batch. Either operand
may play B, and the strides decide which microkernels can run.

Every such mapping is costed, and the cheapest wins. Its cost is the number of register tiles times
the cycles of one, which are bound by multiply-adds, by loads or by latency. To that come fixed
overheads, the packing of a B that is not constant, and a copy if the columns are not adjacent in C.
Nothing is timed, so the choice and the result's bits are reproducible. The constants were fitted to
timings of random shapes, and benchmarks/cost_model.py shows how often they mislead.

A linear layer is an exception. Its weights always play B, and are costed for a fixed number of
rows. So one packed copy of them serves a prompt as well as a single token.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nnc.backends.axes import Axis, ceil_div, coalesce, count, single
from nnc.core.traced import larger
from nnc.native import CData, lib

C, A, B, ADDENDS = range(4)
OPERANDS = ADDENDS + 2
_TYPICAL_ROWS, _STRIPPED_ROWS = 48, 2048
_L1_BYTES = 32 << 10
_STEP_CYCLES = 3000  # to start one more kernel on all threads


class LoopMapping(NamedTuple):
    """The roles of a contraction's axes. A and B are as the kernel will see them."""

    kind: int
    """An `nnc_microkernel_kind`."""
    swapped: bool
    """True if the caller's `a` is the kernel's B."""
    columns: Axis
    rows: list[Axis]
    batch: list[Axis]
    depth: list[Axis]
    is_linear_layer: bool = False
    """True if B is a constant matrix, whose packed form must not depend on the rows."""

    @property
    def loops(self) -> list[Axis]:
        """All the axes, starting with the depth."""
        return [*self.depth, self.columns, *self.rows, *self.batch]

    def with_loops(self, loops: Iterable[Axis]) -> LoopMapping:
        """This mapping with other strides. The axes come in the order of `loops`."""
        rest, groups = iter(loops), (self.depth, [self.columns], self.rows, self.batch)
        depth, (columns,), rows, batch = ([next(rest) for _ in group] for group in groups)
        return self._replace(depth=depth, columns=columns, rows=rows, batch=batch)


def cheapest(
    axes: list[Axis], registers: CData, itemsize: int, constant: tuple[bool, bool]
) -> tuple[float, LoopMapping]:
    """Return the least cost and its mapping. `constant` tells if the caller's `a` and `b` are."""
    kept = coalesce((axis for axis in axes if axis.strides[C]), by=C)
    summed = coalesce((axis for axis in axes if not axis.strides[C]), by=A)
    if any(constant) and (
        layer := _linear_layer(kept, summed, registers, itemsize, swapped=not constant[1])
    ):
        return _cycles(layer, registers, itemsize, True), layer
    choices = (
        (_cycles(mapping, registers, itemsize, constant[not mapping.swapped]), mapping)
        for mapping in _mappings(kept, summed, itemsize)
    )
    return min(choices, key=lambda choice: choice[0])


def im2col_orders(axes: list[Axis], operand: int) -> Iterator[list[Axis]]:
    """Yield axis orders, innermost first, for an explicit im2col: a dense copy of one operand.

    The copy is considered only if it is at most a quarter of the size of the largest other operand.
    Its axes follow the other operands' order, so that those need no repacking.
    """
    other = A + B - operand
    own = [axis for axis in axes if axis.strides[operand]]
    if 4 * count(own) > max(count(axis for axis in axes if axis.strides[i]) for i in (C, other)):
        return
    kept = sorted((a for a in own if a.strides[C]), key=lambda a: abs(a.strides[C]))
    summed = sorted((a for a in own if not a.strides[C]), key=lambda a: abs(a.strides[other]))
    if len(coalesce(kept)) > 1 or len(coalesce(summed)) > 1:
        yield from (kept + summed, summed + kept)


def _linear_layer(
    kept: list[Axis], summed: list[Axis], registers: CData, itemsize: int, swapped: bool
) -> LoopMapping | None:
    """Return the mapping of a linear layer, or None if the constant is not the matrix of one."""
    outer, depth = (list(map(_swap, axes)) if swapped else axes for axes in (kept, summed))
    if not outer or len(depth) > 1:
        return None
    columns, *others = outer
    if columns.strides[C] != itemsize or columns.strides[A]:
        return None
    rows = [axis for axis in others if not axis.strides[B]]
    batch = [axis for axis in others if axis.strides[B]]
    layer = LoopMapping(lib.NNC_OUTER, swapped, columns, rows, batch, depth, True)
    if columns.size >= registers.lanes:
        return layer
    # The columns do not fill a vector. Unless A has long, separate and dense rows, vectors may run
    # many times faster down the rows, and so few weights cost little to pack twice.
    length = count(depth)
    if length < registers.lanes or depth[0].strides[A] != itemsize:
        return None
    if any(abs(axis.strides[A]) < length * itemsize for axis in rows):
        return None
    mappings = layer, layer._replace(kind=lib.NNC_INNER)
    typical = [Axis(_TYPICAL_ROWS, ())]
    return min(mappings, key=lambda m: _cycles(m._replace(rows=typical), registers, itemsize, True))


def _mappings(kept: list[Axis], summed: list[Axis], itemsize: int) -> Iterator[LoopMapping]:
    for swapped in (False, True):
        outer, depth = (list(map(_swap, axes)) if swapped else axes for axes in (kept, summed))
        dense_depth = any(axis.strides[A] == itemsize for axis in depth)
        # The fallback is a single column, with which any contraction can run.
        for columns in (*outer, single(OPERANDS)):
            others = [axis for axis in outer if axis is not columns]
            rows = [axis for axis in others if not axis.strides[B]]
            batch = [axis for axis in others if axis.strides[B]]
            if columns.strides[A]:
                kinds = [lib.NNC_LANEWISE] * (columns.strides[A] == itemsize)
            else:
                kinds = [lib.NNC_OUTER] + [lib.NNC_INNER] * dense_depth
            for kind in kinds:
                yield LoopMapping(kind, swapped, columns, rows, batch, depth)


def _cycles(mapping: LoopMapping, registers: CData, itemsize: int, b_is_constant: bool) -> float:
    """Estimate the time, assuming two multiply-adds and two loads a cycle and a latency of four."""
    batch, rows, columns = count(mapping.batch), count(mapping.rows), mapping.columns.size
    estimate = _inner_cycles if mapping.kind == lib.NNC_INNER else _outer_cycles
    cycles = batch * (200 + estimate(mapping, registers, itemsize, b_is_constant))
    if columns > 1 and mapping.columns.strides[C] != itemsize:
        cycles += _STEP_CYCLES + 1.2 * batch * rows * columns
    return cycles


def _inner_cycles(
    mapping: LoopMapping, registers: CData, itemsize: int, b_is_constant: bool
) -> float:
    rows, depth, columns = count(mapping.rows), count(mapping.depth), mapping.columns.size
    # The microkernel computes whole tiles, unless there is a single row or a single column.
    widest = min(registers.tile_vectors, registers.lanes)
    height = 1 if rows == 1 else registers.tile_rows
    width = 1 if columns == 1 and rows > 1 else widest
    run = max(axis.size for axis in mapping.depth if axis.strides[A] == itemsize)
    # Both operands need unaligned loads, and every sum ends by adding up its lanes.
    step = 1.2 * max(height * width / 2, 1.2 * max(height, width))
    if height > 1 and width > 1:  # B is read again for each tile of rows, from L1 only if it fits
        step *= 1.3 if depth * columns * itemsize <= _L1_BYTES else 1.6
    tile = depth // run * (ceil_div(run, registers.lanes) * step + 4) + 5 * height * width
    in_place = b_is_constant or shares_dense_depth(mapping, itemsize)
    copying = 0 if in_place else _STEP_CYCLES + depth * columns
    # Each tile of rows lists its pointers, and each row is stored by itself.
    cycles: float = ceil_div(rows, height) * (ceil_div(columns, widest) * tile + 60) + copying
    return cycles


def _outer_cycles(
    mapping: LoopMapping, registers: CData, itemsize: int, b_is_constant: bool
) -> float:
    rows, depth = count(mapping.rows), count(mapping.depth)
    vectors = ceil_div(mapping.columns.size, registers.lanes)
    row_tiles = ceil_div(rows, registers.tile_rows)
    panels = ceil_div(vectors, registers.tile_vectors)
    height, width = rows / row_tiles, vectors / panels
    inner = min(
        mapping.depth, key=lambda axis: abs(axis.strides[A]) or math.inf, default=single(OPERANDS)
    )
    loads = width + height * (width if mapping.kind == lib.NNC_LANEWISE else 1)
    is_strided = mapping.kind == lib.NNC_OUTER and inner.strides[A] != itemsize
    step = larger(larger(height * width, 1.15 * loads), 11) / 2 * (1.12 if is_strided else 1)
    tile = depth * step + 20 * (depth // inner.size) + 75
    is_dense = not is_strided and mapping.columns.strides[C] == itemsize
    if mapping.kind == lib.NNC_OUTER and is_dense and rows >= _STRIPPED_ROWS and panels == 1:
        tile = depth * step + 8 * (depth // inner.size) + 30  # strips start their tiles faster
    # B is read packed, or is packed by whole vectors, by transposing squares, or one by one.
    lanes = vectors * registers.lanes
    if b_is_constant or mapping.columns.strides[B] == itemsize:
        packing = 0.125 * depth * lanes
    elif inner.strides[B] == itemsize:
        squares = depth // inner.size * ceil_div(inner.size, registers.lanes)
        packing = 0.38 * squares * registers.lanes * lanes
    else:
        packing = _STEP_CYCLES + 1.9 * depth * mapping.columns.size
    cycles: float = row_tiles * panels * tile + 0.16 * rows * depth + packing
    return cycles


def shares_dense_depth(mapping: LoopMapping, itemsize: int) -> bool:
    """Return True if the inner-product microkernel can read B in place."""
    return any(axis.strides[A] == axis.strides[B] == itemsize for axis in mapping.depth)


def _swap(axis: Axis) -> Axis:
    c, a, b, *addends = axis.strides
    return Axis(axis.size, (c, b, a, *addends))

"""Launches the GEMM driver for a loop mapping.

This decides whether and when B is packed, whether A is copied, which microkernel runs, how large
the blocks are, and what is prefetched.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from nnc.backends.axes import (
    DTYPE_CODES,
    Axis,
    ceil_div,
    coalesce,
    count,
    even_step,
    loop_nest,
    region_over,
    restrided,
    single,
)
from nnc.backends.cpu import loop_mapping
from nnc.backends.cpu.activations import activation_fields
from nnc.backends.cpu.loop_mapping import ADDENDS, OPERANDS, A, B, LoopMapping
from nnc.backends.cpu.panels import packed_panels
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.lowering.primitives import Epilogue
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.core.traced import larger, smaller
from nnc.native import CData, lib

# A tile of A this deep stays in the first-level cache while B streams past it.
BLOCK_DEPTH = 512
# A wide B is read in place this many rows at a time: few enough streams for that prefetcher.
STREAMED_DEPTH = 32
# With up to L1_ROWS rows for each vector of a panel, a packed block of B is used too briefly to be
# worth a trip through the L2 cache. A block then has up to L1_DEPTH steps and L1_VECTORS vectors,
# and fits the L1 cache.
L1_ROWS, L1_DEPTH, L1_VECTORS = 8, 128, 512
# From this many bytes on, the steps of A fall into too few sets of the L1 cache to stay there.
LONG_STRIDE = 256
# The fewest and the most columns for which tasks pack a transposed A.
PACKED_A_COLUMNS = 96, 512
# Operands up to this size may be rearranged whole before the product.
MAX_COPY_BYTES = 32 << 20
# With a packed B, prefetching pays for operands larger than FAR_CACHES times the L2 cache, unless
# each of their elements takes part in at least MIN_REUSE vector multiply-adds.
FAR_CACHES, MIN_REUSE = 4, 10
# Up to this many rows, the time to read a packed weight from memory matters more than arithmetic.
# 16-bit weights have the lower limit, since each tile of rows widens them again.
FEW_ROWS, FEW_ROWS_OF_HALVES = 64, 24
# Beyond MANY_ROWS, threads share the rows, and each would pack B again. It is then packed whole if
# that is slow, or if the product is so shallow that it gains from strips.
MANY_ROWS, SHALLOW_DEPTH = 160, 64
# Strips need this many evenly spaced rows, or most would fall to their short tiles.
STRIP_ROWS = 24
# With this depth and more than two panels, the driver's usual tiles are as fast as strips.
THIN_DEPTH = 256


class Skip(NamedTuple):
    """Lets a product of two matrices leave out what an `nnc_row_list` does not name."""

    kind: int
    """An `nnc_skipped`."""
    row_list: Region


def over(x: Region, axes: Sequence[Axis], operand: int, real: DType) -> Region:
    """As `region_over`, where the strides of `axes` are counted as if `x` had the compute type."""
    return region_over(x.reinterpreted(real), axes, operand).reinterpreted(x.dtype)


def launch(
    builder: CpuPrimitives,
    mapping: LoopMapping,
    c: Region,
    a: Region,
    b: Region,
    epilogue: Epilogue,
    skip: Skip | None,
) -> None:
    real, registers = c.dtype, builder.library.registers(c.dtype)
    panel = builder.library.panel_columns(real)
    mapping = mapping._replace(depth=_ordered_depth(mapping, real))
    are_variable = not (builder.is_constant(a) or builder.is_constant(b))
    packs_a = are_variable and a.dtype is real and _packs_a(mapping, real, bool(skip))
    if mapping.kind == lib.NNC_INNER and not loop_mapping.shares_dense_depth(
        mapping, real.itemsize
    ):
        b, mapping = _copied(builder, b, B, mapping, real, b.dtype, dense_depth=True)
    elif not packs_a and _copies_a(mapping, real, panel):
        a, mapping = _copied(builder, a, A, mapping, real, real, dense_depth=True)
    if a.dtype is not real:
        a, mapping = _copied(builder, a, A, mapping, real, real)
    is_constant = builder.is_constant(b)
    source = _b_source(mapping, real, registers, is_constant)
    # A B that is packed whole can only be read straight through.
    if packs_a or (source == lib.NNC_B_PACKED and skip and skip.kind == lib.NNC_ZERO_STEPS):
        source = lib.NNC_B_BLOCKS
    if source == lib.NNC_B_PACKED:
        b, mapping = _packed(builder, b, mapping, real)
    elif b.dtype is not real and not _has_adjacent_elements(mapping, real):
        b, mapping = _copied(builder, b, B, mapping, real, real)
    is_packed_float32 = source == lib.NNC_B_PACKED and b.dtype is real is DType.FLOAT32
    if is_constant and _has_few_rows(mapping, widens=b.dtype is not real):
        mapping = mapping._replace(kind=lib.NNC_FEW_ROWS)
    elif is_packed_float32 and not skip and _suits_strips(mapping, len(epilogue.addends), panel):
        mapping = mapping._replace(kind=lib.NNC_STRIPS)
    elif _is_streamed(mapping, source, panel) and count(mapping.rows) == 1:
        mapping = mapping._replace(kind=lib.NNC_GEMV)

    blocks = _block_fields(builder, mapping, source, real, packs_a)
    prefetches = _prefetch_fields(builder, mapping, source, c, a, b)
    if b.dtype is not real:
        mapping = _with_stored_strides(mapping, real, b.dtype)
    fields = {
        "batch": loop_nest(coalesce(mapping.batch)),
        "rows": loop_nest(coalesce(mapping.rows)),
        "depth": loop_nest(coalesce(mapping.depth)),
        "columns": mapping.columns,
        "kind": mapping.kind,
        "b_source": source,
        "skips": skip.kind if skip else lib.NNC_NOTHING,
        "b_dtype": DTYPE_CODES[b.dtype],
        **blocks,
        "packs_a": packs_a,
        **prefetches,
        "activation": activation_fields(builder, epilogue.activation, real),
    }
    optional = *[*epilogue.addends, None, None][:2], skip and skip.row_list
    builder.launch("contract", real, "nnc_contract", fields, c, a, b, *optional)


def _is_streamed(mapping: LoopMapping, source: int, panel: int) -> bool:
    """Return True if an outer product reads a wide B in place."""
    is_wide = mapping.columns.size > 4 * panel
    return is_wide and mapping.kind == lib.NNC_OUTER and source == lib.NNC_B_IN_PLACE


def _stays_in_l1(mapping: LoopMapping, source: int, real: DType, registers: CData) -> bool:
    """Return True if tasks pack blocks of B that are small enough for the L1 cache."""
    packs_rows = source == lib.NNC_B_BLOCKS and mapping.columns.strides[B] == real.itemsize
    has_few_rows = count(mapping.rows) <= L1_ROWS * registers.tile_vectors
    return bool(mapping.kind == lib.NNC_OUTER and packs_rows and has_few_rows)


def _block_fields(
    builder: CpuPrimitives, mapping: LoopMapping, source: int, real: DType, packs_a: bool
) -> dict[str, int]:
    registers, panel = builder.library.registers(real), builder.library.panel_columns(real)
    deepest, nbytes = BLOCK_DEPTH, block_bytes(builder)
    if mapping.kind == lib.NNC_INNER:
        deepest = lib.NNC_MAX_BLOCK_DEPTH
    elif packs_a:  # Wider blocks repeat the packing of A less often.
        deepest, nbytes = BLOCK_DEPTH // 2, min(nbytes * 5 // 4, lib.NNC_MAX_BLOCK_BYTES)
    elif _stays_in_l1(mapping, source, real, registers):
        deepest, nbytes = L1_DEPTH, L1_VECTORS * registers.lanes * real.itemsize
    elif _is_streamed(mapping, source, panel):
        deepest = STREAMED_DEPTH
    depth = even_step(count(mapping.depth), deepest, registers.lanes)
    columns = larger(nbytes // (depth * real.itemsize) // panel, 1) * panel
    if mapping.kind == lib.NNC_GEMV:
        columns = lib.NNC_MAX_GEMV_COLUMNS
    elif mapping.kind == lib.NNC_FEW_ROWS:  # takes its panels one by one, however many there are
        columns = ceil_div(mapping.columns.size, panel) * panel
    # With one block of the depth, C is not read again. Taller blocks then pack B less often.
    is_tall = source == lib.NNC_B_BLOCKS and depth == count(mapping.depth)
    rows = block_rows(builder, 1 if is_tall else smaller(columns, mapping.columns.size), real)
    if packs_a:
        room = min(block_bytes(builder), lib.NNC_MAX_A_BYTES) // real.itemsize
        rows = smaller(room // (depth + lib.NNC_A_PADDING), lib.NNC_MAX_BLOCK_ROWS)
        rows = larger(rows - registers.tile_rows, 1)  # since tasks round up to whole tiles
    return {"block_rows": rows, "block_columns": columns, "block_depth": depth}


def block_bytes(builder: CpuPrimitives) -> int:
    """Return the size of a block of B, which stays in the L2 cache."""
    return int(min(builder.library.cache_bytes // 4, lib.NNC_MAX_BLOCK_BYTES))


def block_rows(builder: CpuPrimitives, columns: int, real: DType) -> int:
    """Return the height of a block of C, which is read again for each block of the depth."""
    rows = block_bytes(builder) * 2 // (columns * real.itemsize)
    most = lib.NNC_MAX_BLOCK_ROWS - builder.library.registers(real).tile_rows
    return smaller(larger(rows, 96), int(most))


def _prefetch_fields(
    builder: CpuPrimitives, mapping: LoopMapping, source: int, c: Region, a: Region, b: Region
) -> dict[str, bool]:
    """Enable prefetching for operands that are unlikely to be in the L2 cache."""
    registers = builder.library.registers(c.dtype)
    if mapping.kind != lib.NNC_OUTER or _stays_in_l1(mapping, source, c.dtype, registers):
        return {}
    if source == lib.NNC_B_BLOCKS:
        # Many rows hide the cost of prefetching, so it is worth the chance that B is cached. With
        # few, the hardware does better for a transposed B, which is packed along its long rows.
        is_far = _has_adjacent_elements(mapping, c.dtype) and exceed_cache(builder, b, times=1)
        is_cheap = count(mapping.rows) > MANY_ROWS and b.layout.nbytes > block_bytes(builder)
        return {
            "prefetches_rows": exceed_cache(builder, a, c, times=2),
            "prefetches_b": is_far or is_cheap,
        }
    columns, depth = mapping.columns.size, count(mapping.depth)
    reuse = MIN_REUSE * registers.lanes
    thin = columns * depth < reuse * (columns + depth)
    return {
        "prefetches_rows": thin and exceed_cache(builder, a, c),
        "prefetches_b": source == lib.NNC_B_PACKED,
    }


def exceed_cache(builder: CpuPrimitives, *operands: Region, times: int = FAR_CACHES) -> bool:
    spans = ((x.layout.extent[1] - x.layout.extent[0]) * x.dtype.itemsize for x in operands)
    return sum(spans) > times * builder.library.cache_bytes


def _ordered_depth(mapping: LoopMapping, real: DType) -> list[Axis]:
    """The summed axes, starting with the one that the kernel's innermost loop runs along."""

    def precedence(axis: Axis) -> tuple[bool, bool, float]:
        a, b = axis.strides[A], axis.strides[B]
        return (
            a != real.itemsize,
            mapping.kind == lib.NNC_INNER and b != a,
            abs(a) or math.inf,
        )

    return sorted(mapping.depth, key=precedence) or [single(OPERANDS)]


def _packs_a(mapping: LoopMapping, real: DType, skips: bool) -> bool:
    """Return True if A is transposed, and each task should pack its own part of it.

    Each block of columns repeats that, so for many columns one whole copy is faster, unless it
    would include steps that the product skips.
    """
    rows, columns = coalesce(mapping.rows), mapping.columns.size
    if mapping.kind != lib.NNC_OUTER or len(rows) != 1 or rows[0].strides[A] != real.itemsize:
        return False
    is_strided = abs(mapping.depth[0].strides[A]) >= LONG_STRIDE
    fewest, most = PACKED_A_COLUMNS
    return is_strided and columns >= fewest and (skips or columns <= most)


def _copies_a(mapping: LoopMapping, real: DType, panel: int) -> bool:
    """Return True if A is read so often, and with so long a stride, that a dense copy pays."""
    stride = abs(mapping.depth[0].strides[A])
    if mapping.kind != lib.NNC_OUTER or stride < LONG_STRIDE:
        return False
    elements = count(mapping.depth) * count(
        axis for axis in (*mapping.rows, *mapping.batch) if axis.strides[A]
    )
    # Steps that are whole pages apart all fall into one set of the L1 cache.
    panels = 2 if stride % 4096 == 0 else 5
    return mapping.columns.size >= panels * panel and elements * real.itemsize <= MAX_COPY_BYTES


def _has_few_rows(mapping: LoopMapping, widens: bool) -> bool:
    """Return True if reading B matters most. With more rows than depth, writing C matters more."""
    most = min(FEW_ROWS_OF_HALVES if widens else FEW_ROWS, count(mapping.depth))
    return mapping.kind == lib.NNC_OUTER and count(mapping.rows) <= most


def _suits_strips(mapping: LoopMapping, addends: int, panel: int) -> bool:
    """Return True if a float32 product is thin, and the microkernel of strip.h can compute it."""
    depth, columns, rows = count(mapping.depth), mapping.columns, coalesce(mapping.rows)
    dense = [mapping.depth[0].strides[A], *columns.strides[ADDENDS : ADDENDS + addends]]
    if mapping.kind != lib.NNC_OUTER or set(dense) != {DType.FLOAT32.itemsize}:
        return False
    is_thin = depth <= BLOCK_DEPTH if columns.size <= 2 * panel else depth < THIN_DEPTH
    # Strips do not prefetch B, so many rows must share the wait for it.
    least = larger(depth // 2, columns.size)
    return is_thin and bool(rows) and rows[0].size >= STRIP_ROWS and count(rows) >= least


def _has_adjacent_elements(mapping: LoopMapping, real: DType) -> bool:
    """Return True if the driver can load vectors straight from B, as it must to widen them."""
    return mapping.kind == lib.NNC_INNER or mapping.columns.strides[B] == real.itemsize


def _copied(
    builder: CpuPrimitives,
    x: Region,
    operand: int,
    mapping: LoopMapping,
    real: DType,
    dtype: DType,
    dense_depth: bool = False,
) -> tuple[Region, LoopMapping]:
    """Copy A or B as `dtype`. The axes keep their order, unless the depth is to be innermost."""
    # The copy has no other axes, since that of a constant must not depend on the number of rows.
    loops, required = mapping.loops, len(mapping.depth) if dense_depth else 0
    own = [index for index, axis in enumerate(loops) if axis.strides[operand] or index < required]
    axes = [loops[index] for index in reversed(own)]
    view = over(x, axes, operand, real).broadcast_to([axis.size for axis in axes])
    copy = builder.converted(view, dtype, range(view.rank) if dense_depth else None)
    strides = dict(zip(own, copy.strides[::-1], strict=True))
    moved = restrided(loops, operand, [strides.get(index, 0) for index in range(len(loops))], real)
    return copy, mapping.with_loops(moved)


def _with_stored_strides(mapping: LoopMapping, real: DType, stored: DType) -> LoopMapping:
    """Give B the strides that it really has, in place of those of the compute type."""
    strides = [axis.strides[B] // real.itemsize for axis in mapping.loops]
    return mapping.with_loops(restrided(mapping.loops, B, strides, stored))


def _b_source(mapping: LoopMapping, real: DType, registers: CData, is_constant: bool) -> int:
    rows, matrix_bytes = (
        count(mapping.rows),
        count(mapping.depth) * mapping.columns.size * real.itemsize,
    )
    dense_rows = mapping.columns.strides[B] == real.itemsize
    if mapping.kind == lib.NNC_INNER:
        source = lib.NNC_B_IN_PLACE
    elif is_constant:
        source = lib.NNC_B_PACKED
    elif dense_rows and _suits_in_place(mapping, real, registers):
        source = lib.NNC_B_IN_PLACE
    else:
        scattered = not dense_rows and mapping.depth[0].strides[B] != real.itemsize
        panel = registers.tile_vectors * registers.lanes
        # The first tile packs whole panels of dense rows for nothing.
        is_free = dense_rows and mapping.columns.size % panel == 0
        is_shallow = count(mapping.depth) <= SHALLOW_DEPTH and not (mapping.batch or is_free)
        worth_it = rows > (MANY_ROWS if scattered or is_shallow else lib.NNC_MAX_BLOCK_ROWS)
        fits = count(mapping.batch) * matrix_bytes <= MAX_COPY_BYTES
        source = lib.NNC_B_PACKED if worth_it and fits else lib.NNC_B_BLOCKS
    return int(source)


def _suits_in_place(mapping: LoopMapping, real: DType, registers: CData) -> bool:
    """Return True if a B with dense rows is read only once, or is nearly as compact as a pack."""
    rows, columns = count(mapping.rows), mapping.columns.size
    panel = registers.tile_vectors * registers.lanes
    is_compact = 0 <= mapping.depth[0].strides[B] <= 3 * panel * real.itemsize
    is_brief = columns <= registers.lanes or rows <= L1_ROWS * registers.tile_vectors
    return bool(
        rows <= registers.tile_rows or (is_compact and is_brief and not columns % registers.lanes)
    )


def _packed(
    builder: CpuPrimitives, b: Region, mapping: LoopMapping, real: DType
) -> tuple[Region, LoopMapping]:
    loops = [*mapping.batch[::-1], *mapping.depth[::-1], mapping.columns]
    view = over(b, loops, B, real).broadcast_to([axis.size for axis in loops])
    packed = packed_panels(builder, view, len(mapping.batch), b.dtype)
    batch = restrided(mapping.batch, B, packed.strides[-2::-1], real)
    # The kernel reads a packed B straight through, so only A decides which axes merge.
    depth = restrided(mapping.depth, B, [0] * len(mapping.depth), real)
    return packed, mapping._replace(batch=batch, depth=depth)

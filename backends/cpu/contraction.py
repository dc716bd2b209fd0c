"""Plans contractions for the GEMM driver, which native/cpu/contract.c explains.

Planning picks a loop mapping (see `loop_mapping`), splits a long depth if there would be too few
tasks (split-K), decides whether and when B is packed, and sizes the blocks from the L2 cache. If
the driver cannot write C or apply the epilogue directly, the product goes through scratch memory.

The driver reads a B of 16-bit floats as it is. Until the launch, all strides are counted as if
their operands had the compute type. So the decisions, and the result's bits, are those of float32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from nnc.backends.axes import (
    DTYPE_CODES,
    Axis,
    axes_of,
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
from nnc.backends.cpu.loop_mapping import ADDENDS, OPERANDS, A, B, C, LoopMapping
from nnc.backends.lowering.primitives import NO_EPILOGUE, Epilogue, compute_dtype
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.core.traced import larger, smaller
from nnc.native import CData, lib

if TYPE_CHECKING:
    from nnc.backends.cpu.builder import CpuBuilder

# A tile of A this deep stays in the first-level cache while B streams past it.
BLOCK_DEPTH = 512
# Split-K: a long sum into few results is split, so that there is work for many cores.
SPLIT_DEPTH, WANTED_TASKS = 4096, 32
# With fewer than FEW_TASKS, threads would share panels of B, and each would read or pack them
# again. Much shorter splits then pay, if they have at least SPLIT_WORK multiplications.
FEW_TASKS, SHORT_SPLIT_DEPTH, SPLIT_WORK = 8, 384, 1 << 17
# Up to this many rows, the time to read B matters more than the arithmetic. A task then needs long
# pieces of B's rows, for the hardware prefetcher to follow.
STREAMING_ROWS, STREAMED_COLUMNS = 12, 1024
# A wide B is read in place this many rows at a time: few enough streams for that prefetcher.
STREAMED_DEPTH = 32
# With up to L1_ROWS rows for each vector of a panel, a packed block of B is used too briefly to be worth a trip through the L2
# cache. A block then has up to L1_DEPTH steps and L1_VECTORS vectors, and fits the L1 cache.
L1_ROWS, L1_DEPTH, L1_VECTORS = 8, 128, 512
# Within a split, the blocks' sums are added one after another, so the rounding error grows with its
# depth. The splits are then added in float64.
MAX_SPLIT_DEPTH = 512 * BLOCK_DEPTH
# Operands up to this size may be rearranged whole before the product.
MAX_COPY_BYTES = 32 << 20
IM2COL_CYCLES = 2  # for each element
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


def emit(
    builder: CpuBuilder,
    c: Region,
    a: Region,
    b: Region,
    epilogue: Epilogue,
    skip: Skip | None = None,
    split: bool = True,
) -> None:
    real = compute_dtype(c.dtype)
    # Only one operand can stay at 16 bits. The weights are constant, or else probably the larger.
    if (builder.is_constant(a), a.size) > (builder.is_constant(b), b.size):
        a, b = _readable(builder, a, real), builder.converted(b, real)
    else:
        a, b = builder.converted(a, real), _readable(builder, b, real)
    shape = list(map(max, c.shape, a.shape, b.shape))
    operands = [c, a, b, *epilogue.addends, None, None][:OPERANDS]
    axes = axes_of(shape, [region and region.reinterpreted(real) for region in operands])
    mapping, a, b = _choose_mapping(builder, axes, a, b, real)
    a, b = (b, a) if mapping.swapped else (a, b)
    skip = skip if skip and _can_skip(mapping, skip.kind) else None

    splits = _k_splits(mapping, builder.library.panel_columns(real)) if split else 1
    strides = mapping.columns.strides if mapping.columns.size > 1 else (real.itemsize, 0, 0, 0, 0)
    direct = c.dtype is real and strides[C] == real.itemsize and splits == 1
    dense_addends = all(stride in (0, real.itemsize) for stride in strides[ADDENDS:])
    if direct and dense_addends and all(x.dtype is real for x in epilogue.addends):
        _launch(builder, mapping, c, a, b, epilogue, skip)
        return

    # Outermost first, with the columns adjacent.
    outer = [*mapping.batch[::-1], *mapping.rows[::-1], mapping.columns]
    loops = [*mapping.depth[::-1], *outer]
    # A keeps the full length of every axis, since a sum also has terms along axes on which neither
    # operand varies.
    a = _over(a, loops, A, real).broadcast_to([axis.size for axis in loops])
    b, c = _over(b, loops, B, real), _over(c, loops, C, real)
    addends = [_over(x, loops, index, real) for index, x in enumerate(epilogue.addends, ADDENDS)]
    product = builder.scratch(c.shape, real)
    if splits > 1:
        depth = [axis.size for axis in mapping.depth[::-1]]
        _emit_split_k(builder, product, a, b, depth, splits, skip)
    else:
        dense = restrided(outer, C, product.strides[len(mapping.depth) :], real)
        mapping = mapping._replace(
            batch=dense[: len(mapping.batch)][::-1],
            rows=dense[len(mapping.batch) : -1][::-1],
            columns=dense[-1],
        )
        _launch(builder, mapping, product, a, b, NO_EPILOGUE, skip)
    builder.apply_epilogue(c, product, epilogue._replace(addends=tuple(addends)))


def _can_skip(mapping: LoopMapping, kind: int) -> bool:
    is_plain = mapping.kind == lib.NNC_OUTER and mapping.columns.size > 1
    return is_plain and not (mapping.swapped and kind == lib.NNC_ZERO_ROWS)


def _readable(builder: CpuBuilder, x: Region, real: DType) -> Region:
    """Return `x` in a dtype in which the driver can read B."""
    is_half = x.dtype.is_float and x.dtype.itemsize == 2
    return x if is_half and real is DType.FLOAT32 else builder.converted(x, real)


def _over(x: Region, axes: Sequence[Axis], operand: int, real: DType) -> Region:
    """As `region_over`, where the strides of `axes` are counted as if `x` had the compute type."""
    return region_over(x.reinterpreted(real), axes, operand).reinterpreted(x.dtype)


def _choose_mapping(
    builder: CpuBuilder, axes: list[Axis], a: Region, b: Region, real: DType
) -> tuple[LoopMapping, Region, Region]:
    """Return the cheapest mapping and its operands, one of which may be an im2col copy."""
    operands = {A: a, B: b}
    constant = builder.is_constant(a), builder.is_constant(b)
    registers = builder.library.registers(real)

    def choose(axes: list[Axis]) -> tuple[float, LoopMapping]:
        return loop_mapping.cheapest(axes, registers, real.itemsize, constant)

    (least, mapping), copied = choose(axes), None
    for operand in () if any(constant) else operands:
        for order in loop_mapping.im2col_orders(axes, operand):
            strides = [count(order[:place]) for place in range(len(order))]
            others = [axis for axis in axes if not axis.strides[operand]]
            cycles, candidate = choose(restrided(order, operand, strides, real) + others)
            cycles += IM2COL_CYCLES * count(order)
            fits = count(order) * real.itemsize <= MAX_COPY_BYTES
            if cycles < least and fits and len(candidate.depth) == 1:
                least, mapping, copied = cycles, candidate, (operand, order)
    if copied:
        operand, order = copied
        view = _over(operands[operand], order[::-1], operand, real)
        operands[operand] = builder.copied(view, real)
    return mapping, operands[A], operands[B]


def _k_splits(mapping: LoopMapping, panel: int) -> int:
    rows, columns, depth = count(mapping.rows), mapping.columns.size, count(mapping.depth)
    # The splits of a weight are part of its packed form, which must not depend on the rows.
    row_tasks = count(mapping.batch) * (1 if mapping.is_linear_layer else ceil_div(rows, 256))
    tasks = row_tasks * ceil_div(columns, panel)
    splits = larger(
        smaller(WANTED_TASKS // tasks, depth // SPLIT_DEPTH), ceil_div(depth, MAX_SPLIT_DEPTH)
    )
    if mapping.is_linear_layer or mapping.kind != lib.NNC_OUTER or depth < 2 * SHORT_SPLIT_DEPTH:
        return splits
    if rows <= STREAMING_ROWS:
        tasks = row_tasks * ceil_div(columns, STREAMED_COLUMNS)
    work = larger(rows, STREAMING_ROWS) * columns * depth
    most = smaller(FEW_TASKS // tasks, smaller(depth // SHORT_SPLIT_DEPTH, work // SPLIT_WORK))
    # A power of two keeps most numbers of cores equally busy.
    return larger(splits, next((n for n in (8, 4, 2) if n <= most), 1))


def _emit_split_k(
    builder: CpuBuilder,
    c: Region,
    a: Region,
    b: Region,
    depth: list[int],
    splits: int,
    skip: Skip | None,
) -> None:
    """Split-K: turn part of a summed axis into a batch axis, and add up the partial results.

    The summed axes of the operands come first, and `depth` holds their sizes.
    """
    axis = next((i for i, size in enumerate(depth) if size >= splits), depth.index(max(depth)))
    size = depth[axis]
    step = larger(size // splits, 1)  # the remainder runs by itself, so it should be short
    whole = size // step
    partial = builder.scratch((ceil_div(size, step), *c.shape), c.dtype)

    def pieces(x: Region, first: int, number: int, length: int) -> Region:
        stride = x.strides[axis] if x.shape[axis] > 1 else 0
        shape = (number, *x.shape[:axis], length, *x.shape[axis + 1 :])
        strides = (step * stride, *x.strides[:axis], stride, *x.strides[axis + 1 :])
        return x.strided(shape, strides, first * step * stride)

    for first, number, length in ((0, whole, step), (whole, 1, size % step)):
        if length:
            left, right = (pieces(x, first, number, length) for x in (a, b))
            sums = partial.along(0, first, first + number)
            emit(builder, sums, left, right, NO_EPILOGUE, None if first else skip, split=False)
    builder.reduce("sum", c[None], partial)


def _launch(
    builder: CpuBuilder,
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
    if mapping.kind == lib.NNC_INNER and not loop_mapping.shares_dense_depth(
        mapping, real.itemsize
    ):
        b, mapping = _copied(builder, b, B, mapping, real, b.dtype, dense_depth=True)
    elif _copies_a(mapping, real, panel):
        a, mapping = _copied(builder, a, A, mapping, real, real, dense_depth=True)
    if a.dtype is not real:
        a, mapping = _copied(builder, a, A, mapping, real, real)
    is_constant = builder.is_constant(b)
    source = _b_source(mapping, real, registers, is_constant)
    if source == lib.NNC_B_PACKED and skip and skip.kind == lib.NNC_ZERO_STEPS:
        source = lib.NNC_B_BLOCKS  # a B that is packed whole can only be read straight through
    if source == lib.NNC_B_PACKED:
        b, mapping = _packed(builder, b, mapping, real)
    elif b.dtype is not real and not _has_adjacent_elements(mapping, real):
        b, mapping = _copied(builder, b, B, mapping, real, real)
    is_packed_float32 = source == lib.NNC_B_PACKED and b.dtype is real is DType.FLOAT32
    if is_constant and _has_few_rows(mapping, widens=b.dtype is not real):
        mapping = mapping._replace(kind=lib.NNC_FEW_ROWS)
    elif is_packed_float32 and not skip and _suits_strips(mapping, len(epilogue.addends), panel):
        mapping = mapping._replace(kind=lib.NNC_STRIPS)

    deepest = BLOCK_DEPTH
    stays_in_l1 = (
        source == lib.NNC_B_BLOCKS
        and mapping.kind == lib.NNC_OUTER
        and _has_adjacent_elements(mapping, real)
        and count(mapping.rows) <= L1_ROWS * registers.tile_vectors
    )
    if mapping.kind == lib.NNC_INNER:
        deepest = lib.NNC_MAX_BLOCK_DEPTH
    elif stays_in_l1:
        deepest = L1_DEPTH
    elif source == lib.NNC_B_IN_PLACE and mapping.columns.size > 4 * panel:
        if mapping.kind == lib.NNC_OUTER and count(mapping.rows) == 1:
            mapping = mapping._replace(kind=lib.NNC_GEMV)
        else:
            deepest = STREAMED_DEPTH
    depth = even_step(count(mapping.depth), deepest, registers.lanes)
    columns = larger(block_bytes(builder) // (depth * real.itemsize) // panel, 1) * panel
    if mapping.kind == lib.NNC_GEMV:
        columns = lib.NNC_MAX_GEMV_COLUMNS
    elif stays_in_l1:
        columns = L1_VECTORS // (depth * registers.tile_vectors) * panel
    elif mapping.kind == lib.NNC_FEW_ROWS:  # takes its panels one by one, however many there are
        columns = ceil_div(mapping.columns.size, panel) * panel
    # With one block of the depth, C is not read again. Taller blocks then pack B less often.
    is_tall = source == lib.NNC_B_BLOCKS and depth == count(mapping.depth)
    rows = block_rows(builder, 1 if is_tall else smaller(columns, mapping.columns.size), real)
    prefetches = {} if stays_in_l1 else _prefetch_fields(builder, mapping, source, c, a, b)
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
        "block_rows": rows,
        "block_columns": columns,
        "block_depth": depth,
        **prefetches,
        "activation": activation_fields(builder, epilogue.activation, real),
    }
    addends = [*epilogue.addends, None, None][:2]
    builder.launch(
        "contract", real, "nnc_contract", fields, c, a, b, *addends, skip and skip.row_list
    )


def block_bytes(builder: CpuBuilder) -> int:
    """Return the size of a block of B, which stays in the L2 cache."""
    return int(min(builder.library.cache_bytes // 4, lib.NNC_MAX_BLOCK_BYTES))


def block_rows(builder: CpuBuilder, columns: int, real: DType) -> int:
    """Return the height of a block of C, which is read again for each block of the depth."""
    rows = block_bytes(builder) * 2 // (columns * real.itemsize)
    most = lib.NNC_MAX_BLOCK_ROWS - builder.library.registers(real).tile_rows
    return smaller(larger(rows, 96), int(most))


def _prefetch_fields(
    builder: CpuBuilder, mapping: LoopMapping, source: int, c: Region, a: Region, b: Region
) -> dict[str, bool]:
    """Enable prefetching for operands that are unlikely to be in the L2 cache."""
    if mapping.kind != lib.NNC_OUTER:
        return {}
    if source == lib.NNC_B_BLOCKS:
        return {
            "prefetches_rows": exceed_cache(builder, a, c, times=2),
            # A transposed B is packed along long rows, which the hardware prefetches.
            "prefetches_b": _has_adjacent_elements(mapping, c.dtype)
            and exceed_cache(builder, b, times=1),
        }
    columns, depth = mapping.columns.size, count(mapping.depth)
    reuse = MIN_REUSE * builder.library.registers(c.dtype).lanes
    thin = columns * depth < reuse * (columns + depth)
    return {
        "prefetches_rows": thin and exceed_cache(builder, a, c),
        "prefetches_b": source == lib.NNC_B_PACKED,
    }


def exceed_cache(builder: CpuBuilder, *operands: Region, times: int = FAR_CACHES) -> bool:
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


def _copies_a(mapping: LoopMapping, real: DType, panel: int) -> bool:
    """Return True if A is read so often, and with so long a stride, that a dense copy pays."""
    stride = abs(mapping.depth[0].strides[A])
    if mapping.kind != lib.NNC_OUTER or stride < 256:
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
    builder: CpuBuilder,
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
    view = _over(x, axes, operand, real).broadcast_to([axis.size for axis in axes])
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
        is_shallow = count(mapping.depth) <= SHALLOW_DEPTH and not mapping.batch
        worth_it = rows > (MANY_ROWS if scattered or is_shallow else lib.NNC_MAX_BLOCK_ROWS)
        fits = count(mapping.batch) * matrix_bytes <= MAX_COPY_BYTES
        source = lib.NNC_B_PACKED if worth_it and fits else lib.NNC_B_BLOCKS
    return int(source)


def _suits_in_place(mapping: LoopMapping, real: DType, registers: CData) -> bool:
    """Return True if a B with dense rows is read only once, or is nearly as compact as if packed."""
    rows, columns = count(mapping.rows), mapping.columns.size
    panel = registers.tile_vectors * registers.lanes
    is_compact = 0 <= mapping.depth[0].strides[B] <= 3 * panel * real.itemsize
    is_brief = columns <= registers.lanes or rows <= L1_ROWS * registers.tile_vectors
    return bool(
        rows <= registers.tile_rows or (is_compact and is_brief and not columns % registers.lanes)
    )


def _packed(
    builder: CpuBuilder, b: Region, mapping: LoopMapping, real: DType
) -> tuple[Region, LoopMapping]:
    loops = [*mapping.batch[::-1], *mapping.depth[::-1], mapping.columns]
    view = _over(b, loops, B, real).broadcast_to([axis.size for axis in loops])
    packed = packed_panels(builder, view, len(mapping.batch), b.dtype)
    batch = restrided(mapping.batch, B, packed.strides[-2::-1], real)
    # The kernel reads a packed B straight through, so only A decides which axes merge.
    depth = restrided(mapping.depth, B, [0] * len(mapping.depth), real)
    return packed, mapping._replace(batch=batch, depth=depth)


def packed_panels(
    builder: CpuBuilder, b: Region, batch_rank: int, dtype: DType, width: int | None = None
) -> Region:
    """Pack B from [*batch, *depth, columns] into [*batch, panels of [*depth, whole vectors]].

    A panel has `width` columns, or by default those of a register tile.
    """
    lanes = builder.library.registers(compute_dtype(dtype, DType.FLOAT32)).lanes
    length = math.prod(b.shape[batch_rank:-1]) * ceil_div(b.shape[-1], lanes) * lanes
    layout = Layout.dense((*b.shape[:batch_rank], length), dtype)
    return builder.packed(b, layout, _packer(width, False), _packer(width, True))


@functools.cache  # packs are shared only if they have the very same function
def _packer(width: int | None, inverse: bool) -> Callable[[CpuBuilder, Region, Region], None]:
    return functools.partial(_pack_panels, width=width, inverse=inverse)


def _pack_panels(
    builder: CpuBuilder, source: Region, target: Region, width: int | None, inverse: bool
) -> None:
    def move(packed: Region, plain: Region) -> None:
        builder.copy(*((plain, packed) if inverse else (packed, plain)))

    real, batch = compute_dtype(target.dtype, DType.FLOAT32), target.shape[:-1]
    lanes, panel = (
        builder.library.registers(real).lanes,
        width or builder.library.panel_columns(real),
    )
    depth, columns = source.shape[len(batch) : -1], source.shape[-1]
    whole, rest = divmod(columns, panel)
    boundary = math.prod(depth) * whole * panel

    def panels(flat: Region, number: int, width: int) -> Region:
        """As [*batch, *depth, number, width]."""
        shaped, first = flat.reshape((*batch, number, *depth, width)), len(batch)
        return shaped.permute((*range(first), *range(first + 1, source.rank), first, source.rank))

    if whole:
        full = source[..., : whole * panel].reshape((*batch, *depth, whole, panel))
        move(panels(target[..., :boundary], whole, panel), full)
    if rest:
        last = panels(target[..., boundary:], 1, ceil_div(rest, lanes) * lanes)
        if not inverse:
            builder.fill(last[..., rest:], 0)
        move(last[..., 0, :rest], source[..., whole * panel :])

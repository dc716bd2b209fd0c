"""Plans contractions for the GEMM driver, which native/cpu/contract.c explains.

Planning picks a loop mapping (see `loop_mapping`), splits a long depth if there would be too few
tasks (split-K), decides whether and when B is packed, and sizes the blocks from the L2 cache. If
the driver cannot write C or apply the epilogue directly, the product goes through scratch memory.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

from nnc.backends.axes import (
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
from nnc.backends.cpu.loop_mapping import ADDENDS, OPERANDS, A, B, C, LoopMapping
from nnc.backends.lowering.primitives import NO_EPILOGUE, Epilogue, compute_dtype
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.native import ffi, lib

if TYPE_CHECKING:
    from nnc.backends.cpu.builder import CpuBuilder

# A tile of A this deep stays in the first-level cache while B streams past it.
BLOCK_DEPTH = 512
# Split-K: a long sum into few results is split, so that there is work for many cores.
SPLIT_DEPTH, WANTED_TASKS = 4096, 32
# Within a split, the blocks' sums are added one after another, so the rounding error grows with its
# depth. The splits are then added in float64.
MAX_SPLIT_DEPTH = 512 * BLOCK_DEPTH
# Operands up to this size may be rearranged whole before the product.
MAX_COPY_BYTES = 32 << 20
IM2COL_CYCLES = 2  # for each element
# Prefetching pays for operands larger than FAR_CACHES times the L2 cache, unless each of their
# elements takes part in at least MIN_REUSE vector multiply-adds.
FAR_CACHES, MIN_REUSE = 4, 10


def emit(
    builder: CpuBuilder, c: Region, a: Region, b: Region, epilogue: Epilogue, split: bool = True
) -> None:
    real = compute_dtype(c.dtype)
    a, b = builder.converted(a, real), builder.converted(b, real)
    shape = list(map(max, c.shape, a.shape, b.shape))
    # The output's strides are counted in elements of the compute type, like the others'.
    results = [c, *epilogue.addends, None, None][:3]
    seen = [region and region.reinterpreted(real) for region in results]
    axes = axes_of(shape, [seen[0], a, b, *seen[1:]])
    mapping, a, b = _choose_mapping(builder, axes, a, b)
    a, b = (b, a) if mapping.swapped else (a, b)

    splits = _k_splits(mapping, builder.library.panel_columns(real)) if split else 1
    strides = mapping.columns.strides if mapping.columns.size > 1 else (real.itemsize, 0, 0, 0, 0)
    direct = c.dtype is real and strides[C] == real.itemsize and splits == 1
    dense_addends = set(strides[ADDENDS:]) <= {0, real.itemsize}
    if direct and dense_addends and all(x.dtype is real for x in epilogue.addends):
        _launch(builder, mapping, c, a, b, epilogue)
        return

    # Outermost first, with the columns adjacent.
    outer = [*mapping.batch[::-1], *mapping.rows[::-1], mapping.columns]
    loops = [*mapping.depth[::-1], *outer]
    # A keeps the full length of every axis, since a sum also has terms along axes on which neither
    # operand varies.
    a = region_over(a, loops, A).broadcast_to([axis.size for axis in loops])
    b = region_over(b, loops, B)
    c, *addends = (
        region_over(x.reinterpreted(real), loops, index).reinterpreted(x.dtype)
        for x, index in zip((c, *epilogue.addends), (C, ADDENDS, ADDENDS + 1), strict=False)
    )
    product = builder.scratch(c.shape, real)
    if splits > 1:
        _emit_split_k(builder, product, a, b, [axis.size for axis in mapping.depth[::-1]], splits)
    else:
        dense = restrided(outer, C, product.strides[len(mapping.depth) :], real)
        mapping = mapping._replace(
            batch=dense[: len(mapping.batch)][::-1],
            rows=dense[len(mapping.batch) : -1][::-1],
            columns=dense[-1],
        )
        _launch(builder, mapping, product, a, b, NO_EPILOGUE)
    builder.apply_epilogue(c, product, epilogue._replace(addends=tuple(addends)))


def _choose_mapping(
    builder: CpuBuilder, axes: list[Axis], a: Region, b: Region
) -> tuple[LoopMapping, Region, Region]:
    """Return the cheapest mapping and its operands, one of which may be an im2col copy."""
    real, operands = a.dtype, {A: a, B: b}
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
        view = region_over(operands[operand], order[::-1], operand)
        operands[operand] = builder.copied(view, real)
    return mapping, operands[A], operands[B]


def _k_splits(mapping: LoopMapping, panel: int) -> int:
    tasks = (
        count(mapping.batch)
        * ceil_div(count(mapping.rows), 256)
        * ceil_div(mapping.columns.size, panel)
    )
    depth = count(mapping.depth)
    return max(min(WANTED_TASKS // tasks, depth // SPLIT_DEPTH), ceil_div(depth, MAX_SPLIT_DEPTH))


def _emit_split_k(
    builder: CpuBuilder, c: Region, a: Region, b: Region, depth: list[int], splits: int
) -> None:
    """Split-K: turn part of a summed axis into a batch axis, and add up the partial results.

    The summed axes of the operands come first, and `depth` holds their sizes.
    """
    axis = next((i for i, size in enumerate(depth) if size >= splits), depth.index(max(depth)))
    size = depth[axis]
    step = ceil_div(size, splits)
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
            emit(builder, partial.along(0, first, first + number), left, right, NO_EPILOGUE, False)
    builder.reduce("sum", c[None], partial)


def _launch(
    builder: CpuBuilder, mapping: LoopMapping, c: Region, a: Region, b: Region, epilogue: Epilogue
) -> None:
    real, registers = c.dtype, builder.library.registers(c.dtype)
    panel = builder.library.panel_columns(real)
    mapping = mapping._replace(depth=_ordered_depth(mapping, real))
    if mapping.kind == lib.NNC_INNER and not loop_mapping.shares_dense_depth(
        mapping, real.itemsize
    ):
        b, mapping = _with_dense_depth(builder, b, B, mapping)
    elif _strides_across_pages(mapping, real):
        a, mapping = _with_dense_depth(builder, a, A, mapping)
    source = _b_source(mapping, real, panel, builder.is_constant(b))
    if source == lib.NNC_B_PACKED:
        b, mapping = _packed(builder, b, mapping)

    block_bytes = min(builder.library.cache_bytes // 4, lib.NNC_MAX_BLOCK_BYTES)
    deepest = BLOCK_DEPTH
    if mapping.kind == lib.NNC_INNER:
        deepest = lib.NNC_MAX_BLOCK_DEPTH
    elif source == lib.NNC_B_IN_PLACE and mapping.columns.size > 4 * panel:
        if mapping.kind == lib.NNC_OUTER and count(mapping.rows) == 1:
            mapping = mapping._replace(kind=lib.NNC_GEMV)
        else:
            deepest = 32  # reads B as few enough streams for the hardware prefetcher
    depth = even_step(count(mapping.depth), deepest, registers.lanes)
    columns = max(block_bytes // (depth * real.itemsize) // panel, 1) * panel
    columns = lib.NNC_MAX_GEMV_COLUMNS if mapping.kind == lib.NNC_GEMV else columns
    # The block of C is read again for each block of the depth.
    rows = block_bytes * 2 // (min(columns, mapping.columns.size) * real.itemsize)
    fields = {
        "batch": loop_nest(coalesce(mapping.batch)),
        "rows": loop_nest(coalesce(mapping.rows)),
        "depth": loop_nest(coalesce(mapping.depth)),
        "columns": mapping.columns,
        "kind": mapping.kind,
        "b_source": source,
        "block_rows": min(max(rows, 96), lib.NNC_MAX_BLOCK_ROWS - registers.tile_rows),
        "block_columns": columns,
        "block_depth": depth,
        **_prefetch_fields(builder, mapping, source, c, a, b),
        **activation_fields(builder, epilogue, real),
    }
    addends = [*epilogue.addends, None, None][:2]
    builder.launch("contract", real, "nnc_contract", fields, c, a, b, *addends)


def _prefetch_fields(
    builder: CpuBuilder, mapping: LoopMapping, source: int, c: Region, a: Region, b: Region
) -> dict[str, bool]:
    """Enable prefetching for large operands that get little arithmetic, since it costs 2 to 5%."""
    if mapping.kind != lib.NNC_OUTER:
        return {}
    rows, columns, depth = count(mapping.rows), mapping.columns.size, count(mapping.depth)
    reuse = MIN_REUSE * builder.library.registers(c.dtype).lanes
    thin = columns * depth < reuse * (columns + depth)
    return {
        "prefetches_rows": thin and exceed_cache(builder, a, c),
        "prefetches_b": source == lib.NNC_B_PACKED
        or (source == lib.NNC_B_BLOCKS and rows < reuse and exceed_cache(builder, b)),
    }


def exceed_cache(builder: CpuBuilder, *operands: Region) -> bool:
    spans = ((x.layout.extent[1] - x.layout.extent[0]) * x.dtype.itemsize for x in operands)
    return sum(spans) > FAR_CACHES * builder.library.cache_bytes


def activation_fields(builder: CpuBuilder, epilogue: Epilogue, real: DType) -> dict[str, object]:
    formula = epilogue.activation not in (None, "relu") and f"formula_{epilogue.activation}"
    return {
        "fuses_relu": epilogue.activation == "relu",
        "activation": builder.library.symbol(formula, real) if formula else ffi.NULL,
    }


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


def _strides_across_pages(mapping: LoopMapping, real: DType) -> bool:
    """Return True if A is read often, and with so long a stride that a dense copy pays."""
    elements = count(mapping.depth) * count(
        axis for axis in (*mapping.rows, *mapping.batch) if axis.strides[A]
    )
    return (
        mapping.kind == lib.NNC_OUTER
        and abs(mapping.depth[0].strides[A]) >= 2048
        and mapping.columns.size >= 128
        and elements * real.itemsize <= MAX_COPY_BYTES
    )


def _with_dense_depth(
    builder: CpuBuilder, x: Region, operand: int, mapping: LoopMapping
) -> tuple[Region, LoopMapping]:
    """Copy A or B so that the depth is innermost."""
    groups = [mapping.depth, [mapping.columns], mapping.rows, mapping.batch]
    loops = [axis for group in groups for axis in group]
    view = region_over(x, loops[::-1], operand)
    depth = [axis.size for axis in mapping.depth[::-1]]
    view = view.broadcast_to((*view.shape[: -len(depth)], *depth))
    copy = builder.converted(view, x.dtype, range(view.rank))
    strides = copy.layout.broadcast_to(view.shape).strides[::-1]
    moved = iter(restrided(loops, operand, strides, x.dtype))
    new_depth, (columns,), rows, batch = ([next(moved) for _ in group] for group in groups)
    return copy, mapping._replace(depth=new_depth, columns=columns, rows=rows, batch=batch)


def _b_source(mapping: LoopMapping, real: DType, panel: int, is_constant: bool) -> int:
    rows, matrix_bytes = (
        count(mapping.rows),
        count(mapping.depth) * mapping.columns.size * real.itemsize,
    )
    dense_rows = mapping.columns.strides[B] == real.itemsize
    if mapping.kind == lib.NNC_INNER:
        source = lib.NNC_B_IN_PLACE
    elif is_constant:
        source = lib.NNC_B_PACKED
    elif dense_rows and (rows <= 12 or 0 <= mapping.depth[0].strides[B] <= panel * real.itemsize):
        source = lib.NNC_B_IN_PLACE
    else:
        scattered = not dense_rows and mapping.depth[0].strides[B] != real.itemsize
        worth_it = scattered or rows > lib.NNC_MAX_BLOCK_ROWS
        fits = count(mapping.batch) * matrix_bytes <= MAX_COPY_BYTES
        source = lib.NNC_B_PACKED if worth_it and fits else lib.NNC_B_BLOCKS
    return int(source)


def _packed(builder: CpuBuilder, b: Region, mapping: LoopMapping) -> tuple[Region, LoopMapping]:
    loops = [*mapping.batch[::-1], *mapping.depth[::-1], mapping.columns]
    view = region_over(b, loops, B).broadcast_to([axis.size for axis in loops])
    packed = packed_panels(builder, view, len(mapping.batch), b.dtype)
    batch = restrided(mapping.batch, B, packed.strides[-2::-1], b.dtype)
    # The kernel reads a packed B straight through, so only A decides which axes merge.
    depth = restrided(mapping.depth, B, [0] * len(mapping.depth), b.dtype)
    return packed, mapping._replace(batch=batch, depth=depth)


def packed_panels(builder: CpuBuilder, b: Region, batch_rank: int, real: DType) -> Region:
    """Pack B from [*batch, *depth, columns] into [*batch, panels of [*depth, whole vectors]]."""
    lanes = builder.library.registers(real).lanes
    length = math.prod(b.shape[batch_rank:-1]) * ceil_div(b.shape[-1], lanes) * lanes
    layout = Layout.dense((*b.shape[:batch_rank], length), real)
    return builder.packed(b, layout, _pack_panels, functools.partial(_pack_panels, inverse=True))


def _pack_panels(
    builder: CpuBuilder, source: Region, target: Region, inverse: bool = False
) -> None:
    def move(packed: Region, plain: Region) -> None:
        builder.copy(*((plain, packed) if inverse else (packed, plain)))

    lanes = builder.library.registers(target.dtype).lanes
    panel, batch = builder.library.panel_columns(target.dtype), target.shape[:-1]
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

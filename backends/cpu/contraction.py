"""Plans contractions: gives the operands a form that the GEMM driver takes, and sizes blocks."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

from nnc.backends.axes import (
    Axis,
    axes_of,
    ceil_div,
    count,
    even_step,
    joined,
    region_over,
    restrided,
    single,
    walk,
)
from nnc.backends.cpu.products import (
    ADDENDS,
    OPERANDS,
    A,
    Arrangement,
    B,
    C,
    cheapest,
    shares_dense_depth,
    unfoldings,
)
from nnc.backends.lowering.primitives import NO_EPILOGUE, Epilogue, compute_dtype
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.native import ffi, lib

if TYPE_CHECKING:
    from nnc.backends.cpu.builder import CpuBuilder

# A tile of A this deep stays in the first-level cache while B streams past it.
BLOCK_DEPTH = 512
# Long sums into few results are split into parts, so that there is work for many cores.
SPLIT_DEPTH, WANTED_TASKS = 4096, 32
# The sums of blocks are added in a row, and would drift in a longer part. Parts add up in float64.
DEEPEST_PART = 512 * BLOCK_DEPTH
# Operands up to this size may be rearranged whole before the product.
LARGEST_COPY = 32 << 20
UNFOLDING_CYCLES = 2  # for each element
# Operands of so many second-level caches come from far away. That shows, unless each of their
# elements takes part in so many multiply-adds of vectors.
FAR_CACHES, LEAST_REUSE = 4, 10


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
    way, a, b = _arranged(builder, axes, a, b)
    registers = builder.library.registers(real)
    a, b = (b, a) if way.swapped else (a, b)

    parts = _parts(way, registers.lanes * registers.tile_vectors) if split else 1
    strides = way.columns.strides if way.columns.size > 1 else (real.itemsize, 0, 0, 0, 0)
    direct = c.dtype is real and strides[C] == real.itemsize and parts == 1
    if (
        direct
        and all(x.dtype is real for x in epilogue.addends)
        and set(strides[ADDENDS:]) <= {0, real.itemsize}
    ):
        _launch(builder, way, c, a, b, epilogue)
        return

    # Outermost first, with the columns adjacent.
    outer = [*way.batch[::-1], *way.rows[::-1], way.columns]
    loops = [*way.depth[::-1], *outer]
    # A keeps the length of every axis, since a sum counts terms that neither operand varies in.
    a = region_over(a, loops, A).broadcast_to([axis.size for axis in loops])
    b = region_over(b, loops, B)
    c, *addends = (
        region_over(x.reinterpreted(real), loops, index).reinterpreted(x.dtype)
        for x, index in zip((c, *epilogue.addends), (C, ADDENDS, ADDENDS + 1), strict=False)
    )
    product = builder.scratch(c.shape, real)
    if parts > 1:
        _emit_in_parts(builder, product, a, b, [axis.size for axis in way.depth[::-1]], parts)
    else:
        dense = restrided(outer, C, product.strides[len(way.depth) :], real)
        way = way._replace(
            batch=dense[: len(way.batch)][::-1],
            rows=dense[len(way.batch) : -1][::-1],
            columns=dense[-1],
        )
        _launch(builder, way, product, a, b, NO_EPILOGUE)
    builder.apply_epilogue(c, product, epilogue._replace(addends=tuple(addends)))


def _arranged(
    builder: CpuBuilder, axes: list[Axis], a: Region, b: Region
) -> tuple[Arrangement, Region, Region]:
    """The cheapest way, with its operands, one of which may be a copy."""
    real, operands = a.dtype, {A: a, B: b}
    constant = builder.is_constant(a), builder.is_constant(b)
    choose = functools.partial(
        cheapest,
        registers=builder.library.registers(real),
        itemsize=real.itemsize,
        constant=constant,
    )
    (least, way), copied = choose(axes), None
    for operand in () if any(constant) else operands:
        for order in unfoldings(axes, operand):
            strides = [count(order[:place]) for place in range(len(order))]
            others = [axis for axis in axes if not axis.strides[operand]]
            cycles, unfolded = choose(restrided(order, operand, strides, real) + others)
            cycles += UNFOLDING_CYCLES * count(order)
            fits = count(order) * real.itemsize <= LARGEST_COPY
            if cycles < least and fits and len(unfolded.depth) == 1:
                least, way, copied = cycles, unfolded, (operand, order)
    if copied:
        operand, order = copied
        operands[operand] = builder.copied(
            region_over(operands[operand], order[::-1], operand), real
        )
    return way, operands[A], operands[B]


def _parts(way: Arrangement, panel: int) -> int:
    tasks = count(way.batch) * ceil_div(count(way.rows), 256) * ceil_div(way.columns.size, panel)
    depth = count(way.depth)
    return max(min(WANTED_TASKS // tasks, depth // SPLIT_DEPTH), ceil_div(depth, DEEPEST_PART))


def _emit_in_parts(
    builder: CpuBuilder, c: Region, a: Region, b: Region, depth: list[int], parts: int
) -> None:
    """Turns part of a summed axis into a batch, and adds up the results. Summed axes come first."""
    axis = next((i for i, size in enumerate(depth) if size >= parts), depth.index(max(depth)))
    size = depth[axis]
    step = ceil_div(size, parts)
    whole = size // step
    partial = builder.scratch((ceil_div(size, step), *c.shape), c.dtype)

    def pieces(x: Region, first: int, number: int, length: int) -> Region:
        stride = x.strides[axis] if x.shape[axis] > 1 else 0
        shape = (number, *x.shape[:axis], length, *x.shape[axis + 1 :])
        return x.strided(
            shape,
            (step * stride, *x.strides[:axis], stride, *x.strides[axis + 1 :]),
            first * step * stride,
        )

    for first, number, length in ((0, whole, step), (whole, 1, size % step)):
        if length:
            left, right = (pieces(x, first, number, length) for x in (a, b))
            emit(builder, partial.along(0, first, first + number), left, right, NO_EPILOGUE, False)
    builder.reduce("sum", c[None], partial)


def _launch(
    builder: CpuBuilder, way: Arrangement, c: Region, a: Region, b: Region, epilogue: Epilogue
) -> None:
    real, registers = c.dtype, builder.library.registers(c.dtype)
    panel = registers.lanes * registers.tile_vectors
    way = way._replace(depth=_ordered_depth(way, real))
    if way.product == lib.NNC_INNER and not shares_dense_depth(way, real.itemsize):
        b, way = _with_dense_depth(builder, b, B, way)
    elif _strides_across_pages(way, real):
        a, way = _with_dense_depth(builder, a, A, way)
    source = _b_source(way, real, panel, builder.is_constant(b))
    if source == lib.NNC_B_PACKED:
        b, way = _packed(builder, b, way)

    block_bytes = min(builder.library.cache_bytes // 4, lib.NNC_MAX_BLOCK_BYTES)
    deepest = BLOCK_DEPTH
    if way.product == lib.NNC_INNER:
        deepest = lib.NNC_MAX_BLOCK_DEPTH
    elif source == lib.NNC_B_IN_PLACE and way.columns.size > 4 * panel:
        if way.product == lib.NNC_OUTER and count(way.rows) == 1:
            way = way._replace(product=lib.NNC_GEMV)
        else:
            deepest = 32  # so that B is read as a few streams, which the prefetcher can follow
    depth = even_step(count(way.depth), deepest, registers.lanes)
    columns = max(block_bytes // (depth * real.itemsize) // panel, 1) * panel
    columns = lib.NNC_MAX_GEMV_COLUMNS if way.product == lib.NNC_GEMV else columns
    # The block of C is read again for each block of the depth.
    rows = block_bytes * 2 // (min(columns, way.columns.size) * real.itemsize)
    fields = {
        "batch": walk(joined(way.batch)),
        "rows": walk(joined(way.rows)),
        "depth": walk(joined(way.depth)),
        "columns": way.columns,
        "kind": way.product,
        "b_source": source,
        "block_rows": min(max(rows, 96), lib.NNC_MAX_BLOCK_ROWS - registers.tile_rows),
        "block_columns": columns,
        "block_depth": depth,
        **_fetching(builder, way, source, c, a, b),
        **activation_fields(builder, epilogue, real),
    }
    builder.launch(
        "contract", real, "nnc_contract", fields, c, a, b, *[*epilogue.addends, None, None][:2]
    )


def _fetching(
    builder: CpuBuilder, way: Arrangement, source: int, c: Region, a: Region, b: Region
) -> dict[str, bool]:
    """Fetching ahead costs 2 to 5%, so it is for large operands that get little arithmetic."""
    if way.product != lib.NNC_OUTER:
        return {}
    rows, columns, depth = count(way.rows), way.columns.size, count(way.depth)
    reuse = LEAST_REUSE * builder.library.registers(c.dtype).lanes
    thin = columns * depth < reuse * (columns + depth)
    return {
        "prefetches_rows": thin and lie_far(builder, a, c),
        "prefetches_b": source == lib.NNC_B_PACKED
        or (source == lib.NNC_B_BLOCKS and rows < reuse and lie_far(builder, b)),
    }


def lie_far(builder: CpuBuilder, *operands: Region) -> bool:
    spans = ((x.layout.extent[1] - x.layout.extent[0]) * x.dtype.itemsize for x in operands)
    return sum(spans) > FAR_CACHES * builder.library.cache_bytes


def activation_fields(builder: CpuBuilder, epilogue: Epilogue, real: DType) -> dict[str, object]:
    formula = epilogue.activation not in (None, "relu") and f"formula_{epilogue.activation}"
    return {
        "fuses_relu": epilogue.activation == "relu",
        "activation": builder.library.symbol(formula, real) if formula else ffi.NULL,
    }


def _ordered_depth(way: Arrangement, real: DType) -> list[Axis]:
    """The summed axes, starting with the one that the kernel's innermost loop runs along."""

    def precedence(axis: Axis) -> tuple[bool, bool, float]:
        a, b = axis.strides[A], axis.strides[B]
        return (
            a != real.itemsize,
            way.product == lib.NNC_INNER and b != a,
            abs(a) or math.inf,
        )

    return sorted(way.depth, key=precedence) or [single(OPERANDS)]


def _strides_across_pages(way: Arrangement, real: DType) -> bool:
    """Whether A is read many times, in steps so long that a copy of it pays."""
    elements = count(way.depth) * count(axis for axis in (*way.rows, *way.batch) if axis.strides[A])
    return (
        way.product == lib.NNC_OUTER
        and abs(way.depth[0].strides[A]) >= 2048
        and way.columns.size >= 128
        and elements * real.itemsize <= LARGEST_COPY
    )


def _with_dense_depth(
    builder: CpuBuilder, x: Region, operand: int, way: Arrangement
) -> tuple[Region, Arrangement]:
    """A copy of A or B in which the depth comes first."""
    groups = [way.depth, [way.columns], way.rows, way.batch]
    loops = [axis for group in groups for axis in group]
    view = region_over(x, loops[::-1], operand)
    depth = [axis.size for axis in way.depth[::-1]]
    view = view.broadcast_to((*view.shape[: -len(depth)], *depth))
    copy = builder.converted(view, x.dtype, range(view.rank))
    moved = iter(
        restrided(loops, operand, copy.layout.broadcast_to(view.shape).strides[::-1], x.dtype)
    )
    new_depth, (columns,), rows, batch = ([next(moved) for _ in group] for group in groups)
    return copy, way._replace(depth=new_depth, columns=columns, rows=rows, batch=batch)


def _b_source(way: Arrangement, real: DType, panel: int, is_constant: bool) -> int:
    rows, matrix_bytes = count(way.rows), count(way.depth) * way.columns.size * real.itemsize
    dense_rows = way.columns.strides[B] == real.itemsize
    if way.product == lib.NNC_INNER:
        source = lib.NNC_B_IN_PLACE
    elif is_constant:
        source = lib.NNC_B_PACKED
    elif dense_rows and (rows <= 12 or 0 <= way.depth[0].strides[B] <= panel * real.itemsize):
        source = lib.NNC_B_IN_PLACE
    else:
        scattered = not dense_rows and way.depth[0].strides[B] != real.itemsize
        worth_it = scattered or rows > lib.NNC_MAX_BLOCK_ROWS
        fits = count(way.batch) * matrix_bytes <= LARGEST_COPY
        source = lib.NNC_B_PACKED if worth_it and fits else lib.NNC_B_BLOCKS
    return int(source)


def _packed(builder: CpuBuilder, b: Region, way: Arrangement) -> tuple[Region, Arrangement]:
    loops = [*way.batch[::-1], *way.depth[::-1], way.columns]
    view = region_over(b, loops, B).broadcast_to([axis.size for axis in loops])
    packed = packed_panels(builder, view, len(way.batch), b.dtype)
    batch = restrided(way.batch, B, packed.strides[-2::-1], b.dtype)
    # The kernel now reads B straight through, so only A decides which axes join.
    return packed, way._replace(
        batch=batch, depth=restrided(way.depth, B, [0] * len(way.depth), b.dtype)
    )


def packed_panels(builder: CpuBuilder, b: Region, batch_rank: int, real: DType) -> Region:
    """[*batch, *depth, columns] becomes [*batch, panels of [*depth, whole vectors]]."""
    lanes = builder.library.registers(real).lanes
    length = math.prod(b.shape[batch_rank:-1]) * ceil_div(b.shape[-1], lanes) * lanes
    return builder.packed(b, Layout.dense((*b.shape[:batch_rank], length), real), _pack_panels)


def _pack_panels(builder: CpuBuilder, source: Region, target: Region) -> None:
    registers = builder.library.registers(target.dtype)
    panel, batch = registers.lanes * registers.tile_vectors, target.shape[:-1]
    depth, columns = source.shape[len(batch) : -1], source.shape[-1]
    whole, rest = divmod(columns, panel)
    boundary = math.prod(depth) * whole * panel

    def panels(flat: Region, number: int, width: int) -> Region:
        """As [*batch, *depth, number, width]."""
        shaped, first = flat.reshape((*batch, number, *depth, width)), len(batch)
        return shaped.permute((*range(first), *range(first + 1, source.rank), first, source.rank))

    if whole:
        full = source[..., : whole * panel].reshape((*batch, *depth, whole, panel))
        builder.copy(panels(target[..., :boundary], whole, panel), full)
    if rest:
        last = panels(target[..., boundary:], 1, ceil_div(rest, registers.lanes) * registers.lanes)
        builder.fill(last[..., rest:], 0)
        builder.copy(last[..., 0, :rest], source[..., whole * panel :])

"""Plans contractions for the GEMM driver, which native/cpu/contract.c explains.

Planning picks a loop mapping (see `loop_mapping`), splits a long depth if there would be too few
tasks (split-K), and launches the driver (see `blocking`). If the driver cannot write C or apply the
epilogue directly, the product goes through scratch memory.

The driver reads a B of 16-bit floats as it is. Until the launch, all strides are counted as if
their operands had the compute type. So the decisions, and the result's bits, are those of float32.
"""

from __future__ import annotations

from nnc.backends.axes import (
    Axis,
    axes_of,
    ceil_div,
    count,
    restrided,
)
from nnc.backends.cpu import blocking, loop_mapping
from nnc.backends.cpu.blocking import BLOCK_DEPTH, MAX_COPY_BYTES, Skip, over
from nnc.backends.cpu.loop_mapping import ADDENDS, OPERANDS, A, B, C, LoopMapping
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.lowering.primitives import NO_EPILOGUE, Epilogue, compute_dtype
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.core.traced import larger, smaller
from nnc.native import lib

# Split-K: a long sum into few results is split, so that there is work for many cores.
SPLIT_DEPTH, WANTED_TASKS = 4096, 32
# With fewer than FEW_TASKS, threads would share panels of B, and each would read or pack them
# again. Much shorter splits then pay, if they have at least SPLIT_WORK multiplications.
FEW_TASKS, SHORT_SPLIT_DEPTH, SPLIT_WORK = 8, 384, 1 << 17
# Up to this many rows, the time to read B matters more than the arithmetic. A task then needs long
# pieces of B's rows, for the hardware prefetcher to follow.
STREAMING_ROWS, STREAMED_COLUMNS = 12, 1024
# Within a split, the blocks' sums are added one after another, so the rounding error grows with its
# depth. The splits are then added in float64.
MAX_SPLIT_DEPTH = 512 * BLOCK_DEPTH
IM2COL_CYCLES = 2  # for each element


def emit(
    builder: CpuPrimitives,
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
        blocking.launch(builder, mapping, c, a, b, epilogue, skip)
        return

    # Outermost first, with the columns adjacent.
    outer = [*mapping.batch[::-1], *mapping.rows[::-1], mapping.columns]
    loops = [*mapping.depth[::-1], *outer]
    # A keeps the full length of every axis, since a sum also has terms along axes on which neither
    # operand varies.
    a = over(a, loops, A, real).broadcast_to([axis.size for axis in loops])
    b, c = over(b, loops, B, real), over(c, loops, C, real)
    addends = [over(x, loops, index, real) for index, x in enumerate(epilogue.addends, ADDENDS)]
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
        blocking.launch(builder, mapping, product, a, b, NO_EPILOGUE, skip)
    builder.apply_epilogue(c, product, epilogue._replace(addends=tuple(addends)))


def _can_skip(mapping: LoopMapping, kind: int) -> bool:
    is_plain = mapping.kind == lib.NNC_OUTER and mapping.columns.size > 1
    return is_plain and not (mapping.swapped and kind == lib.NNC_ZERO_ROWS)


def _readable(builder: CpuPrimitives, x: Region, real: DType) -> Region:
    """Return `x` in a dtype in which the driver can read B."""
    is_half = x.dtype.is_float and x.dtype.itemsize == 2
    return x if is_half and real is DType.FLOAT32 else builder.converted(x, real)


def _choose_mapping(
    builder: CpuPrimitives, axes: list[Axis], a: Region, b: Region, real: DType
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
        view = over(operands[operand], order[::-1], operand, real)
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
    builder: CpuPrimitives,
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

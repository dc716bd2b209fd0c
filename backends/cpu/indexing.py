"""Plans the gathering and scattering of rows."""

from __future__ import annotations

from nnc.backends.axes import (
    DTYPE_CODES,
    axes_of,
    ceil_div,
    coalesce,
    even_step,
    loop_nest,
    scatter_fields,
    single,
)
from nnc.backends.cpu import tiling
from nnc.backends.cpu.panels import packed_panels
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.cpu.reduction import WANTED_TASKS
from nnc.backends.lowering.primitives import compute_dtype
from nnc.backends.region import Region
from nnc.commands.fusion import tied_embedding
from nnc.core.dtypes import DType
from nnc.native import lib

# Each part sums into its own float64 copy of dx, which pays only if each row gets many indices.
HITS_PER_PARTIAL_ROW = 64
# Shorter runs of hits on one bucket would be over before the prefetches arrive.
SHORTEST_RUN = 256


def gather(
    builder: CpuPrimitives, y: Region, x: Region, indices: Region, rows: int, row_stride: int
) -> None:
    columns, lines, *outer = tiling.loops(y.shape, [y, x, indices])
    fields = {
        "tiling": tiling.tiled(columns, lines, outer, tiling.TASK_ELEMENTS, tiling.TASK_ELEMENTS),
        "row_count": rows,
        "row_stride": row_stride * x.dtype.itemsize,
        "element_bytes": x.dtype.itemsize,
        "nontemporal": tiling.is_nontemporal(y),
    }
    builder.launch("gather", DType.INT64, "nnc_gather", fields, y, x, indices)


def gather_from_panels(
    builder: CpuPrimitives, command: tied_embedding, x: Region, indices: Region, y: Region
) -> None:
    """Gather rows of `x` from the panels that a product with its transpose reads.

    Each row is one column of a panel. The last panel is only as wide as the vectors that it needs.
    """
    (rows, depth), real, wide = x.shape, compute_dtype(x.dtype), DType.INT64
    builder.require_range("indices", indices, -rows, rows)
    if not y.size:
        return
    lanes, panel = builder.library.registers(real).lanes, builder.library.panel_columns(real)
    panels = packed_panels(builder, x.permute((1, 0)), 0, x.dtype)
    row = builder.mapped("offset_by_index", wide, [indices, builder.filled((), wide, 0)], rows, 1)
    column = builder.mapped("mod", wide, [row, builder.filled((), wide, panel)], False)
    first_row = builder.mapped("sub", wide, [row, column])
    start = builder.mapped("add", wide, [first_row, column], depth, 1)
    remaining = builder.mapped("affine", wide, [first_row], -1, ceil_div(rows, lanes) * lanes)
    width = builder.mapped("clamp", wide, [remaining], 0, panel)
    offsets = builder.scratch(y.shape, wide)
    builder.map("mul", offsets, [width[..., None], builder.arange(depth, wide)], 1)
    builder.map("ewsum", offsets, [offsets, start[..., None]])
    gather(builder, y, panels.strided([1] * y.rank, [0] * y.rank), offsets, 0, 1)


def scatter(
    builder: CpuPrimitives, dx: Region, dy: Region, indices: Region, weights: Region | None
) -> None:
    rows, width = dx.shape[0], dx[0].size
    step = min(width, tiling.STAGED_ELEMENTS)
    # With many indices for each row, tasks split the indices. Otherwise they split dx's rows.
    worthwhile_tasks = min(max(dx.size, dy.size) // tiling.TASK_ELEMENTS, WANTED_TASKS) or 1
    parts = max(min(indices.size // (rows * HITS_PER_PARTIAL_ROW), worthwhile_tasks), 1)
    wanted_buckets = ceil_div(worthwhile_tasks, parts * ceil_div(width, step))
    wanted_rows = 1 << (ceil_div(rows, wanted_buckets) - 1).bit_length()
    shift = min(wanted_rows, lib.NNC_MAX_BUCKET_ELEMENTS // step).bit_length() - 1
    buckets = ceil_div(rows, 1 << shift)
    part_length = ceil_div(indices.size, parts)
    chunk_length = even_step(part_length, max(buckets * SHORTEST_RUN, part_length // WANTED_TASKS))
    chunks = ceil_div(indices.size, chunk_length)
    chunks_per_part = ceil_div(part_length, chunk_length)
    parts = ceil_div(chunks, chunks_per_part)

    order = (0, 1, *(axis + 1 for axis in dx.layout.order if axis))
    partial = builder.scratch((parts, *dx.shape), DType.FLOAT64, order) if parts > 1 else dx[None]
    target = partial[0]
    columns, *outer = coalesce(axes_of(dx.shape[1:], [target[0], dy[0]]), by=0) or [single(2)]
    step = even_step(columns.size, step, tiling.WIDEST_VECTOR)
    fields = scatter_fields(target, dy, indices) | {
        "columns": (columns, step),
        "tiles": loop_nest([columns.tiles(step), *outer]),
        "bucket_shift": shift,
        "bucket_count": buckets,
        "chunk_length": chunk_length,
        "part_count": parts,
        "chunks_per_part": chunks_per_part,
        "part_stride": partial.strides[0] * partial.dtype.itemsize,
        "dtype": DTYPE_CODES[dy.dtype],
        "dx_dtype": DTYPE_CODES[target.dtype],
        "nontemporal": tiling.is_nontemporal(target),
    }
    hits = builder.scratch((indices.size,), DType.INT64)
    bounds = builder.scratch((chunks, buckets + 1), DType.INT64)
    operands = (target, dy, indices, weights, hits, bounds)
    builder.launch("scatter", DType.FLOAT64, "nnc_scatter", fields, *operands)
    if parts > 1:
        builder.reduce("sum", dx[None], partial)

"""Plans reductions. The split into tasks depends on the shape alone, so results repeat exactly."""

from __future__ import annotations

from nnc.backends import reductions
from nnc.backends.axes import Axis, ceil_div, count, even_step, loop_nest
from nnc.backends.cpu.tiling import STAGED_ELEMENTS, WIDEST_VECTOR
from nnc.backends.lowering.primitives import Primitives, Reduction, compute_dtype
from nnc.backends.reductions import X, Y
from nnc.core.dtypes import DType
from nnc.core.traced import larger, smaller
from nnc.native import lib

# In elements. A longer task spends less of its time starting the hardware prefetchers.
MIN_TASK_WORK, MAX_TASK_WORK = 1 << 15, 1 << 18
# Long reductions with few outputs are split until there are this many tasks. That also keeps each
# chain of additions short.
WANTED_TASKS = 128
# The most rows of a tile that the kernel reads at once.
STREAMS = 8


def emit(builder: Primitives, job: Reduction) -> None:
    kept, reduced = reductions.loops(job)
    across = _runs_across(kept[0], reduced[0])
    inputs = {index: region for index, region in ((X, job.x), (Y, job.y)) if region}
    narrow = compute_dtype(*(region.dtype for region in inputs.values())) is DType.FLOAT32
    loaded = DType.FLOAT32 if narrow else job.wide
    real = loaded if job.reducer in ("max", "min") else job.wide
    task_elements = smaller(larger(job.x.size // WANTED_TASKS, MIN_TASK_WORK), MAX_TASK_WORK)
    columns, rows = (kept[0], reduced[0]) if across else (reduced[0], kept[0])
    staged = [False] * 4
    for index, region in inputs.items():
        dense = columns.size == 1 or columns.strides[index] == loaded.itemsize
        staged[index] = region.dtype is not loaded or not dense

    if any(staged):
        elements = lib.NNC_TILE_CAPACITY
        width = even_step(
            columns.size,
            smaller(STAGED_ELEMENTS, elements // smaller(rows.size, WIDEST_VECTOR)),
            WIDEST_VECTOR,
        )
    else:
        elements = task_elements
        width = even_step(columns.size, 2 * STAGED_ELEMENTS if across else elements, WIDEST_VECTOR)
    height = even_step(rows.size, smaller(elements // width, STAGED_ELEMENTS), STREAMS)
    kept_step, reduced_step = (width, height) if across else (height, width)

    kept_tiles = count(kept[1:]) * kept[0].tiles(kept_step).size
    reduced_tiles = [reduced[0].tiles(reduced_step), *reduced[1:]]
    tile_cost = width * height + 64
    # A partial result costs a store and a load, so each must cover many terms.
    most_parts = smaller(count(reduced_tiles) * tile_cost // MIN_TASK_WORK, count(reduced) // 128)
    parts = larger(smaller(WANTED_TASKS // kept_tiles, most_parts), 1)
    tiles_per_part = ceil_div(count(reduced_tiles), parts)
    parts = ceil_div(count(reduced_tiles), tiles_per_part)

    with reductions.two_stage(builder, job, kept, parts) as stage:
        inner, *outer = stage.kept
        fields = stage.fields | {
            "kept": (inner, kept_step),
            "reduced": (reduced[0], reduced_step),
            "kept_tiles": loop_nest([inner.tiles(kept_step), *outer]),
            "reduced_tiles": loop_nest(reduced_tiles),
            "tiles_per_part": tiles_per_part,
            "units_per_task": larger(task_elements // (tiles_per_part * tile_cost), 1),
            "result_stride": job.out.size * job.wide.itemsize,
            "reducer": builder.library.symbol(f"reducer_{job.reducer}", real),
            "load_operand": builder.library.symbol("load_tile", loaded),
            "narrow": narrow,
            "across": across,
            "staged": staged,
        }
        builder.launch("reduce", real, "nnc_reduce", fields, *stage.operands)


def _runs_across(kept: Axis, reduced: Axis) -> bool:
    """Return True to vectorise the kept axis. The denser axis wins, unless it is too short."""
    # The reduced axis must be longer, to pay for adding up the lanes of each result.
    long_kept, long_reduced = kept.size >= 8, reduced.size >= 24
    if long_kept and long_reduced:
        return 0 < abs(kept.strides[X]) < abs(reduced.strides[X])
    return long_kept or (not long_reduced and kept.size > reduced.size)

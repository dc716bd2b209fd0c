"""Plans reductions. A team of threads shares each output."""

from __future__ import annotations

from typing import Any, NamedTuple

from nnc.backends import reductions
from nnc.backends.axes import DTYPE_CODES, Axis, ceil_div, count, loop_nest
from nnc.backends.lowering.primitives import WIDE, Primitives, Reduction
from nnc.backends.reductions import X
from nnc.backends.region import Region
from nnc.core.layout import Layout
from nnc.native import lib

BLOCK, WARP = lib.NNC_CUDA_BLOCK, 32
# Reductions are split until they have this many blocks, which is two waves on the largest cards.
# The number is not read from the card, so that every card gives the same bits.
WANTED_BLOCKS = 2048


class _Plan(NamedTuple):
    kept: list[Axis]
    parts: int
    fields: dict[str, Any]


def emit(builder: Primitives, job: Reduction) -> None:
    plan = _plan(job)
    with reductions.two_stage(builder, job, plan.kept, plan.parts) as stage:
        out = stage.operands[0]
        assert out is not None
        fields = stage.fields | plan.fields
        fields |= {
            "kept": loop_nest(stage.kept),
            "result_stride": job.out.size * out.dtype.itemsize,
        }
        builder.launch(
            f"reducer_{job.reducer}", job.wide, "nnc_cuda_reduce", fields, *stage.operands
        )


def partial_moments(builder: Primitives, x: Region, centre: Region, y: Region | None) -> Region:
    """The first stage of `Primitives.moments`, with a further leading axis for its parts.

    A centre that is not finite counts as 0.
    """
    reducer, results = (
        ("deviations_squares_weights_products", 4) if y else ("deviations_squares", 2)
    )
    plan = _plan(Reduction(reducer, Region(0, 0, Layout.dense(centre.shape, WIDE)), x, y, centre))
    sums = builder.scratch((plan.parts, results, centre.size), WIDE)
    operands = sums, x, y, centre
    fields = plan.fields | {
        "kept": loop_nest(plan.kept),
        "part_count": plan.parts,
        "part_stride": sums.strides[0] * WIDE.itemsize,
        "result_stride": centre.size * WIDE.itemsize,
        "dtypes": [DTYPE_CODES[(region or x).dtype] for region in operands],
        "divisor": 1,
        "needs_finite_centre": True,
    }
    builder.launch(f"reducer_{reducer}", WIDE, "nnc_cuda_reduce", fields, *operands)
    return sums


def _plan(job: Reduction) -> _Plan:
    kept, (inner, *outer) = reductions.loops(job)
    outputs = count(kept)
    team = min(_power_of_two(ceil_div(inner.size, lib.NNC_CUDA_TERMS)), BLOCK)
    across = 0 < abs(kept[0].strides[X]) < abs(inner.strides[X]) and kept[0].size > 1
    if across:
        # Neighbouring threads take neighbouring outputs, a warp's worth if there are that many.
        team = min(team, BLOCK // min(_power_of_two(outputs), WARP))
    elif outputs >= WANTED_BLOCKS * BLOCK // WARP:
        team = min(team, WARP)  # there is work for all without barriers
    rounds = [inner.tiles(team * lib.NNC_CUDA_TERMS), *outer]
    blocks = ceil_div(outputs, BLOCK // team)
    # A few rounds are over sooner than a second launch.
    parts = max(min(WANTED_BLOCKS // blocks, count(rounds) // 4), 1)
    rounds_per_part = ceil_div(count(rounds), parts)
    fields = {
        "reduced": inner,
        "rounds": loop_nest(rounds),
        "rounds_per_part": rounds_per_part,
        "team": team,
        "spacing": BLOCK // team if across else 1,
    }
    return _Plan(kept, ceil_div(count(rounds), rounds_per_part), fields)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()

"""Plans the flash attention and decode attention kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nnc.backends.axes import DTYPE_CODES, axes_of, ceil_div, coalesce, loop_nest
from nnc.backends.lowering.attention import Attention
from nnc.backends.region import Region
from nnc.native import lib

if TYPE_CHECKING:
    from nnc.backends.cpu.builder import CpuBuilder

# Below this many multiplications, a task costs less than handing it to another core.
MIN_TASK_WORK = 1 << 17
# The decode kernel makes a separate pass over the keys for each query, while they are in the cache.
MAX_DECODE_QUERIES = 3
# The gradient kernel splits each key head's queries until there are this many tasks. A split has
# its own partial sums of dk and dv, so it needs many queries to be worthwhile.
WANTED_TASKS, QUERIES_PER_SPLIT = 64, 256


def emit(builder: CpuBuilder, y: Region, job: Attention) -> bool:
    """Emit fused attention, or return False if neither kernel suits.

    With too many queries for the decode kernel and too few to fill half of the flash kernel's
    vector lanes, separate matrix products are faster.
    """
    (group, queries), real = job.q.shape[2:4], job.k.dtype
    if not all(0 < x.shape[-1] <= lib.NNC_MAX_ATTENTION_FEATURES for x in (job.k, job.v)):
        return False
    is_dense = job.k.strides[-1] == job.v.strides[-1] == 1
    if group == 1 and queries <= MAX_DECODE_QUERIES and job.k.size and is_dense:
        _emit_decode(builder, y, job)
    elif 2 * queries >= builder.library.registers(real).lanes:  # a lane for each query
        _launch(builder, "flash_attention", y, job)
    else:
        return False
    return True


def _emit_decode(builder: CpuBuilder, y: Region, job: Attention) -> None:
    """Compute a softmax for each split of the keys, then rescale all to their common maximum."""
    splits, features = ceil_div(job.k.shape[-2], lib.NNC_KEYS_PER_SPLIT), y.shape[-1]
    rows, real = y.shape[:-1], job.k.dtype
    results = builder.scratch((*rows, splits, features + 2), real)
    _launch(builder, "decode_attention", results.reshape((*rows, splits * (features + 2))), job)
    sums, maxima = results[..., :-1], results[..., -1:]
    if splits > 1:
        row_max = builder.reduced("max", (*rows, 1, 1), real, maxima)
        rescale = builder.mapped("attention_exp", real, [maxima, row_max])
        sums = builder.reduced("products", (*rows, 1, features + 1), real, sums, y=rescale)
    builder.map(job.normalize_formula, y, [sums[..., 0, :-1], sums[..., 0, -1:]])


def emit_gradients(
    builder: CpuBuilder, job: Attention, dy: Region, gradients: Sequence[Region | None]
) -> bool:
    """Emit the `gradients` of q, k and v, or return False if the flash kernel does not suit."""
    (batch, key_heads, group, queries, _), keys, real = job.q.shape, job.k.shape[-2], job.k.dtype
    panel = builder.library.panel_columns(real)
    if not (
        all(x.size and x.shape[-1] <= lib.NNC_MAX_GRADIENT_FEATURES for x in (job.q, job.v))
        and keys * panel * real.itemsize <= lib.NNC_ATTENTION_WEIGHT_BYTES
        and 2 * queries >= builder.library.registers(real).lanes
    ):
        return False
    splits = max(min(WANTED_TASKS // (batch * key_heads), group * queries // QUERIES_PER_SPLIT), 1)
    dq, *summed = gradients
    tasks = (batch, key_heads, splits)
    sums = [
        x and builder.scratch((*tasks, ceil_div(x.shape[-1], panel), keys, panel), real)
        for x in summed
    ]
    _launch(builder, "flash_attention_gradient", dq, job, dy, sums, splits)
    for gradient, runs in zip(summed, sums, strict=True):
        if gradient and runs:
            for run, first in enumerate(range(0, gradient.shape[-1], panel)):
                target = gradient[..., first : first + panel]
                terms = runs[:, :, :, run, :, : target.shape[-1]]
                if splits > 1:
                    builder.reduce("sum", target, terms)
                else:
                    builder.copy(target, terms)
    return True


def _launch(
    builder: CpuBuilder,
    kernel: str,
    y: Region | None,
    job: Attention,
    dy: Region | None = None,
    sums: Sequence[Region | None] = (),
    splits: int = 1,
) -> None:
    real, operands = job.k.dtype, (y, job.q, job.k, job.v, job.keep, job.bias, dy)
    queries, key_features = job.q.shape[-2:]
    keys, value_features = job.v.shape[-2:]
    panel = min(queries, builder.library.panel_columns(real))
    multiplications = panel * max(keys, 1) * (key_features + value_features)
    corners = [x and x.strided(x.shape[:3], x.strides[:3]) for x in operands]
    fields = {
        "heads": loop_nest(coalesce(axes_of(job.q.shape[:3], corners)[::-1])),
        "operands": [
            (*(stride * x.dtype.itemsize for stride in x.strides[-2:]), DTYPE_CODES[x.dtype])
            if x
            else ()
            for x in operands
        ],
        "queries": queries,
        "keys": keys,
        "key_features": key_features,
        "value_features": value_features,
        "causal_offset": job.causal_offset,
        "panels_per_task": max(MIN_TASK_WORK // multiplications, 1),
        "group": job.q.shape[2],
        "query_splits": splits,
        "factor": job.scale,
        "fill": job.fill,
        "guard": getattr(lib, f"NNC_GUARD_{job.guard.upper()}"),
    }
    builder.launch(kernel, real, "nnc_attention", fields, *operands, *sums)

"""Plans the fused kernels of attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nnc.backends.axes import DTYPE_CODES, axes_of, ceil_div, joined, walk
from nnc.backends.lowering.attention import Attention
from nnc.backends.region import Region
from nnc.native import lib

if TYPE_CHECKING:
    from nnc.backends.cpu.builder import CpuBuilder

# Below this many multiplications, a task costs less than handing it to another core.
SMALLEST_TASK = 1 << 17
# Each of these takes a pass of its own over the keys, while they are in the cache.
MOST_LONE_QUERIES = 3
# The gradients split a key head into parts until there are this many tasks. A part has sums of its
# own for dk and dv, which must stand for many queries.
WANTED_TASKS, QUERIES_PER_PART = 64, 256


def emit(builder: CpuBuilder, y: Region, job: Attention) -> bool:
    """Whether a kernel suits. Between the two, products serve better."""
    (group, queries), real = job.q.shape[2:4], job.k.dtype
    if not all(0 < x.shape[-1] <= lib.NNC_MAX_ATTENTION_FEATURES for x in (job.k, job.v)):
        return False
    is_dense = job.k.strides[-1] == job.v.strides[-1] == 1
    if group == 1 and queries <= MOST_LONE_QUERIES and job.k.size and is_dense:
        _emit_in_parts(builder, y, job)
    elif 2 * queries >= builder.library.registers(real).lanes:  # it spends a lane on each query
        _launch(builder, "flash_attention", y, job)
    else:
        return False
    return True


def _emit_in_parts(builder: CpuBuilder, y: Region, job: Attention) -> None:
    """Each part of the keys gets a softmax of its own, and these are brought to one peak."""
    parts, features = ceil_div(job.k.shape[-2], lib.NNC_KEYS_PER_SPLIT), y.shape[-1]
    rows, real = y.shape[:-1], job.k.dtype
    results = builder.scratch((*rows, parts, features + 2), real)
    _launch(builder, "decode_attention", results.reshape((*rows, parts * (features + 2))), job)
    sums, peaks = results[..., :-1], results[..., -1:]
    if parts > 1:
        top = builder.reduced("max", (*rows, 1, 1), real, peaks)
        shares = builder.mapped("attention_exp", real, [peaks, top])
        sums = builder.reduced("products", (*rows, 1, features + 1), real, sums, y=shares)
    builder.map(job.normalize_formula, y, [sums[..., 0, :-1], sums[..., 0, -1:]])


def emit_gradients(
    builder: CpuBuilder, job: Attention, dy: Region, gradients: Sequence[Region | None]
) -> bool:
    """Whether the kernel suits. `gradients` are those of q, k and v."""
    (batch, key_heads, group, queries, _), keys, real = job.q.shape, job.k.shape[-2], job.k.dtype
    registers = builder.library.registers(real)
    panel = registers.lanes * registers.tile_vectors
    if not (
        all(x.size and x.shape[-1] <= lib.NNC_MAX_GRADIENT_FEATURES for x in (job.q, job.v))
        and keys * panel * real.itemsize <= lib.NNC_ATTENTION_WEIGHT_BYTES
        and 2 * queries >= registers.lanes
    ):
        return False
    parts = max(min(WANTED_TASKS // (batch * key_heads), group * queries // QUERIES_PER_PART), 1)
    dq, *summed = gradients
    sums = [
        x
        and builder.scratch(
            (batch, key_heads, parts, ceil_div(x.shape[-1], panel), keys, panel), real
        )
        for x in summed
    ]
    _launch(builder, "flash_attention_gradient", dq, job, dy, sums, parts)
    for gradient, runs in zip(summed, sums, strict=True):
        if gradient and runs:
            for run, first in enumerate(range(0, gradient.shape[-1], panel)):
                target = gradient[..., first : first + panel]
                terms = runs[:, :, :, run, :, : target.shape[-1]]
                if parts > 1:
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
    parts: int = 1,
) -> None:
    real, operands = job.k.dtype, (y, job.q, job.k, job.v, job.keep, job.bias, dy)
    (keys, key_features), queries, value_features = (
        job.k.shape[-2:],
        job.q.shape[-2],
        job.v.shape[-1],
    )
    registers = builder.library.registers(real)
    panel = min(queries, registers.lanes * registers.tile_vectors)
    multiplications = panel * max(keys, 1) * (key_features + value_features)
    corners = [x and x.strided(x.shape[:3], x.strides[:3]) for x in operands]
    fields = {
        "heads": walk(joined(axes_of(job.q.shape[:3], corners)[::-1])),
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
        "panels_per_task": max(SMALLEST_TASK // multiplications, 1),
        "group": job.q.shape[2],
        "query_splits": parts,
        "factor": job.scale,
        "fill": job.fill,
        "guard": getattr(lib, f"NNC_GUARD_{job.guard.upper()}"),
    }
    builder.launch(kernel, real, "nnc_attention", fields, *operands, *sums)

"""Plans the flash attention and decode attention kernels."""

from __future__ import annotations

from collections.abc import Sequence

from nnc.backends.axes import DTYPE_CODES, Axis, ceil_div, coalesce, even_step, loop_nest
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.cpu.tiling import WIDEST_VECTOR
from nnc.backends.lowering.attention import Attention
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.core.traced import larger, smaller
from nnc.native import lib

# Below this many multiplications, a task costs less than handing it to another core.
MIN_TASK_WORK = 1 << 17
# The decode kernel takes this many queries even where they would fill the flash kernel's vectors.
MAX_DECODE_QUERIES = 3
# The decode kernel splits the keys until there are DECODE_TASKS. A split has its own partial sums,
# so it needs some keys to be worthwhile.
DECODE_TASKS, MIN_SPLIT_KEYS = 32, 128
# The gradient kernel splits each key head's queries until there are this many tasks. A split has
# its own partial sums of dk and dv, so it needs many queries to be worthwhile.
WANTED_TASKS, QUERIES_PER_SPLIT = 64, 256
# Rows that lie a multiple of CONFLICTING_STRIDE bytes apart fall into few sets of the caches, which
# slows the flash kernel by a fifth. A dense copy pays if at least MIN_COPY_READERS queries read it.
CONFLICTING_STRIDE, MIN_COPY_READERS = 2048, 128
_ABSENT = Layout((1,) * 5, (0,) * 5, DType.FLOAT32)


def emit(builder: CpuPrimitives, y: Region, job: Attention) -> bool:
    """Emit fused attention, or return False if neither kernel suits.

    The flash kernel needs enough queries to fill half of its vector lanes. The decode kernel takes
    fewer, if the features of each key and value are adjacent.
    """
    k, v, queries = job.k, job.v, job.q.shape[3]
    if not all(0 < x.shape[-1] <= lib.NNC_MAX_ATTENTION_FEATURES for x in (k, v)):
        return False
    fills_lanes = 2 * queries >= builder.library.registers(k.dtype).lanes
    is_dense = k.strides[-1] == v.strides[-1] == 1
    if is_dense and k.size and (queries <= MAX_DECODE_QUERIES or not fills_lanes):
        _emit_decode(builder, y, job)
    elif fills_lanes:
        readers = job.q.shape[2] * queries
        k, v = (_without_conflicts(builder, x, readers) for x in (k, v))
        _emit_flash(builder, "flash_attention", y, job._replace(k=k, v=v))
    else:
        return False
    return True


def _without_conflicts(builder: CpuPrimitives, x: Region, readers: int) -> Region:
    """Return keys or values, or a dense copy if their rows would evict each other from L2."""
    keys, features = x.shape[3:]
    stride = x.strides[3] * x.dtype.itemsize
    conflicts = x.strides[3] > features and stride % CONFLICTING_STRIDE == 0
    evicts = conflicts and 2 * keys * stride >= builder.library.cache_bytes
    return builder.copied(x, x.dtype) if evicts and readers >= MIN_COPY_READERS else x


def _emit_decode(builder: CpuPrimitives, y: Region, job: Attention) -> None:
    batch, key_heads, group, queries, features = y.shape
    keys, real = job.k.shape[3], job.k.dtype
    longest = larger(batch * key_heads * keys // DECODE_TASKS, MIN_SPLIT_KEYS)
    step = even_step(keys, smaller(longest, lib.NNC_MAX_SPLIT_KEYS), WIDEST_VECTOR)
    rows = batch * key_heads * ceil_div(keys, step) * group * queries
    partials = builder.scratch((rows, features + 2), real)
    operands = (y, job.q, job.k, job.v, job.keep, job.bias, None)
    fields = {**_fields(job, operands, head_axes=2), "split_keys": step}
    builder.launch("decode_attention", real, "nnc_attention", fields, *operands, partials)


def emit_gradients(
    builder: CpuPrimitives, job: Attention, dy: Region, gradients: Sequence[Region | None]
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
    splits = larger(
        smaller(WANTED_TASKS // (batch * key_heads), group * queries // QUERIES_PER_SPLIT), 1
    )
    dq, *summed = gradients
    runs = ceil_div(max(job.k.shape[-1], job.v.shape[-1]), panel)
    if splits == 1 and (1 + runs) * keys * panel * real.itemsize <= lib.NNC_ATTENTION_WEIGHT_BYTES:
        _emit_flash(builder, "flash_attention_gradient", dq, job, [dy, *summed])
        return True
    tasks = (batch, key_heads, splits)
    sums = [
        x and builder.scratch((*tasks, ceil_div(x.shape[-1], panel), keys, panel), real)
        for x in summed
    ]
    _emit_flash(builder, "flash_attention_gradient", dq, job, [dy], sums, splits)
    for gradient, partial in zip(summed, sums, strict=True):
        if gradient and partial:
            for run, first in enumerate(range(0, gradient.shape[-1], panel)):
                target = gradient[..., first : first + panel]
                terms = partial[:, :, :, run, :, : target.shape[-1]]
                if splits > 1:
                    builder.reduce("sum", target, terms)
                else:
                    builder.copy(target, terms)
    return True


def _emit_flash(
    builder: CpuPrimitives,
    kernel: str,
    y: Region | None,
    job: Attention,
    others: Sequence[Region | None] = (),
    sums: Sequence[Region | None] = (),
    splits: int = 1,
) -> None:
    """The gradient's `others` are dy, and then dk and dv unless it has partial `sums` for those."""
    real, operands = job.k.dtype, (y, job.q, job.k, job.v, job.keep, job.bias, *others)
    panel = min(job.q.shape[3], builder.library.panel_columns(real))
    multiplications = panel * max(job.k.shape[3], 1) * (job.k.shape[4] + job.v.shape[4])
    fields = {
        **_fields(job, operands, head_axes=3),
        "panels_per_task": max(MIN_TASK_WORK // multiplications, 1),
        "query_splits": splits,
        "sums_in_scratch": bool(sums),
    }
    builder.launch(kernel, real, "nnc_attention", fields, *operands, *sums)


def _fields(job: Attention, operands: Sequence[Region | None], head_axes: int) -> dict[str, object]:
    """The fields that all kernels take. The loop over heads covers the first `head_axes` axes."""
    strides, layouts = [], []
    for x in operands:
        shape, steps, dtype = x.layout if x else _ABSENT
        width = dtype.itemsize
        strides.append([step * width * (size > 1) for size, step in zip(shape, steps, strict=True)])
        layouts.append((steps[3] * width, steps[4] * width, DTYPE_CODES[dtype], steps[2] * width))
    sizes = job.q.shape[:head_axes]
    heads = [Axis(*axis) for axis in zip(sizes, zip(*strides, strict=True), strict=False)]
    _, _, group, queries, key_features = job.q.shape
    return {
        "heads": loop_nest(coalesce(axis for axis in heads[::-1] if axis.size != 1)),
        "operands": layouts,
        "queries": queries,
        "keys": job.v.shape[3],
        "key_features": key_features,
        "value_features": job.v.shape[4],
        "causal_offset": job.causal_offset,
        "group": group,
        "factor": job.scale,
        "fill": job.fill,
        "guard": getattr(lib, f"NNC_GUARD_{job.guard.upper()}"),
    }

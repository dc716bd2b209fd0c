"""Plans attention, whose products take 16-bit operands as they are.

A few queries take the decode kernel. Otherwise cuBLAS computes the scores of a block of queries,
one kernel turns them into weights, and cuBLAS multiplies those with the values. The backward
recomputes the scores, and one kernel makes both the weights and the scores' gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from nnc.backends.axes import DTYPE_CODES, Axis, ceil_div, coalesce, loop_nest
from nnc.backends.cuda.contraction import WORKSPACE_BYTES
from nnc.backends.cuda.maps import REAL
from nnc.backends.lowering.attention import Attention, multiply, transposed
from nnc.backends.lowering.primitives import NO_EPILOGUE, Primitives, compute_dtype
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.native import lib

if TYPE_CHECKING:
    from nnc.backends.cuda.builder import CudaBuilder

_GUARDS = {
    "hidden": lib.NNC_CUDA_GUARD_HIDDEN,
    "nan": lib.NNC_CUDA_GUARD_NAN,
    "none": lib.NNC_CUDA_GUARD_NONE,
}
# Each query of the decode kernel reads all keys for itself, so more queries are left to cuBLAS.
_DECODE_QUERIES = 4
# Keys are split until the decode kernel has this many blocks, but not into parts shorter than this.
_DECODE_BLOCKS, _SHORTEST_PART = 512, 256
# A part's scores lie in shared memory.
_LONGEST_PART = 2048
# Causal attention skips hidden scores a block at a time. Shorter ones would cost more in launches.
_SHORTEST_CAUSAL_BLOCK = 512
# Rows of scores start at multiples of this many elements, for wide accesses and for tensor cores.
_ROW_ALIGNMENT = 8


def _suits(job: Attention) -> bool:
    is_short = job.k.shape[3] < 2**30  # the kernels count keys in 32 bits
    return (
        compute_dtype(job.q.dtype) is REAL
        and is_short
        and bool(job.q.size and job.k.size and job.v.size)
    )


def _launch(
    builder: Primitives,
    kernel: str,
    job: Attention,
    own: Sequence[Region | None],
    shared: Collection[int] = (),
    **fields: Any,
) -> None:
    """Emits a kernel that takes `nnc_cuda_attention`. The last axis of each operand is its keys'.

    The axis before that is the queries', except in the operands at the positions `shared`. Those
    are the same for all queries, and have their features there.
    """
    operands = [job.keep, job.bias, *own]

    def axis(index: int, skipped: Collection[int] = ()) -> Axis:
        strides = (
            x.strides[index] * x.dtype.itemsize
            if x and x.shape[index] > 1 and i not in skipped
            else 0
            for i, x in enumerate(operands)
        )
        return Axis(job.q.shape[index], tuple(strides))

    heads = coalesce(axis(index) for index in (2, 1, 0) if job.q.shape[index] > 1)
    fields = {
        "rows": loop_nest([axis(3, shared), *heads]),
        "keys": job.k.shape[3],
        "key_strides": [each.strides[-1] * each.dtype.itemsize if each else 0 for each in operands],
        "causal_offset": job.causal_offset,
        "depth": job.q.shape[4],
        "value_depth": job.v.shape[4],
        "dtypes": [DTYPE_CODES[each.dtype if each else REAL] for each in operands],
        "scale": job.scale,
        "fill": job.fill,
        "guard": _GUARDS[job.guard],
        **fields,
    }
    builder.launch(kernel, REAL, "nnc_cuda_attention", fields, *operands)


def _emit_decode(builder: Primitives, y: Region, job: Attention) -> None:
    def with_adjacent_features(x: Region) -> Region:
        return x if x.strides[4] == 1 or x.shape[4] == 1 else builder.copied(x, x.dtype)

    q, k, v = map(with_adjacent_features, (job.q, job.k, job.v))
    rows, keys = y.size // y.shape[4], k.shape[3]
    keys_per_part = max(ceil_div(keys, ceil_div(_DECODE_BLOCKS, rows)), _SHORTEST_PART)
    keys_per_part = min(keys_per_part, _LONGEST_PART)
    parts = ceil_div(keys, keys_per_part)
    partial = builder.scratch((*y.shape[:4], parts * (y.shape[4] + 2)), REAL) if parts > 1 else None
    result = y if y.strides[4] == 1 else builder.scratch(y.shape, y.dtype)
    own = [q, *(transposed(x) for x in (k, v)), result, partial]
    fields = {"keys_per_part": keys_per_part, "part_count": parts}
    _launch(builder, "decode_attention", job, own, shared=(3, 4), **fields)
    if partial:
        _launch(builder, "merge_attention", job, [None] * 3 + own[3:], shared=(), **fields)
    builder.copy(y, result)


def _blocks(builder: Primitives, job: Attention) -> Iterator[tuple[Attention, int, int]]:
    """Yields each block of queries as an attention of its own, with its start and its stop."""
    for first, stop in job.query_blocks(WORKSPACE_BYTES, _SHORTEST_CAUSAL_BLOCK):
        keys = min(stop + job.causal_offset, job.k.shape[3])
        # With no key at all, a guard of "none" must still give NaN, so one hidden key remains.
        keys = max(keys, 1)
        keep, bias = (x and x.along(3, first, stop).along(4, 0, keys) for x in (job.keep, job.bias))
        block = job._replace(
            q=job.q.along(3, first, stop),
            k=job.k.along(3, 0, keys),
            v=job.v.along(3, 0, keys),
            keep=keep,
            bias=bias,
            causal_offset=job.causal_offset + first,
        )
        with builder.scope():
            yield block, first, stop


def _per_score(builder: Primitives, block: Attention, dtype: DType) -> Region:
    keys = block.k.shape[3]
    pitch = ceil_div(keys, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    return builder.scratch((*block.q.shape[:4], pitch), dtype).along(4, 0, keys)


def _products(builder: Primitives, block: Attention, per_query: Region, per_key: Region) -> Region:
    scores = _per_score(builder, block, REAL)
    multiply(builder, scores, per_query, transposed(per_key))
    return scores


def emit(builder: Primitives, y: Region, job: Attention) -> bool:
    if not _suits(job):
        return False
    features = max(job.q.shape[4], job.v.shape[4])
    if job.q.shape[3] <= _DECODE_QUERIES and features <= lib.NNC_CUDA_DECODE_FEATURES:
        _emit_decode(builder, y, job)
        return True
    for block, first, stop in _blocks(builder, job):
        result, scores = y.along(3, first, stop), _products(builder, block, block.q, block.k)
        weights = scores if y.dtype is REAL else _per_score(builder, block, y.dtype)
        totals = builder.scratch((*result.shape[:4], 1), REAL) if job.guard == "hidden" else None
        _launch(builder, "attention_softmax", block, [scores, weights, totals])
        multiply(builder, result, weights, block.v)
        if totals:
            unmasked = block._replace(keep=None, bias=None)
            _launch(
                builder, "clear_hidden_queries", unmasked, [None, None, totals, None, None, result]
            )
    return True


def emit_gradients(
    builder: CudaBuilder, job: Attention, dy: Region, gradients: Sequence[Region | None]
) -> bool:
    if not _suits(job):
        return False
    dq, dk, dv = gradients
    dtype = job.q.dtype
    # A hidden score's gradient of 0 must not turn into NaN at a key or query that is not finite.
    finite_q, finite_k = (dk and builder.like(job.q)), (dq and builder.like(job.k))
    builder.side_by_side(
        functools.partial(builder.map, "finite_or_zero", finite, [x])
        for finite, x in ((finite_q, job.q), (finite_k, job.k))
        if finite
    )
    # Several blocks add to the gradients of k and v. They do so in float32, to round only once.
    blocks = list(job.query_blocks(WORKSPACE_BYTES, _SHORTEST_CAUSAL_BLOCK))
    accumulates = len(blocks) > 1 or job.q.shape[3] + job.causal_offset < job.k.shape[3]
    k_sum, v_sum = sums = [
        x and (builder.like(x, REAL) if accumulates and dtype is not REAL else x) for x in (dk, dv)
    ]
    for total in filter(None, sums if accumulates else ()):
        builder.fill(total, 0)

    def add_to(total: Region, per_score: Region, per_query: Region) -> None:
        part = total.along(3, 0, per_score.shape[4])
        epilogue = NO_EPILOGUE.plus(part if accumulates else None)
        multiply(builder, part, transposed(per_score), per_query, epilogue)

    for block, first, stop in _blocks(builder, job):
        block_dy, scores = dy.along(3, first, stop), _products(builder, block, block.q, block.k)
        weights = v_sum and (scores if dtype is REAL else _per_score(builder, block, dtype))
        dweights = dscores = None
        if dq or dk:
            dweights = dscores = _products(builder, block, block_dy, block.v)
            # The scores' gradients are far smaller than dy, and would underflow in float16.
            if dtype is DType.BFLOAT16:
                dscores = _per_score(builder, block, dtype)
        _launch(builder, "attention_softmax", block, [scores, weights, None, dweights, dscores])
        if v_sum and weights:
            add_to(v_sum, weights, block_dy)
        if k_sum and dscores and finite_q:
            add_to(k_sum, dscores, finite_q.along(3, first, stop))
        if dq and dscores and finite_k:
            multiply(
                builder, dq.along(3, first, stop), dscores, finite_k.along(3, 0, dscores.shape[4])
            )
    for target, summed in zip((dk, dv), sums, strict=True):
        if target and summed:
            builder.copy(target, summed)
    return True

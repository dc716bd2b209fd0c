"""Attention: a backend's fused kernel (flash attention) if it has one, and else GEMMs and maps.

The fallback takes a block of queries at a time, so its memory is linear in the sequence length. The
backward recomputes each block's softmax instead of storing it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnc import cmd
from nnc.backends.axes import even_step
from nnc.backends.lowering.primitives import NO_EPILOGUE, Epilogue, Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.core.dtypes import DType

# With fewer queries than this, a block would read the keys faster than it multiplies them.
_SHORTEST_BLOCK = 64
# With this many blocks, causal attention computes only 9/16 of the scores.
_CAUSAL_BLOCKS = 8
_NORMALIZE_FORMULAS = {
    "hidden": "attention_normalize",
    "nan": "guarded_attention_normalize",
    "none": "divide",
}


class Attention(NamedTuple):
    """The operands and settings of one attention call.

    Operands have the axes [batch, key head, query head within its group, position, feature].
    """

    q: Region
    k: Region
    v: Region
    keep: Region | None
    bias: Region | None
    """Added to the scores, after `fill` has replaced those that are not kept."""
    fill: float
    guard: str
    scale: float
    causal_offset: int
    """Query `i` sees no key beyond `i + causal_offset`."""

    @property
    def normalize_formula(self) -> str:
        """The formula that divides by the sum of a query's exponentials, under `guard`."""
        return _NORMALIZE_FORMULAS[self.guard]

    def widened(self, builder: Primitives) -> Attention:
        """Converts `k` and `v` to the compute dtype."""
        k, v = (builder.converted(x, compute_dtype(x.dtype)) for x in (self.k, self.v))
        return self._replace(k=k, v=v)

    def query_blocks(self, most_bytes: int, shortest: int) -> Iterator[tuple[int, int]]:
        """Yields the start and stop of each block of queries, whose scores fit `most_bytes`."""
        batch, key_heads, group, queries, _ = self.q.shape
        keys, itemsize = self.k.shape[3], compute_dtype(self.k.dtype).itemsize
        most = most_bytes // max(batch * key_heads * group * keys * itemsize, 1)
        if self.causal_offset < keys - 1:
            most = min(most, max(max(queries, self.causal_offset) // _CAUSAL_BLOCKS, shortest))
        step = even_step(max(queries, 1), max(most, _SHORTEST_BLOCK))
        for first in range(0, queries, step):
            yield first, min(first + step, queries)

    @staticmethod
    def of(
        builder: Primitives,
        command: cmd.scaled_dot_product_attention,
        q: Region,
        k: Region,
        v: Region,
        mask: Region | None,
        keep: Region | None = None,
    ) -> Attention:
        """Groups a call's operands by key head.

        `k` and `v` are converted to the compute dtype, unless the builder's kernels take 16 bits.
        """
        (queries, depth), keys, real = q.shape[-2:], k.shape[-2], compute_dtype(q.dtype)
        if isinstance(builder, FusesAttention) and builder.attends_in_16_bits:
            real = k.dtype
        if mask and mask.dtype is DType.BOOL:
            keep, mask = mask, None
        keep, bias = (
            x and _grouped(x.broadcast_to((*q.shape[:-1], keys)), k) for x in (keep, mask)
        )
        return Attention(
            _grouped(q, k),
            _grouped(builder.converted(k, real), k),
            _grouped(builder.converted(v, real), k),
            keep,
            bias,
            -math.inf if command.fill is None else command.fill,
            # Without keys there are no weights that could be NaN, and the empty sum is zero.
            command.guard if keys else "hidden",
            command.factor(depth),
            command.reach(queries, keys),
        )


class FusesAttention:
    """A builder that has fused attention kernels."""

    attends_in_16_bits = False

    def emit_attention(self, y: Region, job: Attention) -> bool:
        """Emits the forward as a fused kernel, or returns False if none suits."""
        raise NotImplementedError

    def emit_attention_gradients(
        self, job: Attention, dy: Region, gradients: Sequence[Region | None]
    ) -> bool:
        """Emits the gradients of q, k and v as a fused kernel, or returns False if none suits."""
        raise NotImplementedError


def _grouped(x: Region, k: Region) -> Region:
    """Splits the heads by key head. This avoids `reshape`, since it runs for every new length."""
    if x.rank == 3:
        return x[:, None, None]
    (batch, heads, *sizes), (outer, step, *steps), key_heads = x.shape, x.strides, k.shape[1]
    group = heads // max(key_heads, 1)
    return x.strided((batch, key_heads, group, *sizes), (outer, group * step, step, *steps))


def multiply(
    builder: Primitives, c: Region, a: Region, b: Region, epilogue: Epilogue = NO_EPILOGUE
) -> None:
    """Emits `c = a @ b`. If `c` has one head for each key head, it sums over the group."""
    epilogue = epilogue.viewed(c.shape, lambda addend: addend[..., None])
    builder.contract(c[..., None], a[..., None, :], transposed(b)[..., None, :, :], epilogue)


def transposed(x: Region) -> Region:
    return x.permute((0, 1, 2, 4, 3))


class _QueryBlock:
    """A block of queries. Their softmax over the visible keys is `exponentials / totals`."""

    def __init__(self, builder: Primitives, job: Attention, first: int, stop: int) -> None:
        self._builder, self._job, self._real = builder, job, job.k.dtype
        self._first, self._stop = first, stop
        self._key_count = min(max(stop + job.causal_offset, 0), job.k.shape[3])
        self.scaled_q = builder.scratch(self.queries(job.q).shape, self._real)
        builder.map("scale", self.scaled_q, [self.queries(job.q)], job.scale)

        self.exponentials = scores = self.product(self.scaled_q, transposed(self.keys(job.k)))
        self.apply_keep_mask(scores, job.fill)
        if job.bias:
            builder.map("biased_score", scores, [scores, self.scores(job.bias)])
        self.apply_causal_mask(scores, -math.inf)
        column = (*scores.shape[:-1], 1)
        maxima = builder.reduced("max", column, self._real, scores)
        formula = "guarded_attention_exp" if job.guard == "nan" else "attention_exp"
        builder.map(formula, self.exponentials, [scores, maxima])
        self.totals = builder.reduced("sum", column, self._real, self.exponentials)

    def queries(self, x: Region) -> Region:
        return x.along(3, self._first, self._stop)

    def keys(self, x: Region) -> Region:
        return x.along(3, 0, self._key_count)

    def scores(self, x: Region) -> Region:
        """Returns this block's part of a region that broadcasts to all scores."""
        x = x if x.shape[3] == 1 else self.queries(x)
        return x.along(4, 0, min(self._key_count, x.shape[4]))

    def product(self, a: Region, b: Region) -> Region:
        c = self._builder.scratch((*a.shape[:-1], b.shape[-1]), self._real)
        multiply(self._builder, c, a, b)
        return c

    def apply_keep_mask(self, scores: Region, fill: float) -> None:
        if self._job.keep:
            self._builder.map("kept_score", scores, [scores, self.scores(self._job.keep)], fill)

    def apply_causal_mask(self, scores: Region, fill: float) -> None:
        builder, job = self._builder, self._job
        seen_by_all = max(self._first + job.causal_offset + 1, 0)
        if seen_by_all < self._key_count:
            corner = scores[..., seen_by_all:]
            rows = builder.arange(self._stop - self._first, self._real)
            inputs = [corner, rows[:, None], rows[: corner.shape[-1]]]
            builder.map(
                "causal_score", corner, inputs, self._first + job.causal_offset - seen_by_all, fill
            )


def _blocks(builder: Primitives, job: Attention) -> Iterator[_QueryBlock]:
    """Yields the blocks of queries. Scratch memory is released after each one."""
    for first, stop in job.query_blocks(builder.slab_bytes, _SHORTEST_BLOCK):
        with builder.scope():
            yield _QueryBlock(builder, job, first, stop)


@lowerings.forward(cmd.scaled_dot_product_attention)
def _attention(
    builder: Primitives, command: cmd.scaled_dot_product_attention, y: Region, **inputs: Region
) -> None:
    job, y = Attention.of(builder, command, **inputs), _grouped(y, inputs["k"])
    if isinstance(builder, FusesAttention) and builder.emit_attention(y, job):
        return
    job = job.widened(builder)
    for block in _blocks(builder, job):
        weighted_values = block.product(block.exponentials, block.keys(job.v))
        builder.map(job.normalize_formula, block.queries(y), [weighted_values, block.totals])


@lowerings.backward(cmd.scaled_dot_product_attention)
def _attention_backward(
    builder: Primitives,
    command: cmd.scaled_dot_product_attention,
    dy: Region,
    q: Region,
    k: Region,
    v: Region,
    mask: Region | None,
    dq: Region | None,
    dk: Region | None,
    dv: Region | None,
    dmask: Region | None,
    keep: Region | None = None,
    dkeep: None = None,
) -> None:
    job, real = Attention.of(builder, command, q, k, v, mask, keep), compute_dtype(q.dtype)
    gradients = [x and _grouped(x, k) for x in (dq, dk, dv)]
    # `dmask` is a sum of the scores' gradients, which a fused kernel never stores.
    if (
        not dmask
        and isinstance(builder, FusesAttention)
        and builder.emit_attention_gradients(job, _grouped(dy, k), gradients)
    ):
        return
    job = job.widened(builder)
    # Every block adds to these gradients. They accumulate in the compute dtype, so that they are
    # rounded only once.
    summed = dk, dv, dmask
    sums = [x and (x if x.dtype is real else builder.like(x, real)) for x in summed]
    for total in filter(None, sums):
        builder.fill(total, 0)
    k_sum, v_sum, mask_sum = sums
    # A hidden score's gradient of 0 must not turn into NaN at a key or query that is not finite.
    finite_k = dq and builder.mapped("finite_or_zero", real, [job.k])

    def accumulate(total: Region, block: _QueryBlock, per_score: Region, per_query: Region) -> None:
        part = block.keys(_grouped(total, k))
        multiply(builder, part, transposed(per_score), per_query, Epilogue((part,)))

    for block in _blocks(builder, job):
        weights = block.exponentials
        block_dy = builder.converted(block.queries(_grouped(dy, k)), real)
        builder.map(job.normalize_formula, weights, [block.exponentials, block.totals])
        if v_sum:
            accumulate(v_sum, block, weights, block_dy)
        if not (dq or dk or dmask):
            continue
        dscores = dweights = block.product(block_dy, transposed(block.keys(job.v)))
        weighted = builder.reduced("products", block.totals.shape, real, dweights, y=weights)
        builder.map("softmax_gradient", dscores, [dweights, weights, weighted])
        block.apply_causal_mask(dscores, 0)
        if mask_sum:
            _add_to_broadcast(builder, block.scores(_grouped_mask(mask_sum, q, k)), dscores)
        block.apply_keep_mask(dscores, 0)
        if k_sum:
            builder.map("finite_or_zero", block.scaled_q, [block.scaled_q])
            accumulate(k_sum, block, dscores, block.scaled_q)
        if dq and finite_k:
            dscaled = block.product(dscores, block.keys(finite_k))
            builder.map("scale", block.queries(_grouped(dq, k)), [dscaled], job.scale)

    for gradient, in_real in zip(summed, sums, strict=True):
        if gradient and in_real:
            builder.copy(gradient, in_real)


def _grouped_mask(mask: Region, q: Region, k: Region) -> Region:
    """Like `_grouped`, but keeps size 1 on the axes along which `mask` is broadcast."""
    mask = mask.reshape((1,) * (q.rank - mask.rank) + mask.shape)
    return mask[:, :, None] if q.rank == 4 and mask.shape[1] == 1 else _grouped(mask, k)


def _add_to_broadcast(builder: Primitives, total: Region, terms: Region) -> None:
    """Adds `terms` to `total`, summing over the axes along which `total` is broadcast."""
    if total.size and terms.size:
        if total.shape != terms.shape:
            terms = builder.reduced("sum", total.shape, total.dtype, terms)
        builder.map("ewsum", total, [total, terms])

"""Attention, a block of queries at a time, so that memory is linear in the sequence's length."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from nnc import cmd
from nnc.backends.axes import even_step
from nnc.backends.lowering.primitives import NO_EPILOGUE, Epilogue, Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.core.dtypes import DType

# With fewer queries than this, a block would read the keys faster than it multiplies them.
_SHORTEST_BLOCK = 64
# In this many blocks, causal attention computes 9/16 of the scores.
_CAUSAL_BLOCKS = 8
_SHARES = {"hidden": "attention_normalize", "nan": "guarded_attention_normalize", "none": "divide"}


class Attention(NamedTuple):
    """Operands are [batch, key head, head among those that share it, position, feature]."""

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
    """Query `i` sees no key beyond `i + reach`."""

    @property
    def normalize_formula(self) -> str:
        """The formula that divides by the total of a query's powers."""
        return _SHARES[self.guard]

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
        """`k` and `v` get the compute dtype."""
        (queries, depth), keys, real = q.shape[-2:], k.shape[-2], compute_dtype(q.dtype)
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


@runtime_checkable
class FusesAttention(Protocol):
    def emit_attention(self, y: Region, job: Attention) -> bool:
        """Emit the forward as one kernel, or decline."""

    def emit_attention_gradients(
        self, job: Attention, dy: Region, gradients: Sequence[Region | None]
    ) -> bool:
        """The same for the gradients of q, k and v."""


def _grouped(x: Region, k: Region) -> Region:
    if x.rank == 3:
        return x[:, None, None]
    return x.reshape((x.shape[0], k.shape[1], x.shape[1] // max(k.shape[1], 1), *x.shape[2:]))


def _multiply(
    builder: Primitives, c: Region, a: Region, b: Region, epilogue: Epilogue = NO_EPILOGUE
) -> None:
    """`c = a @ b`, summed over the heads that share a key head if `c` has only one."""
    epilogue = epilogue.viewed(c.shape, lambda addend: addend[..., None])
    builder.contract(c[..., None], a[..., None, :], _transposed(b)[..., None, :, :], epilogue)


def _transposed(x: Region) -> Region:
    return x.permute((0, 1, 2, 4, 3))


class _Block:
    """Some queries, and their softmax over the keys within reach as `powers / totals`."""

    def __init__(self, builder: Primitives, job: Attention, first: int, stop: int) -> None:
        self._builder, self._job, self._real = builder, job, job.k.dtype
        self._first, self._stop = first, stop
        self._key_count = min(max(stop + job.causal_offset, 0), job.k.shape[3])
        self.scaled_q = builder.scratch(self.queries(job.q).shape, self._real)
        builder.map("scale", self.scaled_q, [self.queries(job.q)], job.scale)

        self.powers = scores = self.product(self.scaled_q, _transposed(self.keys(job.k)))
        self.fill_unkept(scores, job.fill)
        if job.bias:
            builder.map("biased_score", scores, [scores, self.scores(job.bias)])
        self.fill_beyond_reach(scores, -math.inf)
        column = (*scores.shape[:-1], 1)
        peaks = builder.reduced("max", column, self._real, scores)
        power = "guarded_attention_exp" if job.guard == "nan" else "attention_exp"
        builder.map(power, self.powers, [scores, peaks])
        self.totals = builder.reduced("sum", column, self._real, self.powers)

    def queries(self, x: Region) -> Region:
        return x.along(3, self._first, self._stop)

    def keys(self, x: Region) -> Region:
        return x.along(3, 0, self._key_count)

    def scores(self, x: Region) -> Region:
        """This block's part of something that broadcasts to all scores."""
        x = x if x.shape[3] == 1 else self.queries(x)
        return x.along(4, 0, min(self._key_count, x.shape[4]))

    def product(self, a: Region, b: Region) -> Region:
        c = self._builder.scratch((*a.shape[:-1], b.shape[-1]), self._real)
        _multiply(self._builder, c, a, b)
        return c

    def fill_unkept(self, scores: Region, fill: float) -> None:
        if self._job.keep:
            self._builder.map("kept_score", scores, [scores, self.scores(self._job.keep)], fill)

    def fill_beyond_reach(self, scores: Region, fill: float) -> None:
        builder, job = self._builder, self._job
        seen_by_all = max(self._first + job.causal_offset + 1, 0)
        if seen_by_all < self._key_count:
            corner = scores[..., seen_by_all:]
            rows = builder.arange(self._stop - self._first, self._real)
            inputs = [corner, rows[:, None], rows[: corner.shape[-1]]]
            builder.map(
                "causal_score", corner, inputs, self._first + job.causal_offset - seen_by_all, fill
            )


def _blocks(builder: Primitives, job: Attention) -> Iterator[_Block]:
    """The scratch memory taken during a block's turn is given back after it."""
    batch, key_heads, group, queries, _ = job.q.shape
    keys = job.k.shape[3]
    most = builder.slab_bytes // max(batch * key_heads * group * keys * job.k.dtype.itemsize, 1)
    if job.causal_offset < keys - 1:
        most = min(most, max(queries, job.causal_offset) // _CAUSAL_BLOCKS)
    step = even_step(max(queries, 1), max(most, _SHORTEST_BLOCK))
    for first in range(0, queries, step):
        with builder.scope():
            yield _Block(builder, job, first, min(first + step, queries))


@lowerings.forward(cmd.scaled_dot_product_attention)
def _attention(
    builder: Primitives, command: cmd.scaled_dot_product_attention, y: Region, **inputs: Region
) -> None:
    job, y = Attention.of(builder, command, **inputs), _grouped(y, inputs["k"])
    if isinstance(builder, FusesAttention) and builder.emit_attention(y, job):
        return
    for block in _blocks(builder, job):
        mixed = block.product(block.powers, block.keys(job.v))
        builder.map(job.normalize_formula, block.queries(y), [mixed, block.totals])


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
    # A fused kernel never has the gradients of the scores in memory, which `dmask` is summed from.
    if (
        not dmask
        and isinstance(builder, FusesAttention)
        and builder.emit_attention_gradients(job, _grouped(dy, k), gradients)
    ):
        return
    # The blocks add up their shares of these, which must be rounded only once.
    summed = dk, dv, dmask
    sums = [x and (x if x.dtype is real else builder.like(x, real)) for x in summed]
    for total in filter(None, sums):
        builder.fill(total, 0)
    k_sum, v_sum, mask_sum = sums
    # A hidden score's gradient of 0 must not turn into NaN at a key or query that is not finite.
    finite_k = dq and builder.mapped("finite_or_zero", real, [job.k])

    def accumulate(total: Region, block: _Block, per_score: Region, per_query: Region) -> None:
        part = block.keys(_grouped(total, k))
        _multiply(builder, part, _transposed(per_score), per_query, Epilogue((part,)))

    for block in _blocks(builder, job):
        weights, dmixed = block.powers, builder.converted(block.queries(_grouped(dy, k)), real)
        builder.map(job.normalize_formula, weights, [block.powers, block.totals])
        if v_sum:
            accumulate(v_sum, block, weights, dmixed)
        if not (dq or dk or dmask):
            continue
        dscores = dweights = block.product(dmixed, _transposed(block.keys(job.v)))
        weighted = builder.reduced("products", block.totals.shape, real, dweights, y=weights)
        builder.map("softmax_gradient", dscores, [dweights, weights, weighted])
        block.fill_beyond_reach(dscores, 0)
        if mask_sum:
            _add_to_broadcast(builder, block.scores(_grouped_mask(mask_sum, q, k)), dscores)
        block.fill_unkept(dscores, 0)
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
    """As `_grouped`, with size 1 on the axes along which `mask` is broadcast."""
    mask = mask.reshape((1,) * (q.rank - mask.rank) + mask.shape)
    return mask[:, :, None] if q.rank == 4 and mask.shape[1] == 1 else _grouped(mask, k)


def _add_to_broadcast(builder: Primitives, total: Region, terms: Region) -> None:
    """Adds to each element of `total` the terms that it is broadcast to."""
    if total.size and terms.size:
        if total.shape != terms.shape:
            terms = builder.reduced("sum", total.shape, total.dtype, terms)
        builder.map("ewsum", total, [total, terms])

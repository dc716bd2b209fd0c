"""Attention and MultiHeadAttention, which ONNX Runtime's optimiser writes."""

from __future__ import annotations

import itertools

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import OperandError, ParameterError, ShapeError
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators.attention import attend, join_heads, position_masks, split_heads
from nnc.formats.onnx.operators.reshaping import reshaped
from nnc.ir.symbols import Symbol

_DEFAULT_MASK_VALUE = -10000.0
# The optimiser writes the lowest float32 as that value, which these dtypes would round to -inf.
_LOWEST = {DType.FLOAT16: -65504.0, DType.BFLOAT16: -255 * 2.0**120}


@operator("com.microsoft.Attention")
def _attention(
    op: Op,
    x: Symbol,
    weights: Symbol,
    bias: Symbol | None = None,
    mask: Symbol | None = None,
    past: Symbol | None = None,
    attention_bias: Symbol | None = None,
    past_length: Symbol | None = None,
) -> tuple[Symbol, Symbol | None]:
    op.choice("past_present_share_buffer", 0, default=0)
    if x.ndim != 3 or weights.ndim != 2:
        raise ShapeError(
            f"the input must have rank 3 and weights 2, found {x.spec}, {weights.spec}"
        )
    sizes = op.attribute("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    packed = op.apply(cmd.gemm(), x, weights, bias)
    q, k, v = (split_heads(op, part, "num_heads") for part in split_features(packed, sizes))
    if past:
        rules.require_shape("past", past.spec, (2, *k.shape[:2], *past.shape[3:4], k.shape[3]))
    cached, width = past.shape[3] if past else 0, op.attribute("rotary_embedding_dim")
    if op.attribute("do_rotary"):
        rotation = cmd.rotary_embedding(offset=cached, rotary_dim=width or None)
        q, k = op.apply(rotation, q), op.apply(rotation, k)
    present = op.apply(cmd.concat(0), k[None], v[None]) if past or op.wants(1) else None
    if past:
        present = op.apply(cmd.concat(3), past, present)
        k, v = present[0], present[1]
    if mask and mask.ndim == 4:  # a table for the longest sequence, of which a step reads some rows
        mask = mask[:, 0, cached : k.shape[2], : k.shape[2]]
    return _attend(op, q, k, v, cached, mask, attention_bias)[0], present


@operator("com.microsoft.MultiHeadAttention")
def _multi_head_attention(
    op: Op,
    query: Symbol,
    key: Symbol | None = None,
    value: Symbol | None = None,
    bias: Symbol | None = None,
    mask: Symbol | None = None,
    attention_bias: Symbol | None = None,
    past_key: Symbol | None = None,
    past_value: Symbol | None = None,
    *shared_buffer: Symbol | None,
) -> tuple[Symbol | None, ...]:
    if any(shared_buffer):
        raise ParameterError("past_sequence_length and cache_indirection are not supported")
    if bool(past_key) != bool(past_value):
        raise OperandError("past_key and past_value go together")
    parts = [part for each in (query, key, value) if each for part in _unpacked(each)]
    if len(parts) != 3:
        raise OperandError("query, key and value must be given, either apart or packed")
    if bias:
        sizes = [x.shape[-1] * (x.shape[1] if x.ndim == 4 else 1) for x in parts]
        # Keys and values that are already split into heads come from a cache, and have their bias.
        pairs = zip(parts, split_features(bias, sizes), strict=True)
        parts = [x if x.ndim == 4 else op.apply(cmd.add(), x, own) for x, own in pairs]
    q, k, v = (split_heads(op, part, "num_heads") for part in parts)
    if past_key and past_value:
        k, v = op.apply(cmd.concat(2), past_key, k), op.apply(cmd.concat(2), past_value, v)
    cached = past_key.shape[2] if past_key else 0
    y, stages = _attend(op, q, k, v, cached, mask, attention_bias)
    return y, k, v, stages[2] if stages else None


def _unpacked(x: Symbol) -> list[Symbol]:
    """Splits [batch, positions, heads, parts, depth] into its parts."""
    if x.ndim != 5:
        return [x]
    batch, positions, heads, parts, depth = x.shape
    if parts not in (2, 3):
        raise ShapeError(f"a packed input must hold 2 or 3 parts, found {x.spec}")
    shape = (batch, positions, heads * depth)
    return [reshaped(x[:, :, :, part], shape) for part in range(3 if parts == 3 else 2)]


def split_features(packed: Symbol, sizes: list[Size]) -> list[Symbol]:
    """Splits the last axis into the features of the query, the key and the value."""
    if len(sizes) != 3 or not packed.ndim or dims.differ(sum(sizes), packed.shape[-1]):
        raise ShapeError(f"cannot split {packed.spec} into a query, key and value of sizes {sizes}")
    ends = itertools.accumulate(sizes, initial=0)
    return [packed[..., start:end] for start, end in itertools.pairwise(ends)]


def _attend(
    op: Op, q: Symbol, k: Symbol, v: Symbol, cached: Size, mask: Symbol | None, bias: Symbol | None
) -> tuple[Symbol, list[Symbol]]:
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    # A padding mask lowers scores by a finite amount, so a query that sees no key still attends.
    penalty = op.attribute("mask_filter_value", _DEFAULT_MASK_VALUE)
    penalty = max(penalty, _LOWEST.get(q.dtype, penalty))
    if mask:
        is_seen = _seen_keys(op, mask, batch, keys)
        added = op.apply(cmd.where(), is_seen, *(op.constant(n, q.dtype) for n in (0, penalty)))
        bias = op.apply(cmd.add(), bias, added) if bias else added
    command, limits = cmd.scaled_dot_product_attention(op.attribute("scale") or None), []
    if op.attribute("unidirectional"):
        if cached == keys - queries:
            command = command.replace(is_causal=True, causal_align="bottom_right")
        else:
            # In ONNX Runtime the last query sees all keys, even if there are more new keys.
            (is_earlier,) = position_masks(op, queries, keys, cached, None, -1, 0)
            rows = op.make(cmd.arange(1), (queries,), DType.INT64)[:, None]
            is_last = op.apply(cmd.equal(), rows, op.constant(queries, DType.INT64))
            limits = [op.apply(cmd.logical_or(), is_earlier, is_last)]
    y, stages = attend(op, command, (q, k, v), bias, limits, gives_scores=op.wants(3))
    return join_heads(y, 3), stages


def _seen_keys(op: Op, mask: Symbol, batch: Size, keys: Size) -> Symbol:
    """Returns a boolean mask that broadcasts to the scores."""
    if mask.ndim in (2, 3):
        is_seen = op.apply(cmd.greater(), mask, op.constant(0, mask.dtype))
        return is_seen[:, None, None] if mask.ndim == 2 else is_seen[:, None]
    if mask.ndim != 1:
        raise ShapeError(f"a mask of {mask.spec} is not supported")
    # The rows' ends may be followed by their starts, or by offsets that only a GPU's kernel needs.
    bounds = op.cast(mask, DType.INT64)[:, None, None, None]
    columns, entries = op.make(cmd.arange(), (keys,), DType.INT64), mask.shape[0]
    if all(dims.differ(entries, size) for size in (batch, 2 * batch, 3 * batch + 2)):
        raise ShapeError(f"a mask of {mask.spec} does not fit a batch of {batch}")
    if entries == batch:
        return op.apply(cmd.less(), columns, bounds)
    # Which form it is may show only at run time, so the starts are scaled by a size of 0 or 1.
    has_starts = dims.below(entries, 2 * batch + 1) * dims.below(batch, entries)
    starts = bounds[has_starts * batch :][:batch].reshape(batch, 1, 1, 1)
    starts = op.apply(cmd.mul(), starts, op.constant(has_starts, DType.INT64))
    is_early = op.apply(cmd.less(), columns, bounds[:batch].reshape(batch, 1, 1, 1))
    return op.apply(cmd.logical_and(), is_early, op.apply(cmd.greater_equal(), columns, starts))

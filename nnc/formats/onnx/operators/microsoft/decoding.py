"""GroupQueryAttention and RotaryEmbedding, from which ONNX Runtime's model builder makes decoders.

What depends only on the lengths is the same in every layer, so the compiler computes it once.
"""

from __future__ import annotations

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import OperandError, ParameterError, ShapeError
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators.attention import attend, join_heads, split_heads
from nnc.formats.onnx.operators.microsoft.attention import split_features
from nnc.formats.onnx.operators.normalization import apply_norm
from nnc.formats.onnx.operators.reshaping import reshaped
from nnc.ir.symbols import Symbol

_INDEX = DType.INT64


@operator("com.microsoft.RotaryEmbedding")
def _rotary_embedding(
    op: Op, x: Symbol, positions: Symbol, cosines: Symbol, sines: Symbol
) -> Symbol:
    op.choice("scale", 1, default=1), op.choice("is_packed_batching", 0, default=0)
    width, heads = _rotated_width(cosines), op.attribute("num_heads")
    if (declared := op.attribute("rotary_embedding_dim")) and declared < width:
        cosines, sines = cosines[:, : declared // 2], sines[:, : declared // 2]
    elif declared and declared != width:
        raise ShapeError(f"rotary_embedding_dim {declared} exceeds the caches, {cosines.spec}")
    rank = x.ndim
    if rank == 3 and not heads:  # all features of a head are rotated
        x = reshaped(x, (*x.shape[:2], x.shape[2] // width, width)).permute(0, 2, 1, 3)
    x = split_heads(op, x, "num_heads")
    if positions.ndim < 2:  # the position of the first token
        steps = op.make(cmd.arange(), (x.shape[2],), positions.dtype)
        positions = op.apply(cmd.add(), positions.reshape(1, 1), steps)
    (y,) = _rotated(op, [x], positions, cosines, sines, op.attribute("interleaved"))
    return join_heads(y, rank)


def _rotated_width(cosines: Symbol) -> int:
    if cosines.ndim != 2 or not isinstance(pairs := cosines.shape[1], int) or not pairs:
        raise ShapeError(f"cos_cache must have rows of a fixed length, found {cosines.spec}")
    return 2 * pairs


def _rotated(
    op: Op, xs: list[Symbol], positions: Symbol, cosines: Symbol, sines: Symbol, interleaved: object
) -> list[Symbol]:
    width = _rotated_width(cosines)
    command = cmd.rotary_embedding(
        interleaved=bool(interleaved), rotary_dim=None if width == xs[0].shape[-1] else width
    )
    tables = [op.apply(cmd.index_select(), each, positions)[:, None] for each in (cosines, sines)]
    return [op.apply(command, x, None, *tables) for x in xs]


@operator("com.microsoft.GroupQueryAttention")
def _group_query_attention(
    op: Op,
    query: Symbol,
    key: Symbol | None,
    value: Symbol | None,
    past_key: Symbol | None,
    past_value: Symbol | None,
    last_positions: Symbol,
    total_length: Symbol,
    cosines: Symbol | None = None,
    sines: Symbol | None = None,
    position_ids: Symbol | None = None,
    bias: Symbol | None = None,
    sinks: Symbol | None = None,
    key_scale: Symbol | None = None,
    value_scale: Symbol | None = None,
    query_norm: Symbol | None = None,
    key_norm: Symbol | None = None,
    query_lengths: Symbol | None = None,
) -> tuple[Symbol | None, ...]:
    _refuse_other_caches(op, key_scale, value_scale, query_lengths)
    if bool(key) != bool(value) or bool(past_key) != bool(past_value):
        raise OperandError("keys and values go together")
    q, k, v = _heads(op, query, key, value)
    q, k = _normalized(op, q, query_norm, "q"), _normalized(op, k, key_norm, "k")
    batch, heads, queries, _ = q.shape

    # Rows are padded on the right, so each has its own position. A padded prompt starts at 0.
    last = op.cast(last_positions, _INDEX).reshape(batch, 1)
    first = op.apply(cmd.clamp(min=0), op.apply(cmd.add(), last, op.constant(1 - queries, _INDEX)))
    positions = op.apply(cmd.add(), first, op.make(cmd.arange(), (queries,), _INDEX))
    interleaved = op.attribute("rotary_interleaved")
    if op.attribute("do_rotary"):
        if not (cosines and sines):
            raise OperandError("do_rotary needs cos_cache and sin_cache")
        q, k = _rotated(op, [q, k], position_ids or positions, cosines, sines, interleaved)
    present = k, v
    if op.attribute("sliding_window_cache"):
        if not (past_key and past_value) or bias or op.attribute("local_window_size") < 1:
            raise ParameterError(
                "sliding_window_cache needs a past, a window and no attention_bias"
            )
        # The step works on the cache followed by the new tokens, and keeps the latest of both.
        capacity = dims.larger(past_key.shape[2], op.attribute("local_window_size"))
        evicted = _evicted(op, op.apply(cmd.sub(), first, op.constant(1, _INDEX)), capacity)
        dropped = op.apply(cmd.sub(), _evicted(op, last, capacity), evicted)
        positions, last = (op.apply(cmd.sub(), each, evicted) for each in (positions, last))
        k = _cached(op, past_key, k, positions, capacity + queries)
        v = _cached(op, past_value, v, positions, capacity + queries)
        kept = op.apply(cmd.add(), dropped, op.make(cmd.arange(), (capacity,), _INDEX))
        places = _places(op, k, op.apply(cmd.min(), kept, last))
        present = op.apply(cmd.gather_nd(), k, places), op.apply(cmd.gather_nd(), v, places)
    elif past_key and past_value:
        total = op.number_or_size(total_length, "total_sequence_length")
        k = _cached(op, past_key, k, positions, total)
        v = _cached(op, past_value, v, positions, total)
        present = k, v
    if bias:  # it covers the keys in use, and not the whole of a larger buffer
        k, v = (each[:, :, : bias.shape[-1]] for each in present)

    command = cmd.scaled_dot_product_attention(op.attribute("scale") or None)
    limits = _visible_keys(op, positions, last, k.shape[2])
    if op.attribute("causal"):  # this hides no more keys, but lets the kernel skip them
        command = command.replace(is_causal=True, causal_align="bottom_right")
    if op.attribute("smooth_softmax") == 1 and not sinks:
        sinks = op.constant(0, q.dtype).expand(heads)
    stage, cap = op.choice("qk_output", 0, 1, 2), op.attribute("softcap", 0)
    y, stages = attend(op, command, (q, k, v), bias, limits, cap, op.wants(3), sinks)
    return join_heads(y, 3), *present, stages[1 + stage] if stages and stage else None


def _refuse_other_caches(op: Op, *inputs: Symbol | None) -> None:
    op.choice("k_quant_type", "NONE"), op.choice("v_quant_type", "NONE")
    op.attribute("kv_cache_bit_width")
    if any(inputs):
        raise ParameterError("k_scale, v_scale and query_seqlens are not supported")


def _heads(op: Op, query: Symbol, key: Symbol | None, value: Symbol | None) -> list[Symbol]:
    heads, shared = op.attribute("num_heads"), op.attribute("kv_num_heads")
    if query.ndim != 3 or min(heads, shared) < 1:
        raise ShapeError(f"the query must have rank 3 and at least one head, found {query.spec}")
    if not (key and value):
        depth = query.shape[2] // (heads + 2 * shared)
        query, key, value = split_features(query, [heads * depth, *[shared * depth] * 2])
    rules.require_shape("key", key.spec, (*query.shape[:2], *key.shape[-1:]))
    pairs = (query, "num_heads"), (key, "kv_num_heads"), (value, "kv_num_heads")
    return [split_heads(op, x, attribute) for x, attribute in pairs]


def _normalized(op: Op, x: Symbol, scale: Symbol | None, name: str) -> Symbol:
    epsilon = op.attribute(f"{name}_norm_epsilon", op.attribute("qk_norm_epsilon"))
    return op.cast(apply_norm(op, cmd.rmsnorm(-1, epsilon), x, scale), x.dtype) if scale else x


def _cached(op: Op, past: Symbol, new: Symbol, positions: Symbol, total: Size) -> Symbol:
    """Writes `new` into the cache, which first grows to `total` unless it is a larger buffer."""
    batch, heads, _, depth = new.shape
    rules.require_shape("the past", past.spec, (batch, heads, *past.shape[2:3], depth))
    room = (batch, heads, dims.larger(total - past.shape[2], 0), depth)
    if room[2] != 0:
        past = op.apply(cmd.concat(2), past, op.constant(0, new.dtype).expand(room))
    return op.apply(cmd.scatter_nd(), past, _places(op, new, positions), new)


def _places(op: Op, cache: Symbol, positions: Symbol) -> Symbol:
    """Returns the indices (row, head, position) of each row's `positions`, for all heads."""
    batch, heads, count = *cache.shape[:2], positions.shape[1]
    parts = (
        op.make(cmd.arange(), (batch,), _INDEX)[:, None, None, None],
        op.make(cmd.arange(), (heads,), _INDEX)[:, None, None],
        positions[:, None, :, None],
    )
    return op.apply(cmd.concat(-1), *(part.expand(batch, heads, count, 1) for part in parts))


def _evicted(op: Op, last: Symbol, capacity: Size) -> Symbol:
    """Counts the tokens that have left a sliding cache once it has taken position `last`.

    A full cache evicts all but one less than a window, so tokens leave in blocks of one size.
    """
    window = op.attribute("local_window_size")
    block = op.constant(capacity - window + 1, _INDEX)
    beyond = op.apply(cmd.clamp(min=0), op.apply(cmd.add(), last, op.constant(1 - window, _INDEX)))
    return op.apply(cmd.mul(), op.apply(cmd.trunc_div(), beyond, block), block)


def _visible_keys(op: Op, positions: Symbol, last: Symbol, keys: Size) -> list[Symbol]:
    columns, rows = op.make(cmd.arange(), (keys,), _INDEX), positions[:, None, :, None]
    ends, window = last[:, None, :, None], op.attribute("local_window_size")
    if op.attribute("causal"):
        ends = op.apply(cmd.min(), rows, ends)
    limits = [op.apply(cmd.less_equal(), columns, ends)]
    if window >= 0:
        starts = op.apply(cmd.sub(), ends, op.constant(window, _INDEX))
        limits.append(op.apply(cmd.greater(), columns, starts))
    return limits

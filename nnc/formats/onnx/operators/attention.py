"""Attention, and rotary position embeddings. Both work on [batch, heads, positions, depth]."""

from __future__ import annotations

import functools
import math

from nnc import cmd
from nnc.commands.framework import rules
from nnc.compiler.gradients.autodiff import upstream
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import OperandError, ParameterError, ShapeError
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators.reshaping import reshaped
from nnc.formats.onnx.patterns.attention import sees_a_key
from nnc.formats.onnx.patterns.matching import is_learned
from nnc.formats.onnx.protos import TensorProto
from nnc.ir.symbols import Symbol


def split_heads(op: Op, x: Symbol, attribute: str) -> Symbol:
    heads = op.attribute(attribute, 0)
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1:
        raise ShapeError(f"an input must have rank 4, or rank 3 and {attribute}, found {x.spec}")
    return reshaped(x, (*x.shape[:2], heads, x.shape[2] // heads)).permute(0, 2, 1, 3)


def join_heads(y: Symbol, rank: int) -> Symbol:
    batch, heads, positions, depth = y.shape
    return y if rank == 4 else reshaped(y.permute(0, 2, 1, 3), (batch, positions, heads * depth))


@operator("Attention")
def _attention(
    op: Op,
    query: Symbol,
    key: Symbol,
    value: Symbol,
    mask: Symbol | None = None,
    past_key: Symbol | None = None,
    past_value: Symbol | None = None,
    lengths: Symbol | None = None,
) -> tuple[Symbol | None, ...]:
    q = split_heads(op, query, "q_num_heads")
    k, v = (split_heads(op, each, "kv_num_heads") for each in (key, value))
    if bool(past_key) != bool(past_value) or (past_key and lengths):
        raise OperandError("past_key and past_value go together, and without nonpad_kv_seqlen")
    if past_key and past_value:
        k, v = op.apply(cmd.concat(2), past_key, k), op.apply(cmd.concat(2), past_value, v)
    queries, keys, past = q.shape[2], k.shape[2], past_key.shape[2] if past_key else 0

    command = cmd.scaled_dot_product_attention(op.attribute("scale"))
    left, right = (op.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    if min(left, right) < -1:
        raise ParameterError(f"a window's size must be at least -1, found {min(left, right)}")
    right = 0 if op.attribute("is_causal") else right
    if right == 0 and not lengths and past in (0, keys - queries):
        align = "top_left" if past == 0 else "bottom_right"
        command, right = command.replace(is_causal=True, causal_align=align), -1
    limits = position_masks(op, queries, keys, past, lengths, left, right)
    stage, cap = op.choice("qk_matmul_output_mode", 0, 1, 2, 3), op.attribute("softcap")
    y, stages = attend(op, command, (q, k, v), mask, limits, cap, op.wants(3))
    return join_heads(y, query.ndim), k, v, stages[stage] if stages else None


def attend(
    op: Op,
    command: cmd.scaled_dot_product_attention,
    qkv: tuple[Symbol, Symbol, Symbol],
    mask: Symbol | None,
    limits: list[Symbol],
    cap: float = 0,
    gives_scores: bool = False,
    sinks: Symbol | None = None,
) -> tuple[Symbol, list[Symbol]]:
    """Applies `command`, or its decomposition where the fused command cannot serve.

    `limits` are boolean masks. `sinks` has a score for each head, which joins its softmax but has
    no value. With `gives_scores`, this also returns the raw, capped, masked and normalised scores.
    """
    q, k, v = qkv
    queries, keys = q.shape[2], k.shape[2]
    sources = upstream(op.graph.nodes, mask) if mask and mask.dtype.is_float else ()
    command = command.replace(learns_mask=is_learned(sources))
    is_fused = cap <= 0 and not gives_scores and not sinks
    # nnc computes softmax in at least float32, so only a wider precision matters.
    dtype = DType.FLOAT64 if op.attribute("softmax_precision") == TensorProto.DOUBLE else q.dtype
    dtype = dtype if dtype.itemsize >= 4 or (is_fused and v.dtype is dtype) else DType.FLOAT32
    operands = [op.cast(each, dtype) for each in qkv]
    if command.is_causal and not is_fused:
        past = 0 if command.causal_align == "top_left" else keys - queries
        limits = [*limits, *position_masks(op, queries, keys, past, None, -1, 0)]
    bias, is_seen = _masks(op, mask, limits, keys, dtype)
    masks = (bias, is_seen) if bias and is_seen else (bias or is_seen,)
    command = command.replace(fill=-math.inf) if bias and is_seen else command
    if is_fused:
        return op.cast(op.apply(command, *operands, *masks), q.dtype), []
    command.resolve([each and each.spec for each in (*operands, *masks)])
    y, stages = _decomposed(op, command, cap, bias, is_seen, sinks, *operands)
    return op.cast(y, q.dtype), [op.cast(each, q.dtype) for each in stages if gives_scores]


def position_masks(
    op: Op, queries: Size, keys: Size, past: Size, lengths: Symbol | None, left: int, right: int
) -> list[Symbol]:
    """Returns boolean masks of the keys that each query sees, by `lengths` and by each window."""
    limits, index = [], DType.INT64
    if not lengths and max(left, right) < 0:
        return []
    columns = op.make(cmd.arange(), (keys,), index)
    rows = op.make(cmd.arange(-queries if lengths else past), (queries,), index)[:, None]
    if lengths:
        lengths = op.cast(lengths, index).reshape(dims.product(lengths.shape), 1, 1, 1)
        limits.append(op.apply(cmd.less(), columns, lengths))
        rows = op.apply(cmd.add(), rows, lengths)
    for window, sign in ((left, -1), (right, 1)):
        if window >= 0:
            distances = op.apply(cmd.add(sign, -sign), columns, rows)
            limits.append(op.apply(cmd.less_equal(), distances, op.constant(window, index)))
    return limits


def _masks(
    op: Op, mask: Symbol | None, limits: list[Symbol], keys: Size, dtype: DType
) -> tuple[Symbol | None, Symbol | None]:
    """Returns the additive mask and the boolean mask. Either may be None."""
    is_added = mask and mask.dtype is not DType.BOOL
    mask = op.cast(mask, dtype) if mask and is_added else mask
    # Since opset 24, keys beyond the end of a mask are hidden.
    if mask and mask.ndim and op.version >= 24 and mask.shape[-1] != keys:
        padding: list[list[Size]] = [[0, 0] for _ in mask.shape]
        padding[-1][1] = dims.larger(keys - mask.shape[-1], 0)
        mask = op.apply(cmd.pad(padding, value=-math.inf if is_added else 0), mask)
    conditions = [*limits, mask] if mask and not is_added else limits
    bias = mask if is_added else None
    if not conditions:
        return bias, None
    is_seen = functools.reduce(functools.partial(op.apply, cmd.logical_and()), conditions)
    return bias and _mask_scores(op, is_seen, bias), is_seen


def _mask_scores(op: Op, is_seen: Symbol, scores: Symbol) -> Symbol:
    return op.apply(cmd.where(), is_seen, scores, op.constant(-math.inf, scores.dtype))


def _decomposed(
    op: Op,
    command: cmd.scaled_dot_product_attention,
    cap: float,
    bias: Symbol | None,
    is_seen: Symbol | None,
    sinks: Symbol | None,
    *operands: Symbol,
) -> tuple[Symbol, list[Symbol]]:
    """Computes unfused attention. Also returns the raw, capped, masked and normalised scores."""
    q, k, v = operands
    if not isinstance(depth := q.shape[-1], int) and command.scale is None:
        raise ShapeError("a default scale for heads of a named size is not supported")

    def by_groups(rows: Symbol, other: Symbol, transposed: bool) -> Symbol:
        """Multiplies in grouped-query form: the heads that share a key head form one matrix."""
        (batch, heads, queries, width), groups = rows.shape, other.shape[1]
        stacked = reshaped(rows, (batch, groups, heads // (groups or 1) * queries, width))
        y = op.apply(cmd.gemm(transpose_b=transposed), stacked, other)
        return reshaped(y, (batch, heads, queries, y.shape[-1]))

    raw = op.scaled(by_groups(q, k, True), command.factor(depth if isinstance(depth, int) else 0))
    capped = op.scaled(op.apply(cmd.tanh(), op.scaled(raw, 1 / cap)), cap) if cap > 0 else raw
    masked = op.apply(cmd.add(), capped, bias) if bias else capped
    masked = _mask_scores(op, is_seen, masked) if is_seen else masked
    if sinks:
        column = op.cast(sinks, masked.dtype)[:, None, None].expand(*masked.shape[:-1], 1)
        weights = op.apply(cmd.softmax(), op.apply(cmd.concat(-1), column, masked))[..., 1:]
    elif not (bias or is_seen):
        weights = op.apply(cmd.softmax(), masked)
    else:
        # A query that sees no key gives zeros. Its softmax must not make NaN, even in a gradient.
        sees_no_key = op.apply(cmd.logical_not(), sees_a_key(op, masked))
        weights = op.apply(cmd.softmax(), op.apply(cmd.masked_fill(), masked, sees_no_key))
        weights = op.apply(cmd.masked_fill(), weights, sees_no_key)
    return by_groups(weights, v, False), [raw, capped, masked, weights]


@operator("RotaryEmbedding")
def _rotary_embedding(
    op: Op, x: Symbol, cosines: Symbol, sines: Symbol, positions: Symbol | None = None
) -> Symbol:
    heads = split_heads(op, x, "num_heads")
    command = cmd.rotary_embedding(
        interleaved=bool(op.attribute("interleaved")),
        rotary_dim=op.attribute("rotary_embedding_dim") or None,
    )

    def per_position(table: Symbol) -> Symbol:
        table = op.apply(cmd.index_select(), table, positions) if positions else table
        pairs = command.width(heads.shape[-1]) // 2
        rules.require_shape("a cache", table.spec, (*(1, 1, *table.shape)[-3:-1], pairs))
        return table[:, None]

    y = op.apply(command, heads, None, per_position(cosines), per_position(sines))
    return join_heads(y, x.ndim)

"""LinearAttention, as a loop over the tokens that carries one matrix for each head."""

from __future__ import annotations

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core.dtypes import DType
from nnc.core.errors import OperandError, ParameterError, ShapeError
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators.reshaping import reshaped
from nnc.ir.bodies import add_loop
from nnc.ir.symbols import Symbol


def _head_counts(op: Op) -> tuple[int, int, int]:
    """Returns the numbers of heads of the queries, the keys and the values."""
    queries, keys = op.attribute("q_num_heads"), op.attribute("kv_num_heads")
    own = op.attribute("v_num_heads", 0)
    if min(queries, keys, own + 1) < 1 or queries % keys or own % keys or (own and queries != keys):
        raise ParameterError(f"{queries} query, {keys} key and {own} value heads do not fit")
    return queries, keys, own or keys


def _by_token(op: Op, name: str, x: Symbol, query: Symbol, heads: int, rows: int = 1) -> Symbol:
    """Turns [batch, tokens, features] into float32 [tokens, batch, heads, rows, rest]."""
    if x.ndim != 3:
        raise ShapeError(f"{name} must be [batch, tokens, features], found {x.spec}")
    rest = x.shape[2] // (heads * rows)
    rules.require_shape(name, x.spec, (*query.shape[:2], heads * rows * rest))
    split = reshaped(op.cast(x, DType.FLOAT32), (*x.shape[:2], heads, rows, rest))
    return split.permute(1, 0, 2, 3, 4)


def _repeat_heads(x: Symbol, heads: int) -> Symbol:
    outer, count, inner = x.shape[:2], x.shape[2], x.shape[3:]
    return reshaped(
        x[:, :, :, None].expand(*outer, count, heads // count, *inner), (*outer, heads, *inner)
    )


@operator("LinearAttention")
def _linear_attention(
    op: Op,
    query: Symbol,
    key: Symbol,
    value: Symbol,
    past: Symbol | None = None,
    decay: Symbol | None = None,
    beta: Symbol | None = None,
) -> list[Symbol]:
    op.attribute("chunk_size")  # a hint, which changes no result
    rule = op.choice("update_rule", "linear", "gated", "delta", "gated_delta")
    for name, given, word in (("decay", decay, "gated"), ("beta", beta, "delta")):
        if bool(given) != (word in rule):
            raise OperandError(f"update_rule {rule!r} {'takes no' if given else 'needs'} {name}")
    query_heads, key_heads, heads = _head_counts(op)
    sharing = query_heads // key_heads
    tokens = {
        "query": _repeat_heads(_by_token(op, "query", query, query, key_heads, sharing), heads),
        "key": _repeat_heads(_by_token(op, "key", key, query, key_heads), heads),
        "value": _by_token(op, "value", value, query, heads),
    }
    if decay:
        gates = op.apply(cmd.ewexp(), _by_token(op, "decay", decay, query, heads))
        tokens["gate"] = gates.permute(0, 1, 2, 4, 3)
    if beta:
        tokens["beta"] = _by_token(op, "beta", beta, query, 1 if beta.shape[-1:] == (1,) else heads)
    (batch, length), depth, width = (
        query.shape[:2],
        tokens["key"].shape[-1],
        tokens["value"].shape[-1],
    )
    rules.require_shape("past_state", past and past.spec, shape := (batch, heads, depth, width))
    start = op.cast(past, DType.FLOAT32) if past else op.make(cmd.set(0), shape, DType.FLOAT32)

    def step(arguments: list[Symbol]) -> list[Symbol]:
        state, token = arguments[0], dict(zip(tokens, arguments[1:], strict=True))
        state, update = (
            op.apply(cmd.mul(), state, token["gate"]) if decay else state,
            token["value"],
        )
        if beta:
            error = op.apply(cmd.sub(), update, op.apply(cmd.gemm(), token["key"], state))
            update = op.apply(cmd.mul(), token["beta"], error)
        state = op.apply(cmd.gemm(transpose_a=True), token["key"], update, state)
        return [state, op.apply(cmd.gemm(), token["query"], state), *[state] * op.wants(2)]

    state, y, *snapshots = add_loop(op.graph, step, [start], list(tokens.values()), length=length)
    if not (scale := op.attribute("scale")):
        if not isinstance(depth, int):
            raise ShapeError("without a scale, the size of a head must not be named")
        scale = depth**-0.5
    y = reshaped(
        op.scaled(y, scale).permute(1, 0, 2, 3, 4), (batch, length, heads * sharing * width)
    )
    states = [state, *(each.permute(1, 0, 2, 3, 4) for each in snapshots)]
    return [op.cast(y, query.dtype), *(op.cast(each, (past or query).dtype) for each in states)]

"""Attention and rotary embeddings, in the steps that the importer fuses again."""

from __future__ import annotations

import math
from typing import Any

from nnc import cmd
from nnc.core import dims
from nnc.core.dtypes import DType
from nnc.formats.onnx.export.commands.elementwise import interleave
from nnc.formats.onnx.export.converter import END, Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


@converts(cmd.scaled_dot_product_attention)
def _attention(
    op: Op,
    command: cmd.scaled_dot_product_attention,
    q: OnnxValue,
    k: OnnxValue,
    v: OnnxValue,
    mask: OnnxValue | None,
    keep: OnnxValue | None = None,
) -> OnnxValue:
    queries, keys = q.shape[-2], k.shape[-2]
    if 0 in (*op.result.shape, keys):
        return op.full(op.result.shape, 0, q.dtype)
    if mask and mask.dtype is DType.BOOL:
        mask, keep = None, mask
    k, v = (_repeat_heads(op, each, q) for each in (k, v))
    scale: Any = (
        q.shape[-1] ** -0.5 if command.scale is None and q.shape[-1] != 0 else command.scale
    )
    scores = op("MatMul", q, op.swap_last(k)).scaled(1 if scale is None else scale)
    offset = keys - queries if command.causal_align == "bottom_right" else 0
    rows = op.arange(queries, 1) if offset == 0 else op.arange(queries, 1) + offset
    is_seen = op("LessOrEqual", op.arange(keys), rows) if command.is_causal else None
    if keep and command.fill not in (None, -math.inf):
        scores = op("Where", keep, scores, command.fill)
    elif keep:
        is_seen = is_seen & keep if is_seen else keep
    scores = op("Where", is_seen, scores, -math.inf) if is_seen else scores
    scores = scores + mask if mask else scores
    weights = op("Softmax", scores, axis=-1)
    may_see_none = mask or keep or (command.is_causal and not dims.at_most(0, offset))
    if command.guard == "nan":
        weights = op("Where", op("IsNaN", weights), 0, weights)
    elif command.guard == "hidden" and may_see_none:
        weights = op("Where", op.reduce("ReduceMax", scores, [-1]).equals(-math.inf), 0, weights)
    return op("MatMul", weights, v)


def _repeat_heads(op: Op, x: OnnxValue, q: OnnxValue) -> OnnxValue:
    if x.ndim == 3 or x.shape[1] == q.shape[1]:
        return x
    batch, heads, *rows = x.shape
    repeated = op("Expand", op("Unsqueeze", x, [2]), [1, 1, q.shape[1] // heads, 1, 1])
    return op.reshape(repeated, (batch, q.shape[1], *rows))


@converts(cmd.rotary_embedding)
def _rotary_embedding(
    op: Op,
    command: cmd.rotary_embedding,
    x: OnnxValue,
    positions: OnnxValue | None,
    cos: OnnxValue | None,
    sin: OnnxValue | None,
) -> OnnxValue:
    depth = x.shape[-1]
    if (width := command.width(depth)) == 0:
        return x
    if not (cos and sin):
        cos, sin = _tables(op, command, x, positions)
    part = x if width == depth else op.slice(x, -1, 0, width)
    if command.interleaved:
        a, b = (op.slice(part, -1, first, END, 2) for first in (0, 1))
    else:
        a, b = op.slice(part, -1, 0, width // 2), op.slice(part, -1, width // 2, END)

    def joined(first: OnnxValue, second: OnnxValue) -> OnnxValue:
        if command.interleaved:
            return interleave(op, first, second, (*x.shape[:-1], width))
        return op("Concat", first, second, axis=-1)

    if cos.shape[-1] == width:
        y = part * cos + joined(-b, a) * sin
    else:
        y = joined(a * cos - b * sin, b * cos + a * sin)
    return y if width == depth else op("Concat", y, op.slice(x, -1, width, END), axis=-1)


def _tables(
    op: Op, command: cmd.rotary_embedding, x: OnnxValue, positions: OnnxValue | None
) -> list[OnnxValue]:
    """Equal operators are emitted once, so all the layers of a model share their tables."""
    width, length = command.width(x.shape[-1]), x.shape[-2]
    if not positions:
        positions = op("Range", command.offset, command.offset + length, 1).shaped([length])
    shape = command.table_shape(x.shape, positions.shape)
    exponents = op.arange(width // 2).to(DType.FLOAT64) * -2 / width
    column = op.reshape(positions.to(DType.FLOAT64), (*shape[:-1], 1))
    angles = column * op("Pow", command.base, exponents)
    return [op(name, angles).to(x.dtype).shaped(shape) for name in ("Cos", "Sin")]

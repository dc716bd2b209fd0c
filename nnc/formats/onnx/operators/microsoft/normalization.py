"""Norms that are fused with a skip connection or with embeddings."""

from __future__ import annotations

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core.dtypes import DType
from nnc.core.errors import OperandError, ShapeError
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators.normalization import apply_norm, rms_normalization, statistics
from nnc.ir.symbols import Symbol


@operator("SimplifiedLayerNormalization")
def _simplified_layer_normalization(op: Op, x: Symbol, scale: Symbol) -> tuple[Symbol, ...]:
    """ONNX Runtime writes its RMS norm in the standard domain."""
    y = rms_normalization(op, x, scale)
    return (y, statistics(op, x, is_centred=False)[1]) if op.wants(1) else (y,)


@operator("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_layer_normalization(
    op: Op, x: Symbol, skip: Symbol, scale: Symbol, *others: Symbol | None
) -> tuple[Symbol | None, ...]:
    is_centred = op.type == "SkipLayerNormalization"
    shift, bias = (*[None] * (not is_centred), *others, None, None)[:2]
    rules.require_broadcast("skip", skip.spec, x.spec)
    # The bias comes first, so that the product before it can absorb both additions.
    total = op.apply(cmd.add(), op.apply(cmd.add(), x, bias) if bias else x, skip)
    norm = (cmd.layer_norm if is_centred else cmd.rmsnorm)(-1, op.attribute("epsilon"))
    y = op.cast(apply_norm(op, norm, total, scale, *filter(None, [shift])), x.dtype)
    mean, inverse = (
        statistics(op, total, is_centred) if op.wants(1) or op.wants(2) else (None, None)
    )
    return y, mean, inverse, total


@operator("com.microsoft.EmbedLayerNormalization")
def _embed_layer_normalization(
    op: Op,
    ids: Symbol,
    segment_ids: Symbol | None,
    words: Symbol,
    positions: Symbol,
    segments: Symbol | None,
    scale: Symbol,
    shift: Symbol,
    mask: Symbol | None = None,
    position_ids: Symbol | None = None,
) -> tuple[Symbol, ...]:
    op.attribute("mask_index_type")  # this only informs ONNX Runtime's shape inference
    if ids.ndim != 2:
        raise ShapeError(f"input_ids must be [batch, sequence], found {ids.spec}")
    if bool(segment_ids) != bool(segments):
        raise OperandError("segment_ids and segment_embedding go together")
    position_ids = position_ids or op.make(cmd.arange(), ids.shape[1:], DType.INT64)
    total = op.apply(cmd.index_select(), words, ids)
    for table, indices in ((positions, position_ids), (segments, segment_ids)):
        if table:
            total = op.apply(cmd.add(), total, op.apply(cmd.index_select(), table, indices))
    y = apply_norm(op, cmd.layer_norm(-1, op.attribute("epsilon")), total, scale, shift)
    lengths = op.constant(0, DType.INT32).expand(ids.shape[:1])
    if mask:
        is_token = op.apply(cmd.equal(), mask, op.constant(1, mask.dtype))
        lengths = op.apply(cmd.reduce_sum(1, False), op.cast(is_token, DType.INT32))
    return op.cast(y, total.dtype), op.cast(lengths, DType.INT32), total

"""Fusion patterns, which recognise the commands that exporters decompose into simpler operators.

A pattern looks back from a symbol that has just been made. If it matches, it adds a fused node and
returns that node's output. It removes nothing: the pieces stay as long as something else reads
them.
"""

from __future__ import annotations

from nnc.formats.onnx.patterns import (
    activations,
    angles,
    attention,
    casts,
    normalization,
    quantization,
    reshapes,
    rotary,
    softmax,
)
from nnc.formats.onnx.patterns.matching import PatternMatcher
from nnc.ir.symbols import Symbol

_PATTERNS = (
    quantization.scaled_integer_product,
    quantization.split_bytes,
    activations.gelu,
    activations.swish,
    normalization.layer_or_rms_norm,
    normalization.scale_or_bias,
    softmax.softmax,
    attention.attention,
    attention.grouped_query_attention,
    casts.round_trip,
    casts.narrow_norm,
    rotary.by_features,
    rotary.by_pairs,
    rotary.partial,
    angles.angle_of_origin,
    reshapes.flattened_gemm,
    reshapes.flattened_softmax,
)


def fuse(matcher: PatternMatcher, symbol: Symbol) -> Symbol:
    """Returns the output of the first pattern that matches at `symbol`, or else `symbol`."""
    if symbol.dtype.is_float:
        for pattern in _PATTERNS:
            if found := pattern(matcher, symbol):
                return found
    return symbol

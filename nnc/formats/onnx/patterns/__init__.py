"""Recognises the fused commands that exporters spell out.

An idiom looks back from a symbol that has just been made, and may add a node that computes the
same in one go. It removes nothing: the pieces stay for as long as something else reads them.
"""

from __future__ import annotations

from nnc.formats.onnx.patterns import activations, attention, norms, reshapes, softmax
from nnc.formats.onnx.patterns.matching import Matcher
from nnc.ir.symbols import Symbol

_IDIOMS = (
    activations.gelu,
    activations.swish,
    norms.normalised,
    norms.absorbed_operand,
    softmax.softmax,
    attention.attention,
    reshapes.flattened_product,
)


def recognised(matcher: Matcher, symbol: Symbol) -> Symbol:
    if symbol.dtype.is_float:
        for idiom in _IDIOMS:
            if found := idiom(matcher, symbol):
                return found
    return symbol

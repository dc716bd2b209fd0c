"""Removes reshapes that only work around the limits of ONNX's operators."""

from __future__ import annotations

from nnc import cmd
from nnc.formats.onnx.patterns.matching import PatternMatcher
from nnc.ir.symbols import Symbol
from nnc.ir.views import Reshape


def flattened_gemm(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Removes the reshapes around a Gemm, which in ONNX takes only matrices.

    The commands that follow can then be fused into the product.
    """
    for product in matcher.inputs(y, Reshape):
        command = matcher.operation(product)
        if not isinstance(command, cmd.gemm) or command.transpose_a:
            return None
        rows, w, *bias = matcher.inputs(product, command)
        is_plain = rows.ndim == w.ndim == 2 and all(each.ndim <= 1 for each in bias)
        # If there are no columns, the reshape could change the number of rows too.
        splits_rows = y.ndim > 2 and y.shape[-1] == product.shape[-1] != 0
        if is_plain and splits_rows and matcher.has_one_reader(product):
            (x,) = matcher.inputs(rows, Reshape) or [rows]
            shape = (*y.shape[:-1], rows.shape[1])
            return matcher.builder.apply(
                command, x if x.shape == shape else x.reshape(shape), w, *bias
            )
    return None


def flattened_softmax(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Removes the reshapes that ONNX's version converter puts around a softmax of the last axis.

    They would hide an attention.
    """
    for weights in matcher.inputs(y, Reshape):
        for rows in matcher.inputs(weights, cmd.softmax(-1)):
            for x in matcher.inputs(rows, Reshape):
                is_same = x.shape == y.shape and x.shape[-1:] == rows.shape[-1:]
                if is_same and matcher.has_one_reader(weights):
                    return matcher.builder.apply(cmd.softmax(-1), x)
    return None

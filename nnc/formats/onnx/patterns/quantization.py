"""The integer product, cast and multiplication that make up a dynamically quantised layer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from nnc import cmd
from nnc.commands.quantization import IntegerProduct
from nnc.core.dtypes import DType
from nnc.formats.onnx.patterns.matching import PatternMatcher, is_scalar
from nnc.ir.quantized import unpack_nibbles
from nnc.ir.symbols import Symbol


def scaled_integer_product(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Matches `float(a @ b + bias) * (a_scale * b_scale)`, and gives each scale to its operand."""
    for floats, scales in matcher.commuted(y, cmd.mul()) if y.dtype is DType.FLOAT32 else ():
        for sums, bias in _sums(matcher, floats):
            product = _float_product(matcher, sums, scales) if sums.shape == y.shape else None
            if product and bias:
                apply, cast = matcher.builder.apply, matcher.builder.cast
                return apply(cmd.add(), product, apply(cmd.mul(), cast(bias, y.dtype), scales))
            if product:
                return product
    return None


def _sums(matcher: PatternMatcher, floats: Symbol) -> Iterator[tuple[Symbol, Symbol | None]]:
    """Yields what may be the product and the integer bias, which some quantisers add first."""
    for total in matcher.inputs(floats, cmd.datatype_conversion):
        if total.dtype is DType.INT32:
            yield total, None
            yield from matcher.commuted(total, cmd.add())


def _float_product(matcher: PatternMatcher, sums: Symbol, scales: Symbol) -> Symbol | None:
    node = matcher.producer(sums)
    if not node or not isinstance(node.operation, IntegerProduct):
        return None
    (a, b, a_zero, b_zero), product = node.inputs, node.operation.product
    assert b
    has_columns = isinstance(product, cmd.gemm) and b.ndim > 1
    for a_scale, b_scale in matcher.commuted(scales, cmd.mul()):
        fits_b = is_scalar(b_scale) or (has_columns and b_scale.shape == b.shape[-1:])
        # Of two single scales, the stored one goes to the weight, which then stays a constant.
        if fits_b and is_scalar(a_scale) and (b_scale.variable or not a_scale.variable):
            factors = (
                matcher.builder.apply(cmd.dequantize(), codes, _flat(scale), zero)
                for codes, scale, zero in ((a, a_scale, a_zero), (b, b_scale, b_zero))
            )
            return matcher.builder.apply(product, *factors)
    return None


def _flat(scale: Symbol) -> Symbol:
    return scale.reshape(()) if scale.ndim and is_scalar(scale) else scale


def split_bytes(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Matches the sum of products with the high and the low bits of 8-bit codes, as nnc exports."""
    product = cmd.gemm(transpose_b=True)
    operands = [matcher.inputs(term, product) for term in matcher.inputs(y, cmd.add())]
    if list(map(len, operands)) != [2, 2] or operands[0][0] is not operands[1][0]:
        return None
    (x, first), (_, second) = operands
    command, parts = (
        matcher.operation(first),
        [matcher.inputs(w, cmd.dequantize) for w in (first, second)],
    )
    if (
        list(map(len, parts)) != [3, 3]
        or matcher.operation(second) != command
        or first.spec != second.spec
    ):
        return None
    if (command.bits, command.axis) != (4, -1):
        return None
    high, low = ([matcher.builder.values.fixed(each) for each in part] for part in parts)
    if any(each is None for each in (*high, *low)):
        return None
    (high_codes, high_scale, high_zero), (low_codes, scale, low_zero) = cast("Any", (high, low))
    if any(each.dtype != np.uint8 or each.max(initial=0) > 15 for each in (high_zero, low_zero)):
        return None
    if not np.array_equal(high_scale, 16 * scale):
        return None
    codes = (unpack_nibbles(high_codes) << 4 | unpack_nibbles(low_codes))[..., : first.shape[-1]]
    graph = matcher.builder.graph
    joined = graph.constant(graph.fresh_name(parts[1][0].name), codes)
    zero = matcher.builder.constant(high_zero << 4 | low_zero)
    w = matcher.builder.apply(command.replace(bits=8, length=None), joined, parts[1][1], zero)
    return matcher.builder.apply(product, x, w)

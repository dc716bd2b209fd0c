"""The integer product, cast and multiplication that make up a dynamically quantised layer."""

from __future__ import annotations

from collections.abc import Iterator

from nnc import cmd
from nnc.commands.quantization import IntegerProduct
from nnc.core.dtypes import DType
from nnc.formats.onnx.patterns.matching import PatternMatcher, is_scalar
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

"""The integer product, cast and multiplication that make up a dynamically quantised layer."""

from __future__ import annotations

from nnc import cmd
from nnc.commands.quantization import IntegerProduct
from nnc.core.dtypes import DType
from nnc.formats.onnx.patterns.matching import PatternMatcher, is_scalar
from nnc.ir.symbols import Symbol


def scaled_integer_product(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Matches `float(a @ b) * (a_scale * b_scale)`, and gives each scale to its own operand."""
    for floats, scales in matcher.commuted(y, cmd.mul()) if y.dtype is DType.FLOAT32 else ():
        for sums in matcher.inputs(floats, cmd.datatype_conversion):
            node = matcher.producer(sums)
            if not node or not isinstance(node.operation, IntegerProduct) or sums.shape != y.shape:
                continue
            (a, b, a_zero, b_zero), product = node.inputs, node.operation.product
            assert b
            is_gemm = isinstance(product, cmd.gemm)
            for a_scale, b_scale in matcher.commuted(scales, cmd.mul()):
                is_per_column = is_gemm and b.ndim > 1 and b_scale.shape == b.shape[-1:]
                is_own = not a_scale.variable or b_scale.variable
                if is_own and is_scalar(a_scale) and (is_scalar(b_scale) or is_per_column):
                    factors = (
                        matcher.builder.apply(cmd.dequantize(), codes, _flat(scale), zero)
                        for codes, scale, zero in ((a, a_scale, a_zero), (b, b_scale, b_zero))
                    )
                    return matcher.builder.apply(product, *factors)
    return None


def _flat(scale: Symbol) -> Symbol:
    return scale.reshape(()) if scale.ndim and is_scalar(scale) else scale

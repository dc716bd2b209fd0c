"""Matrix products and determinants."""

from __future__ import annotations

from nnc import cmd
from nnc.formats.onnx.export.commands.quantized_weights import quantized_product
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


@converts(cmd.gemm)
def _gemm(
    op: Op, command: cmd.gemm, a: OnnxValue, b: OnnxValue, bias: OnnxValue | None
) -> OnnxValue:
    if not (y := quantized_product(op, command)):
        if a.ndim == b.ndim == 2:
            return op("Gemm", a, b, bias, transA=command.transpose_a, transB=command.transpose_b)
        a = op.swap_last(a) if command.transpose_a and a.ndim > 1 else a
        y = op("MatMul", a, op.swap_last(b) if command.transpose_b and b.ndim > 1 else b)
    return y + bias if bias else y


@converts(cmd.det)
def _det(op: Op, command: cmd.det, x: OnnxValue) -> OnnxValue:
    return op("Det", x)

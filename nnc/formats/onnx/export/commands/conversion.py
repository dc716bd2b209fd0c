"""Conversions between dtypes, and computed dimensions."""

from __future__ import annotations

from nnc import cmd
from nnc.core.dtypes import DType
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue
from nnc.formats.onnx.model_file import code_of


@converts(cmd.datatype_conversion, widens=False)
def _convert(op: Op, command: cmd.datatype_conversion, x: OnnxValue) -> OnnxValue:
    return x.to(op.result.dtype)


@converts(cmd.bitcast, widens=False)
def _bitcast(op: Op, command: cmd.bitcast, x: OnnxValue) -> OnnxValue:
    dtype = op.result.dtype
    if dtype is x.dtype or not (dtype.is_float or x.dtype.is_float):
        return x.to(dtype)  # which keeps the bits of an integer
    return op.node("BitCast", [x], [dtype], to=code_of(dtype))[0]


@converts(cmd.dimension)
def _dimension(op: Op, command: cmd.dimension, x: OnnxValue) -> OnnxValue:
    op.dimensions[command.called] = x.to(DType.INT64)
    return x

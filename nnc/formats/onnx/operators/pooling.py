"""Pooling operators."""

from __future__ import annotations

from typing import Any

from nnc import cmd
from nnc.core import dims
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators import windows
from nnc.formats.onnx.operators.windows import compact, per_axis
from nnc.ir.symbols import Symbol


def _window(op: Op, x: Symbol) -> dict[str, Any]:
    kernel, strides = per_axis(op, "kernel_shape", x), per_axis(op, "strides", x)
    dilations = per_axis(op, "dilations", x)
    return {
        "kernel": compact(kernel),
        "stride": compact(strides),
        "dilation": compact(dilations),
        "padding": windows.padding(op, x, kernel, strides, dilations),
        # With auto_pad, ONNX's formulas give the same sizes either way.
        "ceil_mode": bool(op.attribute("ceil_mode")) and windows.auto_pad(op) in ("NOTSET", ""),
    }


@operator("AveragePool")
def _average_pool(op: Op, x: Symbol) -> Symbol:
    counts_padding = bool(op.attribute("count_include_pad"))
    command = cmd.average_pool(count_include_pad=counts_padding, **_window(op, x))
    # Where a window overhangs the padding, ONNX's reference counts the overhang and ONNX Runtime
    # does not. nnc follows PyTorch, whose exports rely on this. PyTorch has no dilated average
    # pool, so that case is rejected.
    is_disputed = counts_padding and command.dilation != 1
    if is_disputed and command.infer(x.spec) != command.replace(ceil_mode=False).infer(x.spec):
        raise ParameterError("count_include_pad is not supported for dilated windows that overhang")
    return op.apply(command, x)


@operator("MaxPool")
def _max_pool(op: Op, x: Symbol) -> tuple[Symbol, Symbol | None]:
    window, is_column_major = _window(op, x), op.attribute("storage_order")
    floats = op.cast(x, DType.FLOAT32) if x.dtype.itemsize == 1 else x
    y = op.cast(op.apply(cmd.max_pool(**window), floats), x.dtype)
    if not op.wants(1):
        return y, None
    indices = op.apply(cmd.argmax_pool(**window), floats)
    indices = _column_major(op, indices, x) if is_column_major else indices
    images = (dims.product(x.shape[:2]),)
    starts = op.make(cmd.arange(0, dims.product(x.shape[2:])), images, DType.INT64)
    return y, op.apply(cmd.add(), indices, starts.reshape(*x.shape[:2], *[1] * (x.ndim - 2)))


def _column_major(op: Op, indices: Symbol, x: Symbol) -> Symbol:
    """Converts row-major flat indices into an image of `x` to column-major ones."""
    total = op.constant(0, DType.INT64)
    for length in reversed(x.shape[2:]):
        size = op.constant(length, DType.INT64)
        digit = op.apply(cmd.mod(), indices, size)
        total = op.apply(cmd.add(), op.apply(cmd.mul(), total, size), digit)
        indices = op.apply(cmd.trunc_div(), indices, size)
    return total


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(op: Op, x: Symbol) -> Symbol:
    declaration = cmd.reduce_max if op.type == "GlobalMaxPool" else cmd.reduce_mean
    return op.apply(declaration(range(2, x.ndim)), x)

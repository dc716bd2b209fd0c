"""Pools."""

from __future__ import annotations

from nnc import cmd
from nnc.core.errors import ParameterError
from nnc.formats.onnx.operator import Op, operator
from nnc.formats.onnx.operators import windows
from nnc.formats.onnx.operators.windows import compact, per_axis
from nnc.graph.symbols import Symbol


@operator("MaxPool")
def _max_pool(op: Op, x: Symbol) -> Symbol:
    kernel, strides = per_axis(op, "kernel_shape", x), per_axis(op, "strides", x)
    if max(dilations := per_axis(op, "dilations", x)) > 1:
        raise ParameterError("attribute dilations is not supported")
    op.attribute("storage_order")  # it concerns the indices alone
    padding = windows.padding(op, x, kernel, strides, dilations)
    ceil_mode = bool(op.attribute("ceil_mode"))
    return op.apply(cmd.max_pool(compact(kernel), compact(strides), padding, ceil_mode), x)


@operator("GlobalAveragePool")
def _global_average_pool(op: Op, x: Symbol) -> Symbol:
    return op.apply(cmd.reduce_mean(range(2, x.ndim)), x)

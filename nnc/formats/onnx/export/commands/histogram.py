"""Counting values by range."""

from __future__ import annotations

import math

from nnc import cmd
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


@converts(cmd.histogram)
def _histogram(
    op: Op, command: cmd.histogram, x: OnnxValue, edges: OnnxValue | None
) -> list[OnnxValue]:
    (count,), size = op.result.shape, dims.product(x.shape)
    x = op.reshape(x.to(DType.FLOAT64), [size])
    cells = op("Where", op("IsNaN", x), count - 1, _cells(op, command, x, edges, count))
    zeros, ones = op.full([count], 0, DType.INT64), op.full([size], 1, DType.INT64)
    counts = op("ScatterElements", zeros, cells.to(DType.INT64), ones, reduction="add")
    names = ("ReduceMin", "ReduceMax", "ReduceSum", "ReduceSumSquare")
    stats = op("Concat", *(op.reduce(name, x, [0]) for name in names), axis=0)
    return [counts, op("Where", op("IsNaN", op.reduce("ReduceL1", x, [0])), math.nan, stats)]


def _cells(
    op: Op, command: cmd.histogram, x: OnnxValue, edges: OnnxValue | None, count: Size
) -> OnnxValue:
    low, high = command.bounds
    if edges:
        passed = op("GreaterOrEqual", op("Unsqueeze", x, [1]), edges).to(x.dtype)
        return op.reduce("ReduceSum", passed, [1], False) - x.equals(op("Gather", edges, -1))
    if command.mode == "even":
        bins = op("Min", op("Floor", (x - low) * command.bins / (high - low)), command.bins - 1)
        return op("Where", x < low, 0, op("Where", x > high, command.bins + 1, bins + 1))
    middle, steps = count // 2 - 1, op("Ceil", op("Log", abs(x) / low) / math.log(command.rate))
    return op("Sign", x) * op("Clip", steps, 0, middle) + middle

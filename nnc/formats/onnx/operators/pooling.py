"""Pooling operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core import dims
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators import windows
from nnc.formats.onnx.operators.reshaping import reshaped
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
    # does not. nnc follows PyTorch, whose exports rely on the latter. PyTorch has no dilated
    # average pool, and there ONNX's own test asks for the former.
    if counts_padding and command.dilation != 1:
        return _mean_with_zeros(op, x)
    return op.apply(command, x)


def _mean_with_zeros(op: Op, x: Symbol) -> Symbol:
    """Averages each window, with zeros in its padding and in the cells that `ceil_mode` adds."""
    command = cmd.average_pool(count_include_pad=True, **_window(op, x))
    if not command.ceil_mode:
        return op.apply(command, x)
    geometry = (per_axis(op, name, x) for name in ("kernel_shape", "strides", "dilations"))
    axes = zip(
        x.shape[2:],
        command.infer(x.spec).shape[2:],
        windows.explicit_pads(op, x),
        *geometry,
        strict=True,
    )
    sides = [
        (before, dims.larger((count - 1) * stride + (kernel - 1) * step + 1 - size - before, 0))
        for size, count, (before, _), kernel, stride, step in axes
    ]
    padded = op.apply(cmd.pad([(0, 0), (0, 0), *sides]), x)
    return op.apply(command.replace(padding=0, ceil_mode=False), padded)


def _lp_norm(op: Op, x: Symbol, total: Callable[[Symbol], Symbol]) -> Symbol:
    """Returns `total(|x|^p)^(1/p)`, whose gradient is 0 where all the terms are."""
    if not (p := op.attribute("p")) > 0:
        raise ParameterError(f"p must be above 0, found {p}")
    # Higher powers would overflow float32 at ordinary values.
    wide = op.widened(x) if p <= 2 else op.cast(x, DType.FLOAT64)
    sums = total(op.apply(cmd.pow(), op.apply(cmd.abs(), wide), op.constant(p, wide.dtype)))
    is_zero = op.apply(cmd.equal(), sums, op.constant(0, wide.dtype))
    positive = op.apply(cmd.masked_fill(1), sums, is_zero)
    roots = op.apply(cmd.pow(), positive, op.constant(1 / p, wide.dtype))
    return op.cast(op.apply(cmd.masked_fill(0), roots, is_zero), x.dtype)


@operator("LpPool", since=2)
def _lp_pool(op: Op, x: Symbol) -> Symbol:
    cells = math.prod(per_axis(op, "kernel_shape", x))
    return _lp_norm(op, x, lambda terms: op.scaled(_mean_with_zeros(op, terms), cells))


@operator("GlobalLpPool")
def _global_lp_pool(op: Op, x: Symbol) -> Symbol:
    return _lp_norm(op, x, lambda terms: op.apply(cmd.reduce_sum(range(2, x.ndim)), terms))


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


@operator("MaxUnpool")
def _max_unpool(op: Op, x: Symbol, indices: Symbol, output_shape: Symbol | None = None) -> Symbol:
    rules.require_shape("I", indices.spec, x.shape)
    count = x.ndim - 2
    kernel, strides = (op.attribute(name) or [1] * count for name in ("kernel_shape", "strides"))
    pads = op.attribute("pads") or [0] * 2 * count
    if (len(kernel), len(strides), len(pads)) != (count, count, 2 * count):
        raise ParameterError(f"kernel_shape, strides and pads must describe {count} axes")
    sizes = [
        (size - 1) * strides[axis] + kernel[axis] - sum(pads[axis::count])
        for axis, size in enumerate(x.shape[2:])
    ]
    shape = op.sizes(output_shape, "output_shape") if output_shape else [*x.shape[:2], *sizes]
    zeros, flat = op.constant(0, x.dtype).expand(dims.product(shape)), (dims.product(x.shape),)
    y = op.apply(cmd.scatter_elements(0), zeros, reshaped(indices, flat), reshaped(x, flat))
    return reshaped(y, tuple(shape))


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(op: Op, x: Symbol) -> Symbol:
    declaration = cmd.reduce_max if op.type == "GlobalMaxPool" else cmd.reduce_mean
    return op.apply(declaration(range(2, x.ndim)), x)

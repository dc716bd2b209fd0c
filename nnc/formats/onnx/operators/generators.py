"""Operators that make tensors from attributes and shapes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnc import cmd
from nnc.core import dims
from nnc.core.dims import Dim, floats
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError, ShapeError
from nnc.expressions.elementwise import maximum
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.float_arithmetic import as_integer
from nnc.formats.onnx.model_file import dtype_of
from nnc.ir.symbols import Symbol

_CONSTANT_DTYPES = {
    "value": None,
    "value_float": DType.FLOAT32,
    "value_floats": DType.FLOAT32,
    "value_int": DType.INT64,
    "value_ints": DType.INT64,
}


@operator("Constant")
def _constant(op: Op) -> Symbol:
    for name, dtype in _CONSTANT_DTYPES.items():
        if (value := op.attribute(name)) is not None:
            return op.constant(value, dtype, op.outputs[0])
    raise ParameterError("a value other than numbers in a dense tensor is not supported")


@operator("ConstantOfShape")
def _constant_of_shape(op: Op, shape: Symbol) -> Symbol:
    value = op.attribute("value", np.zeros(1, np.float32))
    if value.size != 1:
        raise ParameterError(f"value must be one number, found {value.size}")
    return op.constant(value.reshape(())).expand(op.sizes(shape, "the shape"))


@operator("Shape")
def _shape(op: Op, x: Symbol) -> Symbol:
    return op.constant(x.shape[op.attribute("start") : op.attribute("end")], DType.INT64)


@operator("Size")
def _size(op: Op, x: Symbol) -> Symbol:
    return op.constant(dims.product(x.shape), DType.INT64)


@operator("Range")
def _range(op: Op, start: Symbol, limit: Symbol, delta: Symbol) -> Symbol:
    op.attribute("stash_type")  # arange rounds each value once, whatever its dtype
    if any(op.if_known(each) is None for each in (start, limit, delta)):
        return _computed_range(op, start, limit, delta)
    first, last = op.number_or_size(start, "the start"), op.number_or_size(limit, "the limit")
    step = op.number_or_size(delta, "the step")
    if not isinstance(step, Dim) and (not step or not math.isfinite(step)):
        raise ParameterError(f"the step must be finite and not 0, found {step}")
    try:
        count = _count(first, last, step)
    except ArithmeticError:
        raise ParameterError(f"a range from {first} to {last} has no end") from None
    return op.make(cmd.arange(first, step), (dims.larger(count, 0),), start.dtype)


def _computed_range(op: Op, *arguments: Symbol) -> Symbol:
    dtype = arguments[0].dtype
    wide = DType.FLOAT64 if dtype.is_float else DType.INT64
    start, limit, step = (op.cast(each.reshape(()), wide) for each in arguments)
    steps = (
        op.apply(cmd.ceil(), (limit - start) / step)
        if dtype.is_float
        else -((start - limit) // step)
    )
    if not dtype.is_float and op.fixed(step) == 1:
        steps = limit - start  # which other uses of the same number can be seen to equal
    count = op.size(maximum(op.cast(steps, DType.INT64), 0))
    first, stride = op.fixed(start), op.fixed(step)
    if first is not None and stride is not None:
        return op.make(cmd.arange(first.item(), stride.item()), (count,), dtype)
    return op.cast(start + op.make(cmd.arange(), (count,), wide) * step, dtype)


def _count(*arguments: Any) -> Any:
    """Returns a range's length, `ceil((limit - start) / step)`, in float64 as ONNX Runtime does."""
    # For multiples of 1/256 integer arithmetic gives the same, and integer sizes simplify better.
    whole: list[Any] = [
        None if dims.is_float(x) and dims.mentioned(x) else as_integer(x * 256) for x in arguments
    ]
    if None in whole:
        first, last, step = arguments
        steps = floats.call("div", floats.call("sub", last, first), step)
        return floats.call("int", floats.call("ceil", steps))
    first, last, step = whole
    return -((first - last) // step)


@operator("EyeLike")
def _eye_like(op: Op, like: Symbol) -> Symbol:
    if like.ndim != 2:
        raise ShapeError(f"the input must be a matrix, found {like.spec}")
    code, (height, width) = op.attribute("dtype"), like.shape
    ones = op.make(cmd.arange(op.attribute("k")), (height,), DType.INT64)
    is_one = op.apply(cmd.equal(), ones[:, None], op.make(cmd.arange(), (width,), DType.INT64))
    return op.cast(is_one, dtype_of(code) if code else like.dtype)

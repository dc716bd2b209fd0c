"""Tensors that are made from their parameters, and random numbers."""

from __future__ import annotations

from nnc import cmd
from nnc.core import shapes
from nnc.core.dtypes import DType
from nnc.core.shapes import Spec
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


@converts(cmd.set)
def _set(op: Op, command: cmd.set) -> list[OnnxValue | None]:
    return [y and op.full(y.shape, command.value, y.dtype) for y in op.current.outputs]


@converts(cmd.arange)
def _arange(op: Op, command: cmd.arange) -> OnnxValue:
    (count,), dtype = op.result
    y = op.arange(count).to(DType.FLOAT64 if dtype.is_float else DType.INT64).scaled(command.step)
    return y if command.start == 0 else y + command.start


@converts(cmd.one_hot, widens=False)
def _one_hot(
    op: Op, command: cmd.one_hot, indices: OnnxValue, values: OnnxValue | None
) -> OnnxValue:
    """OneHot has kernels for only a few pairs of dtypes."""
    rank = op.result.rank
    axis = shapes.axis_of(command.axis, rank)
    wanted = op("Unsqueeze", indices.to(DType.INT64), [axis])
    wanted = op("Where", wanted < 0, wanted + command.depth, wanted)
    is_hot = wanted.equals(op.arange(command.depth, rank - 1 - axis))
    return op("Gather", values, is_hot.to(DType.INT64)) if values else is_hot


def _drawn(op: Op, operator: str, like: Spec, seed: int | None, **attributes: float) -> OnnxValue:
    zeros = op.full(like.shape, 0, like.dtype).widened()
    # The seed is a float32 attribute, which holds 24 bits.
    return op(operator, zeros, seed=None if seed is None else float(seed % 2**24), **attributes)


@converts(cmd.random_normal)
def _random_normal(op: Op, command: cmd.random_normal) -> OnnxValue:
    # A scale of 0 as an attribute would stop ONNX Runtime's process.
    return (
        _drawn(op, "RandomNormalLike", op.result, command.seed).scaled(command.std) + command.mean
    )


@converts(cmd.random_uniform)
def _random_uniform(op: Op, command: cmd.random_uniform) -> OnnxValue:
    low, high = float(command.low), float(command.high)
    y = _drawn(op, "RandomUniformLike", op.result, command.seed, low=low, high=high)
    return op("Clip", y, *command.extremes(op.result.dtype))


@converts(cmd.dropout, widens=False)
def _dropout(op: Op, command: cmd.dropout, x: OnnxValue) -> list[OnnxValue]:
    if not command.training:
        return [x, op.full(x.shape, 1, DType.UINT8)]
    draws = Spec(() if command.entirety else x.shape, DType.FLOAT32)
    is_kept = op.expand(
        ~(_drawn(op, "RandomUniformLike", draws, command.seed) < command.p), x.shape
    )
    factor = 1 / (1 - command.p) if command.p < 1 else 0
    return [op("Where", is_kept, x.widened() * factor, 0), is_kept]

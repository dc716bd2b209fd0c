"""Operators that draw random numbers."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core.dtypes import DType
from nnc.core.errors import ShapeError
from nnc.core.shapes import Shape
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.model_file import dtype_of
from nnc.ir.symbols import Symbol


def _seed(op: Op) -> int | None:
    """ONNX's seed is a float, whose bits serve as nnc's."""
    seed = op.attribute("seed")
    return None if seed is None else int(np.float32(seed).view(np.int32))


def _dtype(op: Op, like: Symbol | None) -> DType:
    code = op.attribute("dtype")
    return like.dtype if like and not code else dtype_of(code)


def _fractions(op: Op, shape: Shape) -> Symbol:
    """Draws from [0, 1), in float64 so that rare outcomes keep their probability."""
    return op.make(cmd.random_uniform(seed=_seed(op)), shape, DType.FLOAT64)


@operator("RandomNormal", "RandomNormalLike")
def _random_normal(op: Op, like: Symbol | None = None) -> Symbol:
    command = cmd.random_normal(op.attribute("mean"), op.attribute("scale"), _seed(op))
    return op.make(command, like.shape if like else tuple(op.attribute("shape")), _dtype(op, like))


@operator("RandomUniform", "RandomUniformLike")
def _random_uniform(op: Op, like: Symbol | None = None) -> Symbol:
    command = cmd.random_uniform(op.attribute("low"), op.attribute("high"), _seed(op))
    return op.make(command, like.shape if like else tuple(op.attribute("shape")), _dtype(op, like))


@operator("Bernoulli")
def _bernoulli(op: Op, p: Symbol) -> Symbol:
    rules.common_dtype(input=p.spec)
    is_one = op.apply(cmd.less(), _fractions(op, p.shape), op.cast(p, DType.FLOAT64))
    return op.cast(is_one, _dtype(op, p))


@operator("Multinomial")
def _multinomial(op: Op, logits: Symbol) -> Symbol:
    if logits.ndim != 2:
        raise ShapeError(f"the input must be [batch, classes], found {logits.spec}")
    shares = op.apply(cmd.softmax(), op.cast(logits, DType.FLOAT64))
    ends = op.apply(cmd.cumsum(-1), shares)[:, None]
    # Rounding may leave the last end below 1, so the draws are scaled to it.
    fractions = _fractions(op, (logits.shape[0], op.attribute("sample_size"), 1))
    is_past = op.apply(cmd.greater(), ends, op.apply(cmd.mul(), fractions, ends[..., -1:]))
    return op.cast(op.apply(cmd.argmax(axis=-1, keepdims=False), is_past), _dtype(op, None))

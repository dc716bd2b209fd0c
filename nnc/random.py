"""Random tensors, which `seed` makes repeatable on any device and with any number of threads.

In a function that is being traced, or with a named size, a draw is a node, and each run of the plan
draws anew.
"""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from nnc import cmd
from nnc.backends.generator import seed
from nnc.commands.framework import rules
from nnc.commands.framework.base import Command
from nnc.core import shapes
from nnc.core.dims import Dim, Size
from nnc.core.dtypes import INTEGERS, DType, DTypeLike, as_dtype
from nnc.core.errors import DTypeError, OperandError, ParameterError, ShapeError, missing_attribute
from nnc.core.shapes import Spec
from nnc.core.tensor import Tensor
from nnc.expressions import elementwise, reductions, selection
from nnc.expressions.creation import Sizes, generate
from nnc.expressions.dispatch import apply, graph_for, traced_graph
from nnc.expressions.signatures import Input, R, axis_in, operand, public

__all__ = ["categorical", "integers", "normal", "permutation", "seed", "uniform"]

# A float64 has this many values in [1/2, 1), so a wider range of integers would have gaps.
_WIDEST_RANGE = 2**53


def _draw(command: Command, size: Any, dtype: DTypeLike, device: str, *named: object) -> Any:
    shape = shapes.as_shape(() if size is None else size)
    graph = graph_for((*shape, *named))
    return generate(
        command, Spec(shape, as_dtype(dtype)), device, traced_graph() if graph is None else graph
    )


def _fractions(shape: Any, like: Any) -> Any:
    """Draws float64 numbers in (0, 1), in the graph or on the device of `like`."""
    command = cmd.random_uniform(2.0**-60, 1)
    if isinstance(like, Tensor):
        return _draw(command, shape, DType.FLOAT64, like.device)
    return apply(command, out=Spec(shapes.as_shape(shape), DType.FLOAT64), like=like)


@public
def normal(
    loc: float = 0,
    scale: float = 1,
    size: Sizes | None = None,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
) -> Tensor:
    """Normally distributed numbers of shape `size`, with mean `loc` and deviation `scale`."""
    _refuse_shape("normal", loc)
    return _draw(cmd.random_normal(loc, scale), size, dtype, device)


@public
def uniform(
    low: float = 0,
    high: float = 1,
    size: Sizes | None = None,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
) -> Tensor:
    """Numbers of shape `size`, drawn uniformly from `[low, high)`."""
    _refuse_shape("uniform", low)
    return _draw(cmd.random_uniform(low, high), size, dtype, device)


def _refuse_shape(name: str, first: object) -> None:
    if isinstance(first, list | tuple):
        raise ParameterError(f"{name}: give the shape by name, as in {name}(size={first})")


@public
def integers(
    low: Size,
    high: Size | None = None,
    size: Sizes | None = None,
    dtype: DTypeLike = "int64",
    device: str = "cpu",
) -> Tensor:
    """Whole numbers of shape `size`, drawn uniformly from `[low, high)`, or from `[0, low)`."""
    first, end = (shapes.as_size(x, "a bound") for x in ((0, low) if high is None else (low, high)))
    span, kind = end - first, as_dtype(dtype)
    if kind not in INTEGERS:
        raise DTypeError(f"integers: dtype must be {' or '.join(INTEGERS)}, found {kind}")
    if span < 1 or span > _WIDEST_RANGE:
        raise ParameterError(f"integers: [{first}, {end}) must hold from 1 to 2**53 numbers")
    for name, bound in (("low", first), ("high - 1", end - 1)):
        if not isinstance(bound, Dim):
            rules.require_representable(kind, name, bound)
    fractions = _draw(cmd.random_uniform(), size, DType.FLOAT64, device, first, end)
    return ((fractions * span).astype(DType.INT64) + first).astype(kind, copy=False)


@public
def permutation(x: Input[R], /, axis: int = 0, device: str = "cpu") -> R:
    """The int64 numbers below `x` in random order, or a tensor's slices along `axis`."""
    if isinstance(x, int | np.integer | Dim):
        return selection.argsort(_draw(cmd.random_uniform(), [x], DType.FLOAT64, device))
    value = operand(x)
    keys = _fractions([value.shape[axis_in(axis, value.ndim)]], value)
    return selection.take(value, selection.argsort(keys), axis)


@public
def categorical(
    weights: Input[R] | None = None,
    *,
    logits: Input[R] | None = None,
    samples: int | None = None,
    replace: bool = True,
) -> R:
    """Draws an int64 class from each row of `weights`, or of `softmax(logits)`.

    The classes lie along the last axis, and weights need not add up to 1. The result lacks that
    axis, or has `samples` draws along it, which without `replace` are all different.
    """
    if (weights is None) == (logits is None):
        raise ParameterError("categorical: give either weights or logits")
    given = operand(logits if weights is None else weights)
    if not given.ndim:
        raise ShapeError("categorical: expected an axis of classes, found shape []")
    scores = given.detach().astype(DType.FLOAT64, copy=False)
    scores = scores if weights is None else elementwise.log(scores)
    (count,) = shapes.as_shape([1 if samples is None else samples])
    if isinstance(scores, Tensor):
        _require_distribution(scores, 1 if replace else count, are_logits=weights is None)
    if samples is not None and replace:
        scores = scores[..., None, :].expand(count, 1)
    # The Gumbel-max trick: with this noise, each class is the largest as often as it should be.
    keys = scores - elementwise.log(-elementwise.log(_fractions(scores.shape, scores)))
    if samples is None or replace:
        return reductions.argmax(keys, -1)
    return selection.top_k(keys, count)[1]


def _require_distribution(scores: Tensor, needed: Any, are_logits: bool) -> None:
    if not (scores < math.inf).all():
        rule = (
            "logits must be numbers below infinity"
            if are_logits
            else "weights must be finite and not negative (pass scores as logits=)"
        )
        raise OperandError(f"categorical: {rule}")
    if ((scores > -math.inf).sum(-1) < needed).any():
        raise OperandError(f"categorical: a row has fewer than {needed} possible classes")


if not TYPE_CHECKING:

    def __getattr__(name):
        raise missing_attribute(__name__, name, __all__)

"""Losses. Each computes a term for every element or row, and `reduction` combines the terms."""

from __future__ import annotations

from typing import Annotated, Literal, TypeAlias

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.parameters import (
    Fraction,
    NonNegative,
    between,
    integer,
    one_of,
    optional,
)
from nnc.commands.framework.registry import register
from nnc.core.dtypes import FLOATS, INDICES
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, format_shape

__all__ = [
    "binary_crossentropy",
    "categorical_crossentropy",
    "mse",
    "sigmoid_binary_crossentropy",
    "smooth_l1",
    "softmax_crossentropy",
]

OverElements: TypeAlias = Annotated[
    Literal["mean", "sum", "none", "row_mean", "row_sum"],
    one_of("mean", "sum", "none", "row_mean", "row_sum"),
]
OverRows: TypeAlias = Annotated[Literal["mean", "sum", "none"], one_of("mean", "sum", "none")]


class Loss(Forward):
    outputs = "loss"

    @property
    def averages(self) -> bool:
        return self.params["reduction"] in ("mean", "row_mean")

    def kept_axes(self, rank: int) -> int:
        """Returns how many leading axes of the terms remain in the loss."""
        kept = {"none": rank, "row_mean": rank - 1, "row_sum": rank - 1}
        return kept.get(self.params["reduction"], 0)


class ElementLoss(Loss):
    """A loss with one term for each element of `x` and of `target`."""

    inputs = "x, target"
    backward_reads = "dloss, x, target"

    def infer(self, x: Spec, target: Spec) -> Specs:
        rules.require_shape("target", target, x.shape)
        if (kept := self.kept_axes(x.rank)) < 0:
            raise ShapeError("x must have an axis to be reduced by rows, found shape []")
        return [Spec(x.shape[:kept], rules.common_dtype(x=x, target=target)), x][: len(self.writes)]


@register
class mse(ElementLoss):
    """The squared error, `(x - target)²`."""

    reduction: OverElements = "mean"


@register
class smooth_l1(ElementLoss):
    """With `d = |x - target|`: `d² / (2·beta)` where `d < beta`, and `d - beta/2` elsewhere."""

    beta: NonNegative = 1
    reduction: OverElements = "mean"


@register
class binary_crossentropy(ElementLoss):
    """`-pos_weight·target·log(x) - (1 - target)·log(1 - x)`, with each logarithm at least -100."""

    pos_weight: NonNegative = 1
    reduction: OverElements = "mean"
    auxiliary = "target"


@register
class sigmoid_binary_crossentropy(ElementLoss):
    """The binary cross-entropy of `prob = sigmoid(x)`. It is finite for any finite logit."""

    pos_weight: NonNegative = 1
    reduction: OverElements = "mean"
    outputs = "loss, prob?"
    no_gradient = "prob"
    auxiliary = "target"


class ClassLoss(Loss):
    """A loss with one term for each row of `x`, whose last axis has an entry for each class."""

    label_smoothing: Fraction = 0
    ignore_index: Annotated[int | None, optional(between(-(2**63), 2**63 - 1, integer))] = None
    reduction: OverRows = "mean"
    inputs = "x, labels"
    backward_reads = "dloss, x, labels"
    auxiliary = "labels"
    in_place = "dx=x"
    checks_values = True

    def infer(self, x: Spec, labels: Spec) -> Specs:
        dtype = rules.common_dtype(x=x)
        if x.rank < 2:
            raise ShapeError(
                "x must have shape [rows, classes] or [batch, ..., classes], "
                f"found {format_shape(x.shape)}"
            )
        if rules.common_dtype(INDICES + FLOATS, labels=labels).is_float:
            rules.common_dtype(x=x, labels=labels)
            rules.require_shape("float labels", labels, x.shape)
        else:
            rules.require_shape("integer labels", labels, x.shape[:-1])
        return [Spec(x.shape[: self.kept_axes(x.rank - 1)], dtype), x][: len(self.writes)]


@register
class categorical_crossentropy(ClassLoss):
    """`-Σ t·log(x)` for each row of probabilities. A class with `t = 0` adds nothing.

    The classes lie along the last axis of `x`, as in [N, C] or [batch, time, C]. `labels` are
    either integer classes without that axis, which stand for one-hot rows, or float rows like `x`.
    The target is `t = (1 - label_smoothing)·row + label_smoothing/C`. A row whose class is
    `ignore_index` has no loss and no gradient, and a mean does not count it.
    """


@register
class softmax_crossentropy(ClassLoss):
    """The `categorical_crossentropy` of `prob = softmax(x)`, computed from the logits."""

    outputs = "loss, prob?"
    no_gradient = "prob"

"""Losses as modules. Class scores lie on axis 1, as in PyTorch, and not last, as in commands."""

from __future__ import annotations

from typing import Any

from nnc import cmd
from nnc.commands.framework.parameters import between, integer, one_of, positive
from nnc.commands.framework.rules import require_shape
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, format_shape
from nnc.expressions.dispatch import apply
from nnc.expressions.promotion import promote
from nnc.nn.arguments import check, described, operand
from nnc.nn.module import Module


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = check(self, "reduction", reduction, one_of("mean", "sum", "none"))

    def extra_repr(self) -> str:
        return described(self, reduction="mean")

    def _reduced(self, terms: Any) -> Any:
        if self.reduction == "none":
            return terms
        kind = cmd.reduce_mean if self.reduction == "mean" else cmd.reduce_sum
        return apply(kind(keepdims=False), terms)


class MSELoss(_Loss):
    """The squared error, by default its mean."""

    def forward(self, input: Any, target: Any) -> Any:
        return apply(cmd.mse(self.reduction), input, target)


class L1Loss(_Loss):
    """The absolute error, by default its mean."""

    def forward(self, input: Any, target: Any) -> Any:
        return apply(cmd.smooth_l1(0, self.reduction), input, target)


class SmoothL1Loss(_Loss):
    """The absolute error less `beta / 2`, which turns quadratic below an error of `beta`."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = check(self, "beta", beta, between(0, float("inf")))

    def forward(self, input: Any, target: Any) -> Any:
        return apply(cmd.smooth_l1(self.beta, self.reduction), input, target)


class HuberLoss(_Loss):
    """Half the squared error up to an error of `delta`, and linear beyond that."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = check(self, "delta", delta, positive)

    def forward(self, input: Any, target: Any) -> Any:
        return apply(cmd.smooth_l1(self.delta, self.reduction), input, target) * self.delta


class _WeightedLoss(_Loss):
    weight: Any

    def __init__(self, weight: Any = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class BCELoss(_WeightedLoss):
    """The binary cross-entropy of probabilities. `weight` broadcasts to the terms."""

    def forward(self, input: Any, target: Any) -> Any:
        if self.weight is None:
            return apply(cmd.binary_crossentropy(reduction=self.reduction), input, target)
        terms = apply(cmd.binary_crossentropy(reduction="none"), input, target)
        return self._reduced(terms * self.weight)


class BCEWithLogitsLoss(_WeightedLoss):
    """The binary cross-entropy of logits. `weight` and `pos_weight` broadcast to the terms."""

    pos_weight: Any

    def __init__(
        self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Any, target: Any) -> Any:
        x, target = operand(input), operand(target)
        if self.weight is None and self.pos_weight is None:
            return apply(cmd.sigmoid_binary_crossentropy(reduction=self.reduction), x, target)
        terms = apply(cmd.sigmoid_binary_crossentropy(reduction="none"), x, target)
        if self.pos_weight is not None:
            terms = terms + (self.pos_weight - 1) * target * apply(cmd.softplus(), -x)
        return self._reduced(terms if self.weight is None else terms * self.weight)


class NLLLoss(_WeightedLoss):
    """The negative of the log-probability of each target class, times that class's `weight`."""

    def __init__(
        self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = check(self, "ignore_index", ignore_index, integer)

    def forward(self, input: Any, target: Any) -> Any:
        return self._of_classes(_classes_last(input), operand(target), smoothing=0)

    def _weighted(self, logs: Any) -> Any:
        if self.weight is None:
            return logs
        require_shape(f"{type(self).__name__}: weight", self.weight.layout.spec, logs.shape[-1:])
        return logs * self.weight

    def _of_classes(self, logs: Any, target: Any, smoothing: float) -> Any:
        title = f"{type(self).__name__}: target"
        require_shape(title, Spec(target.shape, target.dtype), logs.shape[:-1])
        counts = apply(cmd.not_equal(), *promote(target, self.ignore_index))
        classes, logs = _or_zero(counts, target), self._weighted(logs)
        # An index may count from the end, but a class may not, so those move out of range.
        classes = apply(cmd.where(), classes < 0, classes - logs.shape[-1], classes)
        terms = apply(cmd.gather_elements(-1), logs, classes[..., None])[..., 0]
        if smoothing:
            average = apply(cmd.reduce_mean(-1, keepdims=False), logs)
            terms = (1 - smoothing) * terms + smoothing * average
        terms = _or_zero(counts, -terms)
        if self.reduction != "mean":
            return self._reduced(terms)
        shares = counts.astype(logs.dtype)
        if self.weight is not None:
            shares = shares * apply(cmd.index_select(), self.weight, classes)
        return self._reduced(terms) / self._reduced(shares)


class CrossEntropyLoss(NLLLoss):
    """The cross-entropy of logits, with classes or probabilities as the target."""

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, ignore_index=ignore_index, reduction=reduction)
        self.label_smoothing = check(self, "label_smoothing", label_smoothing, between(0, 1))

    def forward(self, input: Any, target: Any) -> Any:
        x, target, smoothing = _classes_last(input), operand(target), self.label_smoothing
        if is_soft := target.dtype.is_float:
            target = _classes_last(target)
        if self.weight is None and x.ndim > 1:
            ignored = None if is_soft else self.ignore_index
            return apply(cmd.softmax_crossentropy(smoothing, ignored, self.reduction), x, target)
        logs = apply(cmd.log_softmax(), x)
        if not is_soft:
            return self._of_classes(logs, target, smoothing)
        require_shape("CrossEntropyLoss: target", Spec(target.shape, target.dtype), x.shape)
        smoothed = (1 - smoothing) * target + smoothing / x.shape[-1]
        terms = apply(cmd.reduce_sum(-1, keepdims=False), self._weighted(logs) * smoothed)
        return self._reduced(-terms)


def _classes_last(scores: Any) -> Any:
    x = operand(scores)
    if not x.ndim:
        raise ShapeError(f"scores must have an axis of classes, found {format_shape(x.shape)}")
    return x if x.ndim < 3 else x.permute(0, *range(2, x.ndim), 1)


def _or_zero(condition: Any, x: Any) -> Any:
    return apply(cmd.where(), condition, *promote(x, 0))

"""The losses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.ranges import within
from nnc.backends.reference.common.sums import average, total
from nnc.commands.losses import ClassLoss, ElementLoss
from nnc.core.dtypes import Array

Formula = Callable[..., Any]


def _define(
    declaration: type[ElementLoss], term: Formula, x_gradient: Formula, target_gradient: Formula
) -> None:
    """Registers a loss from `term(command, x, target)` and its gradients.

    Each gradient is called as `gradient(command, dterm, x, target)`.
    """

    @forward(declaration)
    def _loss(
        command: ElementLoss, x: Array, target: Array, loss: Array, prob: Array | None = None
    ) -> None:
        combine = average if command.averages else total
        terms = term(command, x, target)
        loss[...] = combine(terms, range(loss.ndim, x.ndim)).reshape(loss.shape)
        if prob is not None:
            prob[...] = _sigmoid(x)

    @backward(declaration)
    def _backward(command: ElementLoss, dloss: Array, x: Array, target: Array, **out: Any) -> None:
        count = math.prod(x.shape[dloss.ndim :]) if command.averages else 1
        dterm = np.expand_dims(dloss / count, tuple(range(dloss.ndim, x.ndim)))
        for name, gradient in (("dx", x_gradient), ("dtarget", target_gradient)):
            if out[name] is not None:
                out[name][...] = gradient(command, dterm, x, target)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _smooth_l1(command: cmd.smooth_l1, x: Array, target: Array) -> Array:
    distance, beta = abs(x - target), command.beta
    return np.where(distance < beta, distance**2 / (2 * beta), distance - beta / 2)


def _smooth_l1_slope(command: cmd.smooth_l1, d: Array) -> Array:
    return np.where(abs(d) < command.beta, d / command.beta, np.sign(d))


def _define_binary(declaration: type[ElementLoss], logs: Formula, x_gradient: Formula) -> None:
    """Registers a binary cross-entropy. `logs(x)` returns `log(p)` and `log(1 - p)`."""

    def term(command: Any, x: Array, target: Array) -> Any:
        log_p, log_q = logs(x)
        return -command.pos_weight * target * log_p - (1 - target) * log_q

    def target_gradient(command: Any, dterm: Array, x: Array, target: Array) -> Any:
        log_p, log_q = logs(x)
        return dterm * (log_q - command.pos_weight * log_p)

    _define(declaration, term, x_gradient, target_gradient)


def _probability_gradient(command: Any, dterm: Array, x: Array, target: Array) -> Any:
    excess = (1 - target) * x - command.pos_weight * target * (1 - x)
    return dterm * excess / np.maximum(x * (1 - x), 1e-12)


def _logit_gradient(command: Any, dterm: Array, x: Array, target: Array) -> Any:
    return dterm * ((1 - target) * _sigmoid(x) - command.pos_weight * target * _sigmoid(-x))


_define(
    cmd.mse,
    lambda _, x, target: np.square(x - target),
    lambda _, dterm, x, target: 2 * (x - target) * dterm,
    lambda _, dterm, x, target: -2 * (x - target) * dterm,
)
_define(
    cmd.smooth_l1,
    _smooth_l1,
    lambda command, dterm, x, target: _smooth_l1_slope(command, x - target) * dterm,
    lambda command, dterm, x, target: -_smooth_l1_slope(command, x - target) * dterm,
)
_define_binary(
    cmd.binary_crossentropy,
    lambda x: (np.maximum(np.log(x), -100), np.maximum(np.log1p(-x), -100)),
    _probability_gradient,
)
_define_binary(
    cmd.sigmoid_binary_crossentropy,
    lambda x: (-np.logaddexp(0, -x), -np.logaddexp(0, x)),
    _logit_gradient,
)


def _targets(command: ClassLoss, x: Array, labels: Array) -> tuple[Array, Array]:
    """Returns the smoothed targets, and a column that is true for rows that are not ignored.

    An ignored row's targets are zeros.
    """
    classes, counted = x.shape[-1], np.ones((*x.shape[:-1], 1), bool)
    if labels.ndim < x.ndim:
        counted = labels[..., None].astype(np.int64) != command.ignore_index
        labels = within("labels", np.where(counted, labels[..., None], 0), 0, classes)
        labels = labels == np.arange(classes)
    smoothing = command.label_smoothing
    return counted * ((1 - smoothing) * labels + smoothing / max(classes, 1)), counted


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    logarithms: Array = shifted - np.log(total(np.exp(shifted), [x.ndim - 1]))
    return logarithms


@forward(cmd.categorical_crossentropy, cmd.softmax_crossentropy)
def _crossentropy(
    command: ClassLoss, x: Array, labels: Array, loss: Array, prob: Array | None = None
) -> None:
    targets, counted = _targets(command, x, labels)
    logarithms = _log_softmax(x) if isinstance(command, cmd.softmax_crossentropy) else np.log(x)
    terms = total(np.where(targets == 0, 0, -targets * logarithms), [x.ndim - 1])[..., 0]
    loss[...] = terms if loss.ndim else terms.sum() / (counted.sum() if command.averages else 1)
    if prob is not None:
        prob[...] = np.exp(logarithms)


@backward(cmd.categorical_crossentropy, cmd.softmax_crossentropy)
def _crossentropy_backward(
    command: ClassLoss,
    dloss: Array,
    x: Array,
    labels: Array,
    dx: Array | None,
    dlabels: Array | None,
) -> None:
    targets, counted = _targets(command, x, labels)
    weights = dloss[..., None] / (counted.sum() if command.averages else 1)
    if dlabels is not None:
        logarithms = _log_softmax(x) if isinstance(command, cmd.softmax_crossentropy) else np.log(x)
        terms = np.where(weights == 0, 0, -weights * logarithms)
        dlabels[...] = (1 - command.label_smoothing) * terms
    if dx is None:
        return
    if isinstance(command, cmd.softmax_crossentropy):
        slopes = np.exp(_log_softmax(x)) * total(targets, [x.ndim - 1]) - targets
        dx[...] = np.where(counted, weights * slopes, 0)
    else:
        dx[...] = np.where(targets == 0, 0, -weights * targets / x)

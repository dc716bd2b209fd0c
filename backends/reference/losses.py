"""The losses."""

from __future__ import annotations

import math

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.ranges import within
from nnc.backends.reference.sums import average, total
from nnc.commands.losses import ClassLoss, ElementLoss
from nnc.core.dtypes import Array


def _reduce(command: ElementLoss, loss: Array, terms: Array) -> None:
    combine = average if command.averages else total
    loss[...] = combine(terms, range(loss.ndim, terms.ndim)).reshape(loss.shape)


def _spread(command: ElementLoss, dloss: Array, x: Array) -> Array:
    """The gradient of each term."""
    count = math.prod(x.shape[dloss.ndim :]) if command.averages else 1
    return np.expand_dims(dloss / count, tuple(range(dloss.ndim, x.ndim)))


@forward(cmd.mse)
def _mse(command: cmd.mse, x: Array, target: Array, loss: Array) -> None:
    _reduce(command, loss, np.square(x - target))


@forward(cmd.smooth_l1)
def _smooth_l1(command: cmd.smooth_l1, x: Array, target: Array, loss: Array) -> None:
    distance, beta = abs(x - target), command.beta
    _reduce(command, loss, np.where(distance < beta, distance**2 / (2 * beta), distance - beta / 2))


@backward(cmd.mse, cmd.smooth_l1)
def _distance_backward(
    command: cmd.mse | cmd.smooth_l1,
    dloss: Array,
    x: Array,
    target: Array,
    dx: Array | None,
    dtarget: Array | None,
) -> None:
    d = x - target
    if isinstance(command, cmd.mse):
        slope = 2 * d
    else:
        slope = np.where(abs(d) < command.beta, d / command.beta, np.sign(d))
    for gradient, sign in ((dx, 1), (dtarget, -1)):
        if gradient is not None:
            gradient[...] = sign * slope * _spread(command, dloss, x)


def _floored_logarithms(x: Array) -> tuple[Array, Array]:
    return np.maximum(np.log(x), -100), np.maximum(np.log1p(-x), -100)


@forward(cmd.binary_crossentropy)
def _binary(command: cmd.binary_crossentropy, x: Array, target: Array, loss: Array) -> None:
    yes, no = _floored_logarithms(x)
    _reduce(command, loss, -command.pos_weight * target * yes - (1 - target) * no)


@backward(cmd.binary_crossentropy)
def _binary_backward(
    command: cmd.binary_crossentropy,
    dloss: Array,
    x: Array,
    target: Array,
    dx: Array | None,
    dtarget: Array | None,
) -> None:
    if dx is not None:
        excess = (1 - target) * x - command.pos_weight * target * (1 - x)
        dx[...] = _spread(command, dloss, x) * excess / np.maximum(x * (1 - x), 1e-12)
    if dtarget is not None:
        yes, no = _floored_logarithms(x)
        dtarget[...] = _spread(command, dloss, x) * (no - command.pos_weight * yes)


@forward(cmd.sigmoid_binary_crossentropy)
def _sigmoid_binary(
    command: cmd.sigmoid_binary_crossentropy,
    x: Array,
    target: Array,
    loss: Array,
    prob: Array | None,
) -> None:
    yes, no = -np.logaddexp(0, -x), -np.logaddexp(0, x)
    _reduce(command, loss, -command.pos_weight * target * yes - (1 - target) * no)
    if prob is not None:
        prob[...] = 1 / (1 + np.exp(-x))


@backward(cmd.sigmoid_binary_crossentropy)
def _sigmoid_binary_backward(
    command: cmd.sigmoid_binary_crossentropy,
    dloss: Array,
    x: Array,
    target: Array,
    dx: Array | None,
    dtarget: Array | None,
) -> None:
    weights = _spread(command, dloss, x)
    if dx is not None:
        yes, no = 1 / (1 + np.exp(-x)), 1 / (1 + np.exp(x))
        dx[...] = weights * ((1 - target) * yes - command.pos_weight * target * no)
    if dtarget is not None:
        dtarget[...] = weights * (command.pos_weight * np.logaddexp(0, -x) - np.logaddexp(0, x))


def _targets(command: ClassLoss, x: Array, labels: Array) -> tuple[Array, Array]:
    """The smoothed rows, and a column that says which of them count. The others are zeros."""
    classes, counted = x.shape[1], np.ones((len(x), 1), bool)
    if labels.ndim == 1:
        counted = labels[:, None].astype(np.int64) != command.ignore_index
        labels = within("labels", np.where(counted, labels[:, None], 0), 0, classes)
        labels = labels == np.arange(classes)
    smoothing = command.label_smoothing
    return counted * ((1 - smoothing) * labels + smoothing / max(classes, 1)), counted


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(1, keepdims=True, initial=-np.inf)
    logarithms: Array = shifted - np.log(total(np.exp(shifted), [1]))
    return logarithms


@forward(cmd.categorical_crossentropy, cmd.softmax_crossentropy)
def _crossentropy(
    command: ClassLoss, x: Array, labels: Array, loss: Array, prob: Array | None = None
) -> None:
    targets, counted = _targets(command, x, labels)
    logarithms = _log_softmax(x) if isinstance(command, cmd.softmax_crossentropy) else np.log(x)
    terms = total(np.where(targets == 0, 0, -targets * logarithms), [1]).ravel()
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
    weights = dloss.reshape(-1, 1) / (counted.sum() if command.averages else 1)
    if dlabels is not None:
        logarithms = _log_softmax(x) if isinstance(command, cmd.softmax_crossentropy) else np.log(x)
        terms = np.where(weights == 0, 0, -weights * logarithms)
        dlabels[...] = (1 - command.label_smoothing) * terms
    if dx is None:
        return
    if isinstance(command, cmd.softmax_crossentropy):
        slopes = np.exp(_log_softmax(x)) * total(targets, [1]) - targets
        dx[...] = np.where(counted, weights * slopes, 0)
    else:
        dx[...] = np.where(targets == 0, 0, -weights * targets / x)

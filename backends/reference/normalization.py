"""Softmax and the norms."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.sums import average, log_softmax, sum_into, total
from nnc.backends.reference.elementwise import unary
from nnc.commands.normalization import Norm
from nnc.core.dtypes import Array


def _softmax(x: Array, axis: int) -> Array:
    exponentials: Array = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / total(exponentials, [axis])


def _log_softmax(x: Array, axis: int) -> Array:
    return np.where(np.isposinf(x).any(axis, keepdims=True), np.nan, log_softmax(x, axis))


unary(cmd.softmax, _softmax, lambda dy, y, axis: y * (dy - total(dy * y, [axis])))
unary(cmd.log_softmax, _log_softmax, lambda dy, y, axis: dy - np.exp(y) * total(dy, [axis]))


def _over_neighbours(x: Array, before: int, after: int) -> Array:
    sums = np.empty_like(x)
    for channel in range(x.shape[1]):
        sums[:, channel] = x[:, max(channel - before, 0) : channel + after + 1].sum(1)
    return sums


def _lrn_bases(command: cmd.lrn, x: Array) -> Array:
    squares = _over_neighbours(x * x, *command.reach(x.shape[1]))
    return command.bias + command.alpha / command.size * squares


@forward(cmd.lrn)
def _lrn(command: cmd.lrn, x: Array, y: Array) -> None:
    y[...] = x / _lrn_bases(command, x) ** command.beta


@backward(cmd.lrn)
def _lrn_backward(command: cmd.lrn, dy: Array, x: Array, dx: Array) -> None:
    bases, rate = _lrn_bases(command, x), 2 * command.alpha * command.beta / command.size
    direct = dy / bases**command.beta
    readers = _over_neighbours(direct * x / bases, *command.reach(x.shape[1])[::-1])
    dx[...] = direct - rate * x * readers


def _statistics(
    command: cmd.batch_norm, x: Array, mean: Array | None, var: Array | None
) -> tuple[Array, Array]:
    """Returns the mean and variance that normalise `x`, whose channels are last."""
    if command.training or mean is None or var is None:
        mean = average(x, range(x.ndim - 1)).ravel()
        var = average(np.square(x - mean), range(x.ndim - 1)).ravel()
    return mean, var


@forward(cmd.batch_norm)
def _batch_norm(
    command: cmd.batch_norm,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    mean: Array | None,
    var: Array | None,
    y: Array,
    new_mean: Array | None,
    new_var: Array | None,
) -> None:
    x, y = np.moveaxis(x, command.axis, -1), np.moveaxis(y, command.axis, -1)
    centre, variance = _statistics(command, x, mean, var)
    y[...] = (x - centre) / np.sqrt(variance + command.epsilon)
    y *= 1 if scale is None else scale
    y += 0 if bias is None else bias

    for new, old, batch in ((new_mean, mean, centre), (new_var, var, variance)):
        if new is None or old is None:
            continue
        count = x.size / new.size
        unbiased = batch * count / (count - 1) if command.training and new is new_var else batch
        moved = (1 - command.momentum) * old + command.momentum * unbiased
        new[...] = moved if command.training else old


@backward(cmd.batch_norm)
def _batch_norm_backward(
    command: cmd.batch_norm,
    dy: Array,
    x: Array,
    scale: Array | None,
    mean: Array | None,
    var: Array | None,
    dx: Array | None,
    dscale: Array | None,
    dbias: Array | None,
    dmean: None,
    dvar: None,
) -> None:
    dy, x = np.moveaxis(dy, command.axis, -1), np.moveaxis(x, command.axis, -1)
    samples = range(x.ndim - 1)
    centre, variance = _statistics(command, x, mean, var)
    deviation = np.sqrt(variance + command.epsilon)
    normalised = (x - centre) / deviation
    if dbias is not None:
        dbias[...] = total(dy, samples).ravel()
    if dscale is not None:
        dscale[...] = total(dy * normalised, samples).ravel()
    if dx is not None:
        if command.training:
            dy = dy - average(dy, samples) - normalised * average(dy * normalised, samples)
        np.moveaxis(dx, command.axis, -1)[...] = dy * (1 if scale is None else scale) / deviation


def _normalised(command: Norm, x: Array) -> tuple[Array, Array]:
    """Returns the normalised `x` in its grouping's shape, before `scale`, and the deviation."""
    shape, axes, *_ = command.grouping(x.shape)
    x = x.reshape(shape)
    if command.centres:
        x = x - average(x, axes)
    deviation = np.sqrt(average(np.square(x), axes) + command.params["epsilon"])
    return x / deviation, deviation


@forward(cmd.layer_norm, cmd.rmsnorm, cmd.group_norm)
def _norm(
    command: Norm, x: Array, scale: Array | None, y: Array, bias: Array | None = None
) -> None:
    shape = command.grouping(x.shape).scale_shape
    result = _normalised(command, x)[0] * (1 if scale is None else scale.reshape(shape))
    y[...] = (result + (0 if bias is None else bias.reshape(shape))).reshape(x.shape)


@backward(cmd.layer_norm, cmd.rmsnorm, cmd.group_norm)
def _norm_backward(
    command: Norm,
    dy: Array,
    x: Array,
    scale: Array | None,
    dx: Array | None,
    dscale: Array | None,
    dbias: Array | None = None,
) -> None:
    grouping = command.grouping(x.shape)
    normalised, deviation = _normalised(command, x)
    dy = dy.reshape(grouping.shape)
    for gradient, terms in ((dscale, dy * normalised), (dbias, dy)):
        if gradient is not None:
            sum_into(gradient.reshape(grouping.scale_shape), terms)
    if dx is not None:
        dy = dy * (1 if scale is None else scale.reshape(grouping.scale_shape))
        mean_term = average(dy, grouping.axes) if command.centres else 0
        variance_term = average(dy * normalised, grouping.axes)
        dx[...] = ((dy - mean_term - normalised * variance_term) / deviation).reshape(x.shape)

"""The optimisers, and gradient clipping."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import forward
from nnc.commands.optimizers import NORM_EPSILON, AdamBase, Optimizer, clipped, scheduled
from nnc.core.dtypes import Array


@forward(cmd.sgd, cmd.adam, cmd.adamw, cmd.lamb, cmd.rmsprop)
def _step(command: Optimizer, **operands: Any) -> None:
    _update(command, command.params.get("step", 1), command.params["rate"], 1, **operands)


@forward(scheduled)
def _scheduled(command: scheduled, controls: Array, **operands: Any) -> None:
    optimizer, (step, rate, factor) = command.optimizer, controls
    if isinstance(optimizer, cmd.sgd) and step == 1:
        optimizer = optimizer.replace(dampening=0)
    _update(optimizer, step, rate, factor, **operands)


def _update(
    command: Optimizer, step: float, rate: float, factor: float, g: Array, x: Array, **others: Any
) -> None:
    g = command.params["scale"] * factor * g
    if command.params["decay"] and not command.decouples_decay:
        g = g + command.params["decay"] * x
    new_x = others.pop("new_x")
    new_x[...] = x - rate * _DIRECTIONS[type(command)](command, g, step=step, x=x, **others)


# Each of these writes the new state, and returns the update that `rate` multiplies.


def _sgd(
    command: cmd.sgd, g: Array, m: Array | None = None, new_m: Array | None = None, **_: Any
) -> Array:
    velocity = (0 if m is None else command.momentum * m) + (1 - command.dampening) * g
    if new_m is not None:
        new_m[...] = velocity
    return g + command.momentum * velocity if command.nesterov else velocity


def _adam(
    command: AdamBase,
    g: Array,
    step: float,
    x: Array,
    m: Array,
    v: Array,
    new_m: Array,
    new_v: Array,
    vmax: Array | None = None,
    new_vmax: Array | None = None,
) -> Array:
    new_m[...] = command.beta1 * m + (1 - command.beta1) * g
    new_v[...] = power = command.beta2 * v + (1 - command.beta2) * g * g
    if vmax is not None and new_vmax is not None:
        new_vmax[...] = power = np.maximum(vmax, power)
    # These are 1 - beta^step, without the cancellation.
    m_bias, v_bias = -np.expm1(step * np.log([command.beta1, command.beta2]))
    direction: Array = new_m / m_bias / (np.sqrt(power / v_bias) + command.epsilon)
    return direction + command.decay * x if command.decouples_decay and command.decay else direction


def _lamb(command: cmd.lamb, g: Array, step: float, x: Array, **state: Array) -> Array:
    direction = _adam(command, g, step, x, **state)
    x_norm, norm = (np.sqrt(np.square(values).sum()) for values in (x, direction))
    return direction * (x_norm / norm if x_norm and norm else 1)


def _rmsprop(
    command: cmd.rmsprop, g: Array, m: Array, v: Array, new_m: Array, new_v: Array, **_: Any
) -> Array:
    new_v[...] = command.alpha * v + (1 - command.alpha) * g * g
    new_m[...] = command.momentum * m + g / (np.sqrt(new_v) + command.epsilon)
    return new_m


_DIRECTIONS: dict[type[Optimizer], Callable[..., Array]] = {
    cmd.sgd: _sgd,
    cmd.adam: _adam,
    cmd.adamw: _adam,
    cmd.lamb: _lamb,
    cmd.rmsprop: _rmsprop,
}


@forward(clipped)
def _clipped(command: clipped, controls: Array, g: list[Array], new_controls: Array) -> None:
    norm = np.sqrt(sum(np.square(gradient).sum() for gradient in g))
    new_controls[...] = *controls[:2], np.minimum(command.limit / (norm + NORM_EPSILON), 1)

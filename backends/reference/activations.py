"""Activation functions."""

from __future__ import annotations

import math

import numpy as np

from nnc import cmd
from nnc.backends.reference.elementwise import binary, unary
from nnc.core.dtypes import Array

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def sigmoid(x: Array) -> Array:
    odds = np.exp(-abs(x))
    return np.asarray(np.where(x < 0, odds, 1) / (1 + odds))


def _gate(x: Array, approximate: str) -> tuple[Array, Array]:
    """Returns the factor by which GELU multiplies `x`, and that factor's derivative."""
    x = np.clip(x, -40, 40)  # both are constant beyond, where powers could overflow
    if approximate == "none":
        return _erfc(-x / math.sqrt(2)) / 2, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    # ½(1 + tanh(u)) is sigmoid(2u), which does not cancel.
    logit = math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)
    rate = math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x**2)
    return sigmoid(logit), sigmoid(logit) * sigmoid(-logit) * rate


def _gelu_gradient(dy: Array, x: Array, approximate: str) -> Array:
    gate, slope = _gate(x, approximate)
    return np.asarray(dy * (gate + x * slope))


def _softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(x, 0))


def _mish_gradient(dy: Array, x: Array) -> Array:
    return np.asarray(dy * (np.tanh(_softplus(x)) + x * sigmoid(x) / np.cosh(_softplus(x)) ** 2))


unary(cmd.relu, lambda x: np.maximum(x, 0), lambda dy, y: np.where(y > 0, dy, 0))
unary(
    cmd.leaky_relu,
    lambda x, slope: np.where(x > 0, x, slope * x),
    lambda dy, y, slope: np.where(y > 0, dy, slope * dy),
)
unary(cmd.sigmoid, sigmoid, lambda dy, y: dy * y * (1 - y))
unary(cmd.tanh, np.tanh, lambda dy, y: dy * (1 - y * y))
unary(cmd.swish, lambda x: x * sigmoid(x), lambda dy, x: dy * sigmoid(x) * (1 + x * sigmoid(-x)))
unary(cmd.gelu, lambda x, approximate: x * _gate(x, approximate)[0], _gelu_gradient)
binary(
    cmd.prelu,
    lambda x, slope: np.where(x > 0, x, slope * x),
    lambda dy, x, slope: np.where(x > 0, dy, slope * dy),
    lambda dy, x, slope: np.where(x > 0, 0, x * dy),
)
unary(
    cmd.hard_sigmoid,
    lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    lambda dy, x, alpha, beta: np.where(abs(alpha * x + beta - 0.5) < 0.5, alpha * dy, 0),
)
unary(
    cmd.hard_swish,
    lambda x: x * (np.clip(x + 3, 0, 6) / 6),
    lambda dy, x: np.select([x <= -3, x >= 3], [0, dy], dy * (x + 1.5) / 3),
)
unary(
    cmd.elu,
    lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    lambda dy, x, alpha: np.where(x > 0, dy, dy * alpha * np.exp(x)),
)
unary(cmd.softplus, _softplus, lambda dy, x: dy * sigmoid(x))
unary(cmd.mish, lambda x: x * np.tanh(_softplus(x)), _mish_gradient)

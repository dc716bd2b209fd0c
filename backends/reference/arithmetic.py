"""Element-wise signs, rounding, remainders, powers and trigonometry."""

from __future__ import annotations

import math

import numpy as np

from nnc import cmd
from nnc.backends.reference.elementwise import binary, formula, unary
from nnc.core.dtypes import Array

unary(cmd.abs, np.abs, lambda dy, x: dy * np.sign(x))
unary(cmd.neg, np.negative, np.negative)
unary(cmd.sign, np.sign, np.zeros_like)
unary(cmd.floor, np.floor, np.zeros_like)
unary(cmd.ceil, np.ceil, np.zeros_like)
unary(cmd.round, np.rint, np.zeros_like)
unary(cmd.reciprocal, np.reciprocal, lambda dy, y: -dy * y * y)
unary(
    cmd.erf,
    np.vectorize(math.erf, otypes=[np.float64]),
    lambda dy, x: dy * 2 / math.sqrt(math.pi) * np.exp(-x * x),
)
unary(cmd.sin, np.sin, lambda dy, x: dy * np.cos(x))
unary(cmd.cos, np.cos, lambda dy, x: -dy * np.sin(x))
unary(cmd.tan, np.tan, lambda dy, y: dy * (1 + y * y))
unary(cmd.atan, np.arctan, lambda dy, x: dy / (1 + x * x))


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(np.float_power(a, b))
    return np.where((b < 0) & (abs(a) != 1), 0, a ** np.where(b < 0, b % 2, b))


def _remainder(a: Array, b: Array, fmod: bool) -> Array:
    return np.asarray(np.fmod(a, b) if fmod else np.mod(a, b))


binary(cmd.sub, np.subtract, lambda dy: dy, np.negative)
binary(
    cmd.pow,
    _power,
    lambda dy, a, b: np.where(b == 0, 0, dy * b * _power(a, b - 1)),
    lambda dy, a, b: np.where((a == 0) & (b >= 0), 0, dy * _power(a, b) * np.log(a)),
)
binary(
    cmd.mod,
    _remainder,
    lambda dy, a, b, fmod: dy,
    lambda dy, a, b, fmod: -dy * np.rint((a - _remainder(a, b, fmod)) / b),
)
formula(cmd.trunc_div, lambda a, b: (a - np.fmod(a, b)) // b)

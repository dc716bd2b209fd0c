"""Trigonometric and hyperbolic functions."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.elementwise import binary, unary
from nnc.core.dtypes import Array

unary(cmd.sin, np.sin, lambda dy, x: dy * np.cos(x))
unary(cmd.cos, np.cos, lambda dy, x: -dy * np.sin(x))
unary(cmd.tan, np.tan, lambda dy, y: dy * (1 + y * y))
unary(cmd.asin, np.arcsin, lambda dy, x: dy / np.sqrt((1 - x) * (1 + x)))
unary(cmd.acos, np.arccos, lambda dy, x: -dy / np.sqrt((1 - x) * (1 + x)))
unary(cmd.atan, np.arctan, lambda dy, x: dy / (1 + x * x))
unary(cmd.sinh, np.sinh, lambda dy, x: dy * np.cosh(x))
unary(cmd.cosh, np.cosh, lambda dy, x: dy * np.sinh(x))
unary(cmd.asinh, np.arcsinh, lambda dy, x: dy / np.hypot(x, 1))
unary(cmd.acosh, np.arccosh, lambda dy, x: dy / (np.sqrt(x - 1) * np.sqrt(x + 1)))
unary(cmd.atanh, np.arctanh, lambda dy, x: dy / ((1 - x) * (1 + x)))


def _turning(dy: Array, own: Array, other: Array) -> Array:
    radius = np.hypot(own, other)
    return np.where(radius == 0, 0, dy * (other / radius / radius))


binary(cmd.atan2, np.arctan2, _turning, lambda dy, a, b: -_turning(dy, b, a))

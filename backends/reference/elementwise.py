"""Element-wise arithmetic, and helpers that define a command by NumPy formulas."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.sums import sum_into
from nnc.commands.framework.base import Forward
from nnc.core.dtypes import Array, DType


def formula(declaration: type[Forward], value: Callable[..., Array]) -> None:
    """Defines `y = value(*inputs)`. The parameters follow in order."""

    @forward(declaration)
    def _value(command: Forward, y: Array, **inputs: Array) -> None:
        y[...] = value(*inputs.values(), *command.params.values())


def unary(
    declaration: type[Forward], value: Callable[..., Array], gradient: Callable[..., Array]
) -> None:
    """Defines a forward like `formula`, and a backward `gradient(*slots read, *parameters)`."""
    formula(declaration, value)

    @backward(declaration)
    def _gradient(command: Forward, dx: Array, **inputs: Array) -> None:
        dx[...] = gradient(*inputs.values(), *command.params.values())


def binary(
    declaration: type[Forward], value: Callable[..., Array], *gradients: Callable[..., Array]
) -> None:
    """Defines a command like `unary`, with the gradients of its last two inputs.

    Each is summed over the axes along which its input was broadcast.
    """
    formula(declaration, value)

    @backward(declaration)
    def _gradients(command: Forward, **operands: Array) -> None:
        *inputs, first, second = operands.values()
        for target, gradient in zip((first, second), gradients, strict=True):
            sum_into(target, np.asarray(gradient(*inputs, *command.params.values())))


unary(cmd.ewexp, np.exp, lambda dy, y: dy * y)
unary(cmd.ewsqrt, np.sqrt, lambda dy, y: dy / (2 * y))
unary(cmd.ewlog, np.log, lambda dy, x: dy / x)
unary(cmd.expm1, np.expm1, lambda dy, x: dy * np.exp(x))
unary(cmd.log1p, np.log1p, lambda dy, x: dy / (1 + x))


def _scaled(factor: float, x: Array) -> Array:
    """Returns `factor·x`. Integers are multiplied in 64 bits, and wrap around when stored."""
    if x.dtype.kind == "f":
        return np.asarray(np.float64(factor) * x)
    return np.asarray(np.uint64(int(factor) % 2**64) * x.astype(np.uint64))


binary(
    cmd.add,
    lambda a, b, alpha, beta: np.asarray(_scaled(alpha, a) + _scaled(beta, b)),
    lambda dy, alpha, beta: _scaled(alpha, dy),
    lambda dy, alpha, beta: _scaled(beta, dy),
)
binary(
    cmd.mul,
    lambda a, b, alpha: np.asarray(_scaled(alpha, a) * _scaled(1, b)),
    lambda dy, a, b, alpha: _scaled(alpha, dy) * b,
    lambda dy, a, b, alpha: _scaled(alpha, dy) * a,
)
unary(cmd.scalar_mul, lambda x, alpha: _scaled(alpha, x), lambda dy, alpha: _scaled(alpha, dy))


def _complex(pairs: Array) -> Array:
    return pairs.view(np.complex128)


@forward(cmd.cmul)
def _cmul(command: Forward, a: Array, b: Array, y: Array) -> None:
    _complex(y)[...] = _complex(a) * _complex(b)


@backward(cmd.cmul)
def _cmul_backward(
    command: Forward, dy: Array, a: Array, b: Array, da: Array | None, db: Array | None
) -> None:
    for gradient, other in ((da, b), (db, a)):
        sum_into(gradient, (_complex(dy) * _complex(other).conj()).view(np.float64))


@forward(cmd.ewsum, cmd.ewprod)
def _fold(command: Forward, x: list[Array], y: Array) -> None:
    y[...] = functools.reduce(np.add if isinstance(command, cmd.ewsum) else np.multiply, x)


@backward(cmd.ewsum)
def _ewsum_backward(command: Forward, dy: Array, dx: list[Array | None]) -> None:
    for gradient in dx:
        sum_into(gradient, dy)


def _running_products(factors: list[Array]) -> list[tuple[Array, Array]]:
    """Returns the cumulative products, each as a mantissa and an exponent.

    They then cannot overflow, so that a later zero never multiplies an infinity.
    """
    products = [np.frexp(np.ones(()))]
    for mantissa, exponent in map(np.frexp, factors):
        product, carry = np.frexp(products[-1][0] * mantissa)
        products.append((product, products[-1][1] + exponent + carry))
    return products


@backward(cmd.ewprod)
def _ewprod_backward(command: Forward, dy: Array, x: list[Array], dx: list[Array | None]) -> None:
    before, after = _running_products([dy, *x[:-1]])[1:], _running_products(x[:0:-1])[::-1]
    for gradient, left, right in zip(dx, before, after, strict=True):
        sum_into(gradient, np.ldexp(left[0] * right[0], left[1] + right[1]))


binary(
    cmd.ewdiv,
    lambda a, b: (1 if a is None else a) / b,
    lambda dy, b, y: dy / b,
    lambda dy, b, y: -dy * (y / b),
)


def _gradient_of_larger(dy: Array, a: Array, b: Array) -> Array:
    """Returns `dy` where `a` is larger, half of it at a tie, and 0 where `a` is smaller."""
    return np.where(a < b, 0, np.where(a == b, dy / 2, dy))


binary(cmd.max, np.maximum, _gradient_of_larger, lambda dy, a, b: _gradient_of_larger(dy, b, a))
binary(cmd.min, np.minimum, lambda dy, a, b: _gradient_of_larger(dy, b, a), _gradient_of_larger)


@forward(cmd.clamp)
def _clamp(command: cmd.clamp, x: Array, y: Array) -> None:
    y[...] = np.clip(x, *np.array(command.bounds(DType(x.dtype.name)), x.dtype))


@backward(cmd.clamp)
def _clamp_backward(command: cmd.clamp, dy: Array, x: Array, dx: Array) -> None:
    low, high = command.bounds(DType.FLOAT64)
    dx[...] = np.where((low <= x) & (x <= high), dy, 0)


def _selected(command: cmd.masked_fill, mask: Array) -> Array:
    # Python compares an int with a float exactly, where NumPy would round it first.
    return np.asarray(
        mask if command.equals is None else mask.astype(object) == command.equals, bool
    )


def _round_equals(command: cmd.masked_fill, operands: Mapping[str, Any]) -> Forward:
    if command.equals is None:
        return command
    sought = command.sought(operands["mask"].dtype)
    return command.replace(equals=np.nan if sought is None else sought)


@forward(cmd.masked_fill, adjust=_round_equals)
def _masked_fill(command: cmd.masked_fill, x: Array, mask: Array, y: Array) -> None:
    y[...] = np.where(_selected(command, mask), np.array(command.value, x.dtype), x)


@backward(cmd.masked_fill, adjust=_round_equals)
def _masked_fill_backward(
    command: cmd.masked_fill, dy: Array, mask: Array, dx: Array, dmask: None
) -> None:
    dx[...] = np.where(_selected(command, mask), 0, dy)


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

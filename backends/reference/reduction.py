"""Reductions and scans. A reduction is defined on rows: its axes are merged into one last axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.sums import average, log_softmax, logsumexp_terms, rows
from nnc.commands.reduction import Reduction, Scan, VarianceBase
from nnc.core.dtypes import Array

Formula = Callable[..., Any]


def _define(declaration: type[Reduction], value: Formula, gradient: Formula | None = None) -> None:
    """Registers `value(command, x)` and `gradient(command, dy, x, y)`.

    `x` is [..., n], and `dy` and `y` are [..., 1]. A slot that the backward does not read is zeros.
    """

    @forward(declaration)
    def reduce(command: Reduction, x: Array, y: Array) -> None:
        y[...] = np.asarray(value(command, rows(x, command.axes(x.ndim)))).reshape(y.shape)

    if gradient is None:
        return

    @backward(declaration)
    def differentiate(
        command: Reduction, dy: Array, dx: Array, x: Array | None = None, y: Array | None = None
    ) -> None:
        axes = command.axes(dx.ndim)
        x = rows(np.zeros_like(dx) if x is None else x, axes)
        dy, y = (a.reshape(*x.shape[:-1], 1) for a in (dy, np.zeros_like(dy) if y is None else y))
        target = np.moveaxis(dx, axes, range(-len(axes), 0))
        target[...] = np.broadcast_to(gradient(command, dy, x, y), x.shape).reshape(target.shape)


def _shared_by_ties(_: Reduction, dy: Array, x: Array, y: Array) -> Array:
    ties = (x == y) | np.isnan(x)
    return np.where(ties, dy / ties.sum(-1, keepdims=True), 0)


def _norm2(_: Reduction, x: Array) -> Any:
    # Scaling by a power of two is exact, and keeps the squares in range.
    exponent = np.frexp(np.abs(x).max(-1, initial=0))[1]
    return np.ldexp(np.sqrt(np.square(np.ldexp(x, -exponent[..., None])).sum(-1)), exponent)


def _product_of_the_others(x: Array) -> Any:
    before, after = np.ones_like(x), np.ones_like(x)
    before[..., 1:] = np.cumprod(x[..., :-1], -1)
    after[..., :-1] = np.cumprod(x[..., :0:-1], -1)[..., ::-1]
    return before * after


def _deviations(x: Array) -> Any:
    return x - average(x, [x.ndim - 1])


def _degrees_of_freedom(command: VarianceBase, x: Array) -> float:
    return max(float(x.shape[-1] - command.correction), 0)


def _variance(command: VarianceBase, x: Array) -> Any:
    return np.square(_deviations(x)).sum(-1) / _degrees_of_freedom(command, x)


def _std_gradient(command: VarianceBase, dy: Array, x: Array, y: Array) -> Array:
    return np.where(y == 0, 0, dy * _deviations(x) / (_degrees_of_freedom(command, x) * y))


_define(cmd.reduce_sum, lambda _, x: x.sum(-1), lambda _, dy, x, y: dy)
_define(
    cmd.reduce_mean,
    lambda _, x: x.sum(-1) / x.shape[-1],
    lambda _, dy, x, y: dy / x.shape[-1],
)
_define(cmd.reduce_max, lambda _, x: x.max(-1), _shared_by_ties)
_define(cmd.reduce_min, lambda _, x: x.min(-1), _shared_by_ties)
_define(cmd.reduce_norm1, lambda _, x: np.abs(x).sum(-1), lambda _, dy, x, y: dy * np.sign(x))
_define(cmd.reduce_norm2, _norm2, lambda _, dy, x, y: np.where(y == 0, 0, dy * (x / y)))
_define(
    cmd.reduce_prod,
    lambda _, x: x.prod(-1),
    lambda _, dy, x, y: dy * _product_of_the_others(x),
)
_define(
    cmd.reduce_var,
    _variance,
    lambda command, dy, x, y: 2 * dy * _deviations(x) / _degrees_of_freedom(command, x),
)
_define(cmd.reduce_std, lambda command, x: np.sqrt(_variance(command, x)), _std_gradient)
_define(
    cmd.reduce_logsumexp,
    lambda _, x: sum(logsumexp_terms(x, [x.ndim - 1])),
    lambda _, dy, x, y: dy * np.exp(log_softmax(x, x.ndim - 1)),
)
_define(cmd.reduce_isnan, lambda _, x: np.isnan(x).any(-1))
_define(cmd.argmax, lambda _, x: x.argmax(-1))
_define(cmd.argmin, lambda _, x: x.argmin(-1))


_STEPS: dict[type[Scan], np.ufunc] = {
    cmd.cumsum: np.add,
    cmd.cumprod: np.multiply,
    cmd.logcumsumexp: np.logaddexp,
}


def _lines(command: Scan, x: Array) -> Array:
    """Views `x` with the scan's axis first, and in the scan's direction."""
    return np.moveaxis(x, command.axis, 0)[:: -1 if command.reverse else 1]


def _totals(command: Scan, lines: Array) -> Array:
    step = _STEPS[type(command)]
    totals: Array = step.accumulate(np.insert(lines, 0, step.identity, axis=0), 0, lines.dtype)
    return totals[:-1] if command.exclusive else totals[1:]


@forward(*_STEPS)
def _scan(command: Scan, x: Array, y: Array) -> None:
    _lines(command, y)[...] = _totals(command, _lines(command, x))


@backward(cmd.cumsum)
def _cumsum_backward(command: cmd.cumsum, dy: Array, dx: Array) -> None:
    _scan(command.replace(reverse=not command.reverse), dy, dx)


@backward(cmd.cumprod, cmd.logcumsumexp)
def _scan_backward(command: Scan, dy: Array, x: Array, dx: Array) -> None:
    dy, x, dx = (_lines(command, each) for each in (dy, x, dx))
    y = _totals(command, x)
    for i in range(len(x)):
        reached = slice(i + command.exclusive, None)
        if isinstance(command, cmd.cumprod):
            others = x.copy()
            others[i] = 1
            slopes = _totals(command, others)[reached]
        else:
            slopes = np.where(x[i] == -np.inf, 0, np.exp(x[i] - y[reached]))
        dx[i] = (dy[reached] * slopes).sum(0)

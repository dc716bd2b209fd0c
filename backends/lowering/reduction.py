"""Reductions, scans and their gradients. Intermediate statistics are kept in float64."""

from __future__ import annotations

import math
import sys

from nnc import cmd
from nnc.backends.lowering.common.logsumexp import logsumexp_terms
from nnc.backends.lowering.common.moments import Moments
from nnc.backends.lowering.common.scans import scan
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype, wide_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.reduction import Reduction, Scan, VarianceBase

# With fewer terms than this, the extra sums of `Moments` cost more than a second pass.
_ONE_PASS_TERMS = 64
_REDUCERS = {
    cmd.reduce_sum: "sum",
    cmd.reduce_prod: "prod",
    cmd.reduce_max: "max",
    cmd.reduce_min: "min",
    cmd.reduce_norm1: "magnitudes",
    cmd.reduce_isnan: "any_nan",
}


def _keepdims(command: Reduction, x: Region, result: Region) -> Region:
    """Views `result` with its reduced axes at size 1, whatever `keepdims` says."""
    return result.reshape(x.shape_reduced(command.axes(x.rank)))


def _term_count(command: Reduction, x: Region) -> int:
    return math.prod(x.shape[axis] for axis in command.axes(x.rank))


def _degrees_of_freedom(command: VarianceBase, x: Region) -> float:
    return max(_term_count(command, x) - command.correction, 0)


def _mean(builder: Primitives, command: Reduction, x: Region, kept: Region) -> Region:
    return builder.reduced("sum", kept.shape, WIDE, x, divisor=_term_count(command, x))


@lowerings.forward(*_REDUCERS)
def _reduce(builder: Primitives, command: Reduction, x: Region, y: Region) -> None:
    builder.reduce(_REDUCERS[type(command)], _keepdims(command, x, y), x)


@lowerings.forward(cmd.reduce_mean)
def _reduce_mean(builder: Primitives, command: Reduction, x: Region, y: Region) -> None:
    builder.reduce("sum", _keepdims(command, x, y), x, divisor=_term_count(command, x))


@lowerings.forward(cmd.reduce_norm2)
def _reduce_norm2(builder: Primitives, command: Reduction, x: Region, y: Region) -> None:
    y = _keepdims(command, x, y)
    if x.dtype is not WIDE:
        builder.reduce("squares", y, x, root=True)
        return
    # No wider type can hold these squares, so the values are first divided by the largest.
    unit = builder.reduced("unit", y.shape, WIDE, x)
    builder.reduce("squares_in_units", y, x, centre=unit, root=True)
    builder.map("mul", y, [y, unit], 1)


@lowerings.forward(cmd.reduce_var, cmd.reduce_std)
def _reduce_variance(builder: Primitives, command: VarianceBase, x: Region, y: Region) -> None:
    y, root = _keepdims(command, x, y), isinstance(command, cmd.reduce_std)
    freedom = _degrees_of_freedom(command, x)
    if _term_count(command, x) < _ONE_PASS_TERMS:
        mean = _mean(builder, command, x, y)
        builder.reduce("squares", y, x, centre=mean, divisor=freedom, root=root)
    elif root:
        builder.map("ewsqrt", y, [Moments(builder, x, y.shape, freedom).variance])
    else:
        builder.copy(y, Moments(builder, x, y.shape, freedom).variance)


@lowerings.forward(cmd.argmax, cmd.argmin)
def _extreme_position(builder: Primitives, command: Reduction, x: Region, y: Region) -> None:
    y = _keepdims(command, x, y)
    extreme = builder.reduced(command.name.removeprefix("arg"), y.shape, x.dtype, x)
    builder.reduce("first_tie", y, x, centre=extreme)


@lowerings.backward(cmd.reduce_sum)
def _sum_backward(builder: Primitives, command: Reduction, dy: Region, dx: Region) -> None:
    builder.copy(dx, _keepdims(command, dx, dy))


@lowerings.backward(cmd.reduce_mean)
def _mean_backward(builder: Primitives, command: Reduction, dy: Region, dx: Region) -> None:
    dy, count = _keepdims(command, dx, dy), _term_count(command, dx)
    builder.copy(dx, builder.mapped("divide_by", dx.dtype, [dy], count))


@lowerings.backward(cmd.reduce_max, cmd.reduce_min)
def _extreme_backward(
    builder: Primitives, command: Reduction, dy: Region, x: Region, y: Region, dx: Region
) -> None:
    dy, y = _keepdims(command, x, dy), _keepdims(command, x, y)
    ties = builder.reduced("ties", y.shape, WIDE, x, centre=y)
    share = builder.mapped("divide", compute_dtype(x.dtype), [dy, ties])
    builder.map("extreme_gradient", dx, [share, x, y])


@lowerings.backward(cmd.reduce_norm1)
def _norm1_backward(
    builder: Primitives, command: Reduction, dy: Region, x: Region, dx: Region
) -> None:
    builder.map("abs_gradient", dx, [_keepdims(command, x, dy), x])


@lowerings.backward(cmd.reduce_norm2)
def _norm2_backward(
    builder: Primitives, command: Reduction, dy: Region, x: Region, y: Region, dx: Region
) -> None:
    builder.map("norm2_gradient", dx, [_keepdims(command, x, dy), x, _keepdims(command, x, y)])


@lowerings.backward(cmd.reduce_prod)
def _prod_backward(
    builder: Primitives, command: Reduction, dy: Region, x: Region, dx: Region
) -> None:
    dy = _keepdims(command, x, dy)
    nonzero = builder.reduced("nonzero_prod", dy.shape, WIDE, x)
    zeros = builder.reduced("ties", dy.shape, WIDE, x)
    builder.map("prod_gradient", dx, [dy, x, nonzero, zeros])


@lowerings.backward(cmd.reduce_var, cmd.reduce_std)
def _variance_backward(
    builder: Primitives,
    command: VarianceBase,
    dy: Region,
    x: Region,
    dx: Region,
    y: Region | None = None,
) -> None:
    dy, freedom = _keepdims(command, x, dy), _degrees_of_freedom(command, x)
    if y is None:
        factor = builder.mapped("divide_by", WIDE, [dy], freedom / 2)
    else:
        factor = builder.mapped("std_factor", WIDE, [dy, _keepdims(command, x, y)], freedom)
    builder.map("centred_product", dx, [x, _mean(builder, command, x, dy), factor])


@lowerings.forward(cmd.reduce_logsumexp)
def _logsumexp(builder: Primitives, command: cmd.reduce_logsumexp, x: Region, y: Region) -> None:
    axes = command.axes(x.rank)
    builder.map("ewsum", y.reshape(x.shape_reduced(axes)), logsumexp_terms(builder, x, axes))


@lowerings.backward(cmd.reduce_logsumexp)
def _logsumexp_backward(
    builder: Primitives, command: cmd.reduce_logsumexp, dy: Region, x: Region, dx: Region
) -> None:
    axes = command.axes(x.rank)
    terms = logsumexp_terms(builder, x, axes)
    builder.map("logsumexp_gradient", dx, [dy.reshape(x.shape_reduced(axes)), x, *terms])


@lowerings.forward(cmd.cumsum)
def _cumsum(builder: Primitives, command: cmd.cumsum, x: Region, y: Region) -> None:
    axis = command.axis % x.rank
    if command.reverse:
        x, y = x.flipped(axis), y.flipped(axis)
    scan(builder, "cumulative_sum", axis, y, x, exclusive=command.exclusive)


@lowerings.backward(cmd.cumsum)
def _cumsum_backward(builder: Primitives, command: cmd.cumsum, dy: Region, dx: Region) -> None:
    _cumsum(builder, command.replace(reverse=not command.reverse), dy, dx)


def _in_scan_order(command: Scan, *regions: Region) -> list[Region]:
    """Views each region with the scan's axis first, and in the scan's direction."""
    rank = regions[0].rank
    axis = command.axis % rank
    lines = [region.permute((axis, *range(axis), *range(axis + 1, rank))) for region in regions]
    return [line.flipped(0) for line in lines] if command.reverse else lines


def _accumulated(
    builder: Primitives,
    kernel: str,
    x: Region,
    factors: Region | None = None,
    exclusive: bool = False,
) -> Region:
    """Runs a scan along the first axis, and returns its totals in 64 bits."""
    x = builder.converted(x, wide_dtype(x.dtype))
    scan(builder, kernel, 0, totals := builder.like(x), x, factors or x, exclusive=exclusive)
    return totals


@lowerings.forward(cmd.cumprod, cmd.logcumsumexp)
def _scan(builder: Primitives, command: Scan, x: Region, y: Region) -> None:
    x, y = _in_scan_order(command, x, y)
    kernel = "cumulative_product" if isinstance(command, cmd.cumprod) else "cumulative_logsumexp"
    builder.copy(y, _accumulated(builder, kernel, x, exclusive=command.exclusive))


@lowerings.backward(cmd.cumprod, cmd.logcumsumexp)
def _scan_backward(builder: Primitives, command: Scan, dy: Region, x: Region, dx: Region) -> None:
    """Backpropagates through `total[i] = step(total[i - 1], x[i])`, as through any recurrence."""
    dy, x, dx = _in_scan_order(command, dy, x, dx)
    if command.exclusive and x.size:  # the last element reaches no output
        builder.fill(dx[-1:], 0)
        dy, x, dx = dy[1:], x[:-1], dx[:-1]
    if not x.size:
        return
    # The derivatives of each total by its own element, and of the next total by it.
    carried = builder.like(x, WIDE)
    builder.fill(carried[-1:], 0)
    if isinstance(command, cmd.cumprod):
        own = _accumulated(builder, "cumulative_product", x, exclusive=True)
        builder.copy(carried[:-1], x[1:])
    else:
        totals = _accumulated(builder, "cumulative_logsumexp", x)
        # A finite stand-in for -inf gives a run of those the weight 0, and not NaN.
        builder.map(
            "clamp", shifts := builder.like(totals), [totals], -sys.float_info.max, math.inf
        )
        own = builder.mapped("shifted_exp", WIDE, [x, shifts])
        builder.map("shifted_exp", carried[:-1], [totals[:-1], shifts[1:]])
    dtotals = _accumulated(builder, "linear_recurrence", dy.flipped(0), carried.flipped(0))
    builder.map("ewprod", dx, [dtotals.flipped(0), own])

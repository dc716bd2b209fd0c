"""Softmax and normalisation, as fused row kernels where faster, and else as reductions and maps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nnc import cmd
from nnc.backends.lowering.common.logsumexp import logsumexp_terms
from nnc.backends.lowering.common.maps import unbroadcast
from nnc.backends.lowering.common.moments import Moments
from nnc.backends.lowering.common.rows import Rows
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.normalization import Norm


@lowerings.forward(cmd.softmax)
def _softmax(builder: Primitives, command: cmd.softmax, x: Region, y: Region) -> None:
    if (rows := Rows(builder, x, [command.axis % x.rank])).are_faster:
        rows.run("softmax_rows", y)
        return
    shape, real = x.shape_reduced([command.axis]), compute_dtype(x.dtype)
    exponentials = y if y.dtype is real else builder.like(y, real)
    builder.map("shifted_exp", exponentials, [x, builder.reduced("max", shape, real, x)])
    builder.map("divide", y, [exponentials, builder.reduced("sum", shape, real, exponentials)])


@lowerings.backward(cmd.softmax)
def _softmax_backward(
    builder: Primitives, command: cmd.softmax, dy: Region, y: Region, dx: Region
) -> None:
    if (rows := Rows(builder, y, [command.axis % y.rank])).are_faster:
        rows.run("softmax_gradient_rows", dx, dy)
        return
    shape = y.shape_reduced([command.axis])
    weighted = builder.reduced("products", shape, compute_dtype(y.dtype), dy, y=y)
    builder.map("softmax_gradient", dx, [dy, y, weighted])


@lowerings.forward(cmd.log_softmax)
def _log_softmax(builder: Primitives, command: cmd.log_softmax, x: Region, y: Region) -> None:
    if (rows := Rows(builder, x, axes := [command.axis % x.rank])).are_faster:
        rows.run("log_softmax_rows", y)
    else:
        builder.map("log_probability", y, [x, *logsumexp_terms(builder, x, axes)])


@lowerings.backward(cmd.log_softmax)
def _log_softmax_backward(
    builder: Primitives, command: cmd.log_softmax, dy: Region, y: Region, dx: Region
) -> None:
    total = builder.reduced("sum", y.shape_reduced([command.axis]), compute_dtype(y.dtype), dy)
    builder.map("log_softmax_gradient", dx, [dy, y, total])


class _Statistics:
    """The mean and variance that normalise `x`, shaped to broadcast to it.

    They are computed from `x` unless they are given.

    If `dy` is given, the same pass computes the sums that `sums` returns.
    """

    def __init__(
        self,
        builder: Primitives,
        x: Region,
        shape: Sequence[int],
        epsilon: float,
        mean: Region | None = None,
        var: Region | None = None,
        dy: Region | None = None,
    ) -> None:
        self._builder, self._x, self.shape = builder, x, shape
        self.real, self.count = compute_dtype(x.dtype), x.size // math.prod(shape)
        self._dy, self._moments = dy, None
        if not mean:
            self._moments = Moments(builder, x, shape, self.count, dy)
            mean, var = self._moments.mean, self._moments.variance
        self.mean = mean
        self.var = var or builder.reduced(
            "squares", shape, WIDE, x, centre=self.mean, divisor=self.count
        )
        self.inverse = builder.mapped("inverse_deviation", WIDE, [self.var], epsilon)
        self.centre = builder.copied(self.mean, self.real)

    def factor(self, scale: Region | None = None) -> Region:
        """Returns `scale` divided by the standard deviation."""
        if not scale:
            return self._builder.copied(self.inverse, self.real)
        return self._builder.mapped("mul", self.real, [self.inverse, scale], 1)

    def sums(self) -> tuple[Region, Region]:
        """Returns the sum of `dy`, and the sum of `dy` times the normalised `x`."""
        builder = self._builder
        if self._moments:
            total, products = self._moments.weights_and_products()
        else:
            sums = builder.moments(self._x, self.mean.broadcast_to(self.shape), self._dy)
            total, products = sums[2], sums[3]
        return total, builder.mapped("mul", WIDE, [products, self.inverse], 1)

    def differentiate(
        self, dx: Region, dy: Region, factor: Region, total: Region, weighted: Region
    ) -> None:
        """Emits `dx`, including the terms that flow through the mean and the variance."""
        builder, real = self._builder, self.real
        mean_term = builder.mapped("divide_by", real, [total], self.count)
        variance_term = builder.mapped("mul", real, [weighted, self.inverse], 1 / self.count)
        inputs = [dy, self._x, self.centre, factor, mean_term, variance_term]
        builder.map("normalize_gradient", dx, inputs)


class _BatchStatistics(_Statistics):
    """The statistics of batch norm."""

    def __init__(
        self,
        builder: Primitives,
        command: cmd.batch_norm,
        x: Region,
        mean: Region | None,
        var: Region | None,
        dy: Region | None = None,
    ) -> None:
        shape = [
            size if index == command.axis % x.rank else 1 for index, size in enumerate(x.shape)
        ]
        mean, var = (None if command.training else r and r.reshape(shape) for r in (mean, var))
        super().__init__(builder, x, shape, command.epsilon, mean, var, dy)

    def of(self, per_channel: Region) -> Region:
        return per_channel.reshape(self.shape)


@lowerings.forward(cmd.batch_norm)
def _batch_norm(
    builder: Primitives,
    command: cmd.batch_norm,
    x: Region,
    scale: Region | None,
    bias: Region | None,
    mean: Region | None,
    var: Region | None,
    y: Region,
    new_mean: Region | None,
    new_var: Region | None,
) -> None:
    channels = _BatchStatistics(builder, command, x, mean, var)
    factor = channels.factor(scale and channels.of(scale))
    shift = channels.of(bias) if bias else builder.filled((), channels.real, 0)
    builder.map("normalize", y, [x, channels.centre, factor, shift])
    unbiased = channels.count / max(channels.count - 1, 1)
    updates = ((new_mean, mean, channels.mean, 1), (new_var, var, channels.var, unbiased))
    for new, old, batch, correction in updates:
        if new and old and command.training:
            weights = (1 - command.momentum, command.momentum * correction)
            builder.map("add", channels.of(new), [channels.of(old), batch], *weights)
        elif new and old:
            builder.copy(new, old)


@lowerings.backward(cmd.batch_norm)
def _batch_norm_backward(
    builder: Primitives,
    command: cmd.batch_norm,
    dy: Region,
    x: Region,
    scale: Region | None,
    mean: Region | None,
    var: Region | None,
    dx: Region | None,
    dscale: Region | None,
    dbias: Region | None,
    **no_gradient: None,
) -> None:
    channels = _BatchStatistics(builder, command, x, mean, var, dy)
    factor = channels.factor(scale and channels.of(scale))
    if dscale or dbias or command.training:
        total, weighted = channels.sums()
        for gradient, value in ((dbias, total), (dscale, weighted)):
            if gradient:
                builder.copy(channels.of(gradient), value)
    if dx and command.training:
        channels.differentiate(dx, dy, factor, total, weighted)
    elif dx:
        builder.map("mul", dx, [dy, factor], 1)


def row_fields(command: Norm) -> dict[str, Any]:
    return {"epsilon": command.params["epsilon"], "centres": command.centres}


def _norm_statistics(
    builder: Primitives, command: Norm, x: Region, shape: Sequence[int], dy: Region | None = None
) -> _Statistics:
    mean = None if command.centres else builder.filled((), WIDE, 0)
    return _Statistics(builder, x, shape, command.params["epsilon"], mean, dy=dy)


@lowerings.forward(cmd.layer_norm, cmd.rmsnorm, cmd.group_norm)
def _norm(
    builder: Primitives,
    command: Norm,
    x: Region,
    scale: Region | None,
    y: Region,
    bias: Region | None = None,
) -> None:
    grouping = command.grouping(x.shape)
    x, y = x.reshape(grouping.shape), y.reshape(grouping.shape)
    scale, bias = (region and region.reshape(grouping.scale_shape) for region in (scale, bias))
    if (rows := Rows(builder, x, grouping.axes, grouping.channel_axis)).are_faster:
        rows.run("norm_rows", y, affine=(scale, bias), **row_fields(command))
        return
    statistics = _norm_statistics(builder, command, x, grouping.statistics_shape)
    scale = scale or builder.filled((), statistics.real, 1)
    bias = bias or builder.filled((), statistics.real, 0)
    builder.map("normalize_and_scale", y, [x, statistics.centre, statistics.factor(), scale, bias])


@lowerings.backward(cmd.layer_norm, cmd.rmsnorm, cmd.group_norm)
def _norm_backward(
    builder: Primitives,
    command: Norm,
    dy: Region,
    x: Region,
    scale: Region | None,
    dx: Region | None,
    dscale: Region | None,
    dbias: Region | None = None,
) -> None:
    grouping = command.grouping(x.shape)
    x, dy = x.reshape(grouping.shape), dy.reshape(grouping.shape)
    dx = dx and dx.reshape(grouping.shape)
    scale, dscale, dbias = (r and r.reshape(grouping.scale_shape) for r in (scale, dscale, dbias))
    if not x.size:
        for gradient in filter(None, (dscale, dbias)):
            builder.fill(gradient, 0)
        return
    if (rows := Rows(builder, x, grouping.axes, grouping.channel_axis)).are_faster:
        rows.run(
            "norm_gradient_rows", dx, dy, (scale, None), (dscale, dbias), **row_fields(command)
        )
        return
    if dbias:
        unbroadcast(builder, dbias, dy)
    if not (dx or dscale):
        return
    real = compute_dtype(x.dtype)
    scaled = dx and (builder.mapped("mul", real, [dy, scale], 1) if scale else dy)
    statistics = _norm_statistics(builder, command, x, grouping.statistics_shape, scaled)
    factor = statistics.factor()
    if dscale:
        with builder.scope():
            normalised = builder.mapped("centred_product", real, [x, statistics.centre, factor])
            unbroadcast(builder, dscale, dy, other=normalised)
    if dx and scaled:
        total, weighted = statistics.sums()
        total = total if command.centres else statistics.mean
        statistics.differentiate(dx, scaled, factor, total, weighted)


def _window_sums(builder: Primitives, reducer: str, x: Region, before: int, after: int) -> Region:
    """Reduces over the window around each channel, for local response normalisation."""
    batch, channels, *rest = x.shape
    real = compute_dtype(x.dtype)
    padded = builder.scratch((batch, before + channels + after, *rest), real, x.layout.order)
    builder.fill(padded, 0)
    builder.copy(padded.along(1, before, before + channels), x)
    windows = padded.strided((*x.shape, before + 1 + after), (*padded.strides, padded.strides[1]))
    sums = builder.like(x, real)
    builder.reduce(reducer, sums.strided((*x.shape, 1), (*sums.strides, 0)), windows)
    return sums


def _lrn_bases(builder: Primitives, command: cmd.lrn, x: Region) -> Region:
    """Returns `bias + alpha/size · Σx²`, which LRN raises to the power `-beta`."""
    squares = _window_sums(builder, "squares", x, *command.reach(x.shape[1]))
    builder.map("affine", squares, [squares], command.alpha / command.size, command.bias)
    return squares


@lowerings.forward(cmd.lrn)
def _lrn(builder: Primitives, command: cmd.lrn, x: Region, y: Region) -> None:
    if y.size:
        builder.map("times_power", y, [x, _lrn_bases(builder, command, x)], -command.beta)


@lowerings.backward(cmd.lrn)
def _lrn_backward(builder: Primitives, command: cmd.lrn, dy: Region, x: Region, dx: Region) -> None:
    if not dx.size:
        return
    bases = _lrn_bases(builder, command, x)
    direct = builder.mapped("times_power", bases.dtype, [dy, bases], -command.beta)
    builder.map("divisor_gradient", bases, [direct, bases, x])
    through_bases = _window_sums(builder, "sum", bases, *command.reach(x.shape[1])[::-1])
    builder.map("ewprod", through_bases, [through_bases, x])
    builder.map(
        "add", dx, [direct, through_bases], 1, 2 * command.alpha * command.beta / command.size
    )

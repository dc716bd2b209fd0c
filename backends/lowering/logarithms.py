"""The commands that take the logarithm of a sum of exponentials."""

from __future__ import annotations

from collections.abc import Sequence

from nnc import cmd
from nnc.backends.lowering.backend import lowerings
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.lowering.rows import Rows
from nnc.backends.region import Region


def _shift_and_excess(builder: Primitives, x: Region, axes: Sequence[int]) -> tuple[Region, Region]:
    """Two terms of `log Σexp(x)`. Their sum would lose the second beside a large first."""
    shape, real = x.shape_reduced(axes), compute_dtype(x.dtype)
    shift = builder.mapped("finite_or_zero", real, [builder.reduced("max", shape, real, x)])
    rest = builder.reduced("sum", shape, WIDE, builder.mapped("power_below_peak", real, [x, shift]))
    peaks = builder.reduced("ties", shape, WIDE, x, centre=shift)
    return shift, builder.mapped("log_of_powers", real, [rest, peaks])


@lowerings.forward(cmd.log_softmax)
def _log_softmax(builder: Primitives, command: cmd.log_softmax, x: Region, y: Region) -> None:
    if (rows := Rows(builder, x, axes := [command.axis % x.rank])).pay:
        rows.run("log_softmax_rows", y)
    else:
        builder.map("log_share", y, [x, *_shift_and_excess(builder, x, axes)])


@lowerings.backward(cmd.log_softmax)
def _log_softmax_backward(
    builder: Primitives, command: cmd.log_softmax, dy: Region, y: Region, dx: Region
) -> None:
    total = builder.reduced("sum", y.shape_reduced([command.axis]), compute_dtype(y.dtype), dy)
    builder.map("log_softmax_gradient", dx, [dy, y, total])


@lowerings.forward(cmd.reduce_logsumexp)
def _logsumexp(builder: Primitives, command: cmd.reduce_logsumexp, x: Region, y: Region) -> None:
    axes = command.axes(x.rank)
    builder.map("ewsum", y.reshape(x.shape_reduced(axes)), _shift_and_excess(builder, x, axes))


@lowerings.backward(cmd.reduce_logsumexp)
def _logsumexp_backward(
    builder: Primitives, command: cmd.reduce_logsumexp, dy: Region, x: Region, dx: Region
) -> None:
    axes = command.axes(x.rank)
    terms = _shift_and_excess(builder, x, axes)
    builder.map("logsumexp_gradient", dx, [dy.reshape(x.shape_reduced(axes)), x, *terms])

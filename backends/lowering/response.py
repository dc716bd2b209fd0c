"""Local response normalisation."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.backend import lowerings
from nnc.backends.lowering.primitives import Primitives, compute_dtype
from nnc.backends.region import Region


def _window_sums(builder: Primitives, reducer: str, x: Region, before: int, after: int) -> Region:
    """Over each channel and its neighbours."""
    batch, channels, *rest = x.shape
    real = compute_dtype(x.dtype)
    padded = builder.scratch((batch, before + channels + after, *rest), real, x.layout.order)
    builder.fill(padded, 0)
    builder.copy(padded.along(1, before, before + channels), x)
    windows = padded.strided((*x.shape, before + 1 + after), (*padded.strides, padded.strides[1]))
    sums = builder.like(x, real)
    builder.reduce(reducer, sums.strided((*x.shape, 1), (*sums.strides, 0)), windows)
    return sums


def _bases(builder: Primitives, command: cmd.lrn, x: Region) -> Region:
    squares = _window_sums(builder, "squares", x, *command.reach(x.shape[1]))
    builder.map("affine", squares, [squares], command.alpha / command.size, command.bias)
    return squares


@lowerings.forward(cmd.lrn)
def _lrn(builder: Primitives, command: cmd.lrn, x: Region, y: Region) -> None:
    if y.size:
        builder.map("times_power", y, [x, _bases(builder, command, x)], -command.beta)


@lowerings.backward(cmd.lrn)
def _lrn_backward(builder: Primitives, command: cmd.lrn, dy: Region, x: Region, dx: Region) -> None:
    if not dx.size:
        return
    bases = _bases(builder, command, x)
    direct = builder.mapped("times_power", bases.dtype, [dy, bases], -command.beta)
    builder.map("divisor_gradient", bases, [direct, bases, x])
    through_bases = _window_sums(builder, "sum", bases, *command.reach(x.shape[1])[::-1])
    builder.map("ewprod", through_bases, [through_bases, x])
    builder.map(
        "add", dx, [direct, through_bases], 1, 2 * command.alpha * command.beta / command.size
    )

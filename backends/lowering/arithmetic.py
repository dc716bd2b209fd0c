"""The gradients of element-wise arithmetic that are more than one formula."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.backend import lowerings
from nnc.backends.lowering.elementwise import map_unbroadcast, unbroadcast
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.region import Region
from nnc.commands.framework.base import Forward


@lowerings.backward(cmd.sign, cmd.floor, cmd.ceil, cmd.round)
def _step_backward(builder: Primitives, command: Forward, dy: Region, dx: Region) -> None:
    builder.fill(dx, 0)


@lowerings.backward(cmd.neg)
def _neg_backward(builder: Primitives, command: Forward, dy: Region, dx: Region) -> None:
    builder.map("neg", dx, [dy])


@lowerings.backward(cmd.sub)
def _sub_backward(
    builder: Primitives, command: Forward, dy: Region, da: Region | None, db: Region | None
) -> None:
    lowerings[cmd.add, True](builder, cmd.add(beta=-1), dy, da, db)


@lowerings.backward(cmd.pow)
def _pow_backward(
    builder: Primitives,
    command: Forward,
    dy: Region,
    a: Region,
    b: Region,
    da: Region | None,
    db: Region | None,
) -> None:
    map_unbroadcast(builder, "base_gradient", da, [dy, a, b])
    map_unbroadcast(builder, "exponent_gradient", db, [dy, a, b])


@lowerings.backward(cmd.mod)
def _mod_backward(
    builder: Primitives,
    command: cmd.mod,
    dy: Region,
    a: Region,
    b: Region,
    da: Region | None,
    db: Region | None,
) -> None:
    if da:
        unbroadcast(builder, da, dy)
    map_unbroadcast(builder, "modulus_gradient", db, [dy, a, b], command.fmod)


@lowerings.backward(cmd.prelu)
def _prelu_backward(
    builder: Primitives,
    command: Forward,
    dy: Region,
    x: Region,
    slope: Region,
    dx: Region | None,
    dslope: Region | None,
) -> None:
    map_unbroadcast(builder, "prelu_gradient", dx, [dy, x, slope])
    map_unbroadcast(builder, "slope_gradient", dslope, [dy, x])

"""Comparisons, logic and `where`. Several of them reuse another command's formula."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.common.maps import map_formula, map_unbroadcast
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.framework.base import Forward

# Each of these commands is the named formula with its inputs swapped.
_SWAPPED: dict[type[Forward], str] = {
    cmd.greater: "less",
    cmd.greater_equal: "less_equal",
    cmd.logical_and: "min",
    cmd.logical_or: "max",
    cmd.logical_xor: "not_equal",
}

lowerings.forward(cmd.isinf, cmd.equal, cmd.not_equal, cmd.less, cmd.less_equal)(map_formula)
lowerings.forward(cmd.where)(map_formula)


@lowerings.forward(*_SWAPPED)
def _swapped(builder: Primitives, command: Forward, a: Region, b: Region, y: Region) -> None:
    builder.map(_SWAPPED[type(command)], y, [b, a])


@lowerings.forward(cmd.logical_not)
def _logical_not(builder: Primitives, command: Forward, x: Region, y: Region) -> None:
    builder.map("equals_scalar", y, [x], 0)


@lowerings.forward(cmd.isnan)
def _isnan(builder: Primitives, command: Forward, x: Region, y: Region) -> None:
    builder.map("not_equal", y, [x, x])


@lowerings.backward(cmd.where)
def _where_backward(
    builder: Primitives,
    command: Forward,
    dy: Region,
    condition: Region,
    dcondition: None,
    da: Region | None,
    db: Region | None,
) -> None:
    if da:
        unchosen = builder.mapped("equals_scalar", condition.dtype, [condition], 0)
        map_unbroadcast(builder, "masked_fill", da, [dy, unchosen], 0)
    map_unbroadcast(builder, "masked_fill", db, [dy, condition], 0)

"""Trigonometric and hyperbolic functions, as formulas of the `map` primitive."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.common.maps import map_formula, map_gradient_formula, map_unbroadcast
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region

_UNARY = (
    *(cmd.sin, cmd.cos, cmd.tan, cmd.asin, cmd.acos, cmd.atan),
    *(cmd.sinh, cmd.cosh, cmd.asinh, cmd.acosh, cmd.atanh),
)

lowerings.forward(*_UNARY, cmd.atan2)(map_formula)
lowerings.backward(*_UNARY)(map_gradient_formula)


@lowerings.backward(cmd.atan2)
def _atan2_backward(
    builder: Primitives,
    command: cmd.atan2,
    dy: Region,
    a: Region,
    b: Region,
    da: Region | None,
    db: Region | None,
) -> None:
    map_unbroadcast(builder, "atan2_gradient", da, [dy, a, b], 1)
    map_unbroadcast(builder, "atan2_gradient", db, [dy, b, a], -1)

"""Bitwise commands, as formulas of the `map` primitive."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.common.maps import map_formula
from nnc.backends.lowering.registry import lowerings

lowerings.forward(cmd.bitwise_and, cmd.bitwise_or, cmd.bitwise_xor, cmd.bitwise_not)(map_formula)
lowerings.forward(cmd.left_shift, cmd.right_shift)(map_formula)

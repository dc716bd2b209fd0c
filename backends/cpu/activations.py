"""Describes an epilogue's activation to the kernels. native/cpu/activation.h applies it."""

from __future__ import annotations

import math
from typing import Any

from nnc.backends.lowering.primitives import Activation, Primitives
from nnc.core.dtypes import DType
from nnc.native import lib

_IN_REGISTERS = {
    "clamp": lib.NNC_CLAMP,
    "leaky_relu": lib.NNC_LEAKY_RELU,
    "hard_swish": lib.NNC_HARD_SWISH,
}


def activation_fields(
    builder: Primitives, activation: Activation | None, real: DType
) -> dict[str, Any]:
    """Returns the fields of an `nnc_activation`."""
    if not activation:
        return {"kind": lib.NNC_IDENTITY}
    formula, scalars = ("clamp", (0, math.inf)) if activation.formula == "relu" else activation
    return {
        "kind": _IN_REGISTERS.get(formula, lib.NNC_BY_FORMULA),
        "formula": builder.library.symbol(f"formula_{formula}", real),
        "scalars": [{"real": scalar} for scalar in scalars],
    }

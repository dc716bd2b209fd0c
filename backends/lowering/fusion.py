"""Epilogue fusion: lowers a GEMM or a convolution together with its addends and activation."""

from __future__ import annotations

from nnc.backends.lowering.backend import find_lowering
from nnc.backends.lowering.common.maps import formula_of
from nnc.backends.lowering.primitives import Epilogue, Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.fusion import fused


@lowerings.forward(fused)
def _fused(builder: Primitives, command: fused, y: Region, **inputs: Region | None) -> None:
    x, w, bias, *addends = inputs.values()
    activation = formula_of(command.activation)[0] if command.activation else None
    epilogue = Epilogue(tuple(filter(None, addends)), activation)
    product = find_lowering(type(command.product))
    assert product is not None
    product(builder, command.product, x, w, bias, y, epilogue)

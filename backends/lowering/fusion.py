"""The fused commands that every native backend has: products with epilogues, and masks."""

from __future__ import annotations

from nnc.backends.lowering.backend import find_lowering
from nnc.backends.lowering.common.maps import formula_of
from nnc.backends.lowering.primitives import Epilogue, Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.fusion import fused, fused_mask
from nnc.core.dtypes import DType

# float32 counts exactly up to here.
_EXACT_COUNT = 2**24


@lowerings.forward(fused)
def _fused(builder: Primitives, command: fused, y: Region, **inputs: Region | None) -> None:
    x, w, bias, *addends = inputs.values()
    activation = formula_of(command.activation)[0] if command.activation else None
    epilogue = Epilogue(tuple(filter(None, addends)), activation)
    product = find_lowering(type(command.product))
    assert product is not None
    product(builder, command.product, x, w, bias, y, epilogue)


@lowerings.forward(fused_mask)
def _fused_mask(
    builder: Primitives, command: fused_mask, x: Region, keep: Region | None, y: Region
) -> None:
    if keep:
        builder.map("kept_score", y, [x, keep], command.fill)
        x = y
    if command.offset is None or command.offset >= y.shape[-1] - 1:  # as for a decoder's one query
        builder.copy(y, x)
        return
    rows, columns = y.shape[-2:]
    is_short = rows + columns + abs(command.offset) <= _EXACT_COUNT
    counts = builder.arange(max(rows, columns), DType.FLOAT32 if is_short else DType.FLOAT64)
    inputs = [x, counts[:rows, None], counts[:columns]]
    builder.map("causal_score", y, inputs, command.offset, command.fill)

"""Element-wise work: one or several formulas in one pass over memory."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from nnc.backends.axes import DTYPE_CODES, dtype_codes, scalar_fields
from nnc.backends.cpu import tiling
from nnc.backends.lowering.primitives import Map, Primitives
from nnc.backends.lowering.recorder import Instruction, allocate_tiles, pass_operands


def emit(builder: Primitives, maps: Sequence[Map], internal: Container[int] = ()) -> None:
    """Emit one pass. If there are several `maps`, all need formulas, one shape and one `real`."""
    (outputs, inputs), real = pass_operands(maps, internal), maps[0].real
    regions = [*outputs, *inputs]
    instructions, tile_count = allocate_tiles(maps, outputs, inputs)
    steps = [_step(builder, each) for each in instructions]
    fields = {
        **tiling.for_map(regions, real, len(steps)),
        "output_count": len(outputs),
        "operand_count": len(regions),
        "tile_count": tile_count,
        "dtypes": dtype_codes(regions),
        "step_count": len(steps),
        "steps": steps,
    }
    builder.launch("map", real, "nnc_map", fields, *regions)


def _step(builder: Primitives, instruction: Instruction) -> dict[str, Any]:
    """Return the fields of an `nnc_map_step`."""
    formula, dtype, tiles, scalars = instruction
    fields = {"tiles": tiles, "tile_count": len(tiles)}
    if formula is None:
        return {**fields, "dtype": DTYPE_CODES[dtype]}
    symbol = builder.library.symbol(f"formula_{formula}", dtype)
    return {**fields, "formula": symbol, "scalars": scalar_fields(scalars, dtype)}

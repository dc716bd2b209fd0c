"""Element-wise work: one or several formulas in one pass over memory."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from nnc.backends.axes import DTYPE_CODES, dtype_codes, scalar_fields
from nnc.backends.cpu import tiling
from nnc.backends.lowering.primitives import Map, Primitives
from nnc.backends.region import Region


def operands(maps: Sequence[Map], internal: Container[int]) -> tuple[list[Region], list[Region]]:
    """Return the regions that a pass writes and reads. `internal` buffers stay in its tiles."""
    written: dict[Region, None] = {}
    read: dict[Region, None] = {}
    for each in maps:
        read.update(dict.fromkeys(region for region in each.inputs if region not in written))
        written.update(dict.fromkeys(each.outputs))
    return [region for region in written if region.buffer not in internal], list(read)


def emit(builder: Primitives, maps: Sequence[Map], internal: Container[int] = ()) -> None:
    """Emit one pass. If there are several `maps`, all need formulas, one shape and one `real`."""
    (outputs, inputs), real = operands(maps, internal), maps[0].real
    regions = [*outputs, *inputs]
    steps, tile_count = _steps(builder, maps, outputs, inputs)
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


def _steps(
    builder: Primitives, maps: Sequence[Map], outputs: list[Region], inputs: list[Region]
) -> tuple[list[dict[str, Any]], int]:
    """Return the `nnc_map_step`s, and the number of tiles that they use.

    Tiles are allocated like registers: a dead one is reused, which keeps the pass in the cache.
    """
    stored = {region: tile for tile, region in enumerate(outputs)}
    tiles = {region: tile for tile, region in enumerate(inputs, len(outputs))}
    last_reads = {region: index for index, each in enumerate(maps) for region in each.inputs}
    first_spare = count = len(outputs) + len(inputs)
    spare: list[int] = []

    def take() -> int:
        nonlocal count
        count += not spare
        return spare.pop() if spare else count - 1

    steps: list[dict[str, Any]] = []
    for index, (formula, real, written, read, scalars) in enumerate(maps):
        if formula is None:
            continue
        sources = [tiles[region] for region in read]
        dead = {tiles[r] for r in read if last_reads[r] == index or r in written}
        spare += sorted(tile for tile in dead if tile >= first_spare)
        tiles.update({region: stored[region] if region in stored else take() for region in written})
        step = {
            "formula": builder.library.symbol(f"formula_{formula}", real),
            "tiles": [*(tiles[region] for region in written), *sources],
            "tile_count": len(written) + len(read),
            "scalars": scalar_fields(scalars, real),
        }
        steps.append(step)
        # Round intermediate values as storing them would, so that fusion changes no bit.
        for region in written:
            if region.dtype is not real and last_reads.get(region, index) > index:
                spare.append(take())
                rounding = {"tiles": [tiles[region], spare[-1]], "tile_count": 2}
                steps.append({**rounding, "dtype": DTYPE_CODES[region.dtype]})
    return steps, count

"""Cuts element-wise work into tiles and tasks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnc.backends.axes import Axis, axes_of, coalesce, even_step, loop_nest, single, transposed_axis
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.core.traced import larger
from nnc.native import lib

# A task takes several microseconds, which is well above the cost of handing it out.
TASK_ELEMENTS = 16384
# Staged tiles of a few operands fit the first-level cache together.
STAGED_ELEMENTS = 1024
# Transposed tiles use whole runs of cache lines on both sides.
TRANSPOSED_SIDE = 64
# Below this, rows are laid end to end, or else most vectors would be partial.
SHORT_ROW = 12
SMALL_TILE = 256
WIDEST_VECTOR = 16
STREAMED_BYTES: int = lib.nnc_streamed_bytes()


def is_nontemporal(output: Region) -> bool:
    """Return True if `output` suits non-temporal stores: it must be large and have no gaps."""
    if output.layout.nbytes < STREAMED_BYTES:
        return False
    low, high = output.layout.extent
    return high - low == output.size


def loops(shape: Sequence[int], operands: Sequence[Region]) -> list[Axis]:
    """Return at least two merged axes, from the first operand's innermost outwards."""
    axes = coalesce(axes_of(shape, operands), by=0)
    return axes + [single(len(operands))] * (2 - len(axes))


def tiled(
    columns: Axis, rows: Axis, outer: list[Axis], elements: int, widest: int
) -> dict[str, Any]:
    """The fields of an `nnc_tiling` whose tiles hold at most `elements`."""
    width = even_step(columns.size, widest, WIDEST_VECTOR)
    height = even_step(rows.size, elements // width, WIDEST_VECTOR)
    return {
        "columns": (columns, width),
        "rows": (rows, height),
        "tiles": loop_nest([columns.tiles(width), rows.tiles(height), *outer]),
        "tiles_per_task": larger(TASK_ELEMENTS // (width * height + 64), 1),
    }


def for_map(operands: Sequence[Region], real: DType, steps: int) -> dict[str, Any]:
    """Return the fields of an `nnc_map` that describe its tiling. With 0 `steps` it is a copy."""
    copies = not steps
    columns, *others = loops(operands[0].shape, operands)
    sizes = [region.dtype.itemsize for region in operands]
    across = transposed_axis(columns, others, operands)
    # A tile of a few elements would be all overhead.
    roomy = (axis for axis in others if axis.size * columns.size >= SMALL_TILE)
    only = others[0] if len(others) == 1 else None
    rows = across or only or next(roomy, None) or max(others, key=lambda axis: axis.size)
    others.remove(rows)

    flat = columns.size < SHORT_ROW and rows.size > 1 and not copies
    staged = [
        region.dtype is not real
        or (columns.size > 1 and columns.strides[index] != size)
        or (flat and rows.strides[index] != columns.size * size)
        for index, (region, size) in enumerate(zip(operands, sizes, strict=True))
    ]
    # Non-temporal stores gain nothing when an input is as large, since reading it is the limit.
    output_is_large, *large_inputs = map(is_nontemporal, operands)
    streamed = output_is_large and not across and not any(large_inputs)
    staged[0] |= streamed
    if across:
        elements = lib.NNC_TILE_CAPACITY
        widest = larger(TRANSPOSED_SIDE, elements // rows.size)
    else:
        elements = widest = STAGED_ELEMENTS if any(staged) or steps > 1 else TASK_ELEMENTS
    # A copy is just the loading of its input, straight into the output if that is not staged.
    staged[-1] |= copies
    return {
        "tiling": tiled(columns, rows, others, elements, widest),
        "staged": staged,
        "flat": flat,
        "nontemporal": streamed,
    }

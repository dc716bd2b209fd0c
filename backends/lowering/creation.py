"""Commands that fill a tensor with values that they generate."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.primitives import WIDE, Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.core.dtypes import DType


@lowerings.forward(cmd.set)
def _set(builder: Primitives, command: cmd.set, y: list[Region]) -> None:
    for target in y:
        builder.fill(target, command.value)


@lowerings.forward(cmd.arange)
def _arange(builder: Primitives, command: cmd.arange, y: Region) -> None:
    numbers = builder.arange(y.size, WIDE if y.dtype.is_float else DType.INT64)
    builder.map("affine", y, [numbers], command.step, command.start)


@lowerings.forward(cmd.one_hot)
def _one_hot(
    builder: Primitives, command: cmd.one_hot, indices: Region, values: Region | None, y: Region
) -> None:
    axis = command.axis % y.rank
    y = y.permute((*range(axis), *range(axis + 1, y.rank), axis))
    origin, classes = builder.filled((), DType.INT64, 0), builder.arange(y.shape[-1], DType.INT64)
    marked = builder.mapped("offset_by_index", DType.INT64, [indices, origin], y.shape[-1], 1)
    is_marked = builder.like(y, DType.BOOL)
    builder.map("equal", is_marked, [marked[..., None], classes])
    if values:
        builder.map("where", y, [is_marked, values[1], values[0]])
    else:
        builder.copy(y, is_marked)

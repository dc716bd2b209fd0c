"""Packs a matrix into the panels that the GEMM microkernels read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from nnc.backends.axes import (
    ceil_div,
)
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.lowering.primitives import compute_dtype
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.core.layout import Layout


def packed_panels(
    builder: CpuPrimitives, b: Region, batch_rank: int, dtype: DType, width: int | None = None
) -> Region:
    """Pack B from [*batch, *depth, columns] into [*batch, panels of [*depth, whole vectors]].

    A panel has `width` columns, or by default those of a register tile.
    """
    lanes = builder.library.registers(compute_dtype(dtype, DType.FLOAT32)).lanes
    length = math.prod(b.shape[batch_rank:-1]) * ceil_div(b.shape[-1], lanes) * lanes
    layout = Layout.dense((*b.shape[:batch_rank], length), dtype)
    return builder.packed(b, layout, _packer(width, False), _packer(width, True))


@functools.cache  # packs are shared only if they have the very same function
def _packer(width: int | None, inverse: bool) -> Callable[[CpuPrimitives, Region, Region], None]:
    return functools.partial(_pack_panels, width=width, inverse=inverse)


def _pack_panels(
    builder: CpuPrimitives, source: Region, target: Region, width: int | None, inverse: bool
) -> None:
    def move(packed: Region, plain: Region) -> None:
        builder.copy(*((plain, packed) if inverse else (packed, plain)))

    real, batch = compute_dtype(target.dtype, DType.FLOAT32), target.shape[:-1]
    lanes, panel = (
        builder.library.registers(real).lanes,
        width or builder.library.panel_columns(real),
    )
    depth, columns = source.shape[len(batch) : -1], source.shape[-1]
    whole, rest = divmod(columns, panel)
    boundary = math.prod(depth) * whole * panel

    def panels(flat: Region, number: int, width: int) -> Region:
        """As [*batch, *depth, number, width]."""
        shaped, first = flat.reshape((*batch, number, *depth, width)), len(batch)
        return shaped.permute((*range(first), *range(first + 1, source.rank), first, source.rank))

    if whole:
        full = source[..., : whole * panel].reshape((*batch, *depth, whole, panel))
        move(panels(target[..., :boundary], whole, panel), full)
    if rest:
        last = panels(target[..., boundary:], 1, ceil_div(rest, lanes) * lanes)
        if not inverse:
            builder.fill(last[..., rest:], 0)
        move(last[..., 0, :rest], source[..., whole * panel :])

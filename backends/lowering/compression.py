"""Lossy compression. Each work item packs or unpacks one tile."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.core.dtypes import DType


def _each_tile(builder: Primitives, kernel: str, planes: Region, tiles: Region) -> None:
    """Runs a tile kernel in float64, where float16 differences, and so the codes, are exact."""
    fields = {"height": planes.shape[-2], "width": planes.shape[-1]}
    count = tiles.size // tiles.shape[-1]
    builder.for_each(kernel, DType.FLOAT64, "nnc_tiled_planes", fields, count, 64, planes, tiles)


@lowerings.forward(cmd.compression_lssc)
def _compress(builder: Primitives, command: cmd.compression_lssc, x: Region, y: Region) -> None:
    with builder.dense_output(y, y.dtype) as tiles:
        _each_tile(builder, "compress_tile", builder.dense_input(x, x.dtype), tiles)


@lowerings.backward(cmd.compression_lssc)
def _expand(builder: Primitives, command: cmd.compression_lssc, dy: Region, dx: Region) -> None:
    with builder.dense_output(dx, dx.dtype) as planes:
        _each_tile(builder, "expand_tile", planes, builder.dense_input(dy, dy.dtype))

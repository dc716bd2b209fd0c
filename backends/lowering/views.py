"""Copies of strided views, and the way back for their gradients."""

from __future__ import annotations

import itertools

from nnc.backends.lowering.backend import lowerings
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.region import Region
from nnc.commands.views import strided_copy
from nnc.core.dtypes import DType
from nnc.core.layout import Layout


@lowerings.forward(strided_copy)
def _strided_copy(builder: Primitives, command: strided_copy, x: Region, y: Region) -> None:
    source = x if x.layout.is_contiguous else builder.copied(x, x.dtype)
    builder.copy(y, source.viewed(*command.window(x.dtype)))


@lowerings.backward(strided_copy)
def _strided_copy_backward(
    builder: Primitives, command: strided_copy, dy: Region, dx: Region
) -> None:
    overlaps = command.window(dx.dtype)[0].overlaps_itself()
    dtype = DType.FLOAT64 if overlaps else dx.dtype
    direct = dx.layout.is_contiguous and dx.dtype is dtype
    total = dx if direct else builder.scratch(dx.shape, dtype)
    builder.fill(total, 0)
    window = total.viewed(*command.window(dtype))
    if overlaps:
        _accumulate(builder, window, dy)
    else:
        builder.copy(window, dy)
    if not direct:
        builder.copy(dx, total)


def _accumulate(builder: Primitives, window: Region, dy: Region) -> None:
    """Add `dy` to a view that overlaps itself, in pieces that do not."""
    shape = [size if stride else 1 for size, stride in zip(*window.layout[:2], strict=True)]
    if tuple(shape) != window.shape:
        dy = builder.reduced("sum", shape, window.dtype, dy)
    piece = [1] * len(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        piece[axis] = shape[axis]
        if Layout(tuple(piece), window.strides, window.dtype).overlaps_itself():
            piece[axis] = 1
    cuts = (
        [slice(start, start + length) for start in range(0, size, length)]
        for size, length in zip(shape, piece, strict=True)
    )
    for key in itertools.product(*cuts):
        builder.map("add", window[key], [window[key], dy[key]], 1, 1)

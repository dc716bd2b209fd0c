"""Copies of strided views, and their gradients."""

from __future__ import annotations

import itertools

from nnc.backends.lowering.primitives import Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.views import strided_copy, strided_sum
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
    _sum_windows(builder, [command], [dy], dx)


@lowerings.forward(strided_sum)
def _strided_sum(builder: Primitives, command: strided_sum, x: list[Region], y: Region) -> None:
    _sum_windows(builder, command.copies([term.shape for term in x]), x, y)


def _sum_windows(
    builder: Primitives, copies: list[strided_copy], terms: list[Region], y: Region
) -> None:
    if any(copy.window(y.dtype)[0].overlaps_itself() for copy in copies):
        dtype = DType.FLOAT64
    else:
        dtype = compute_dtype(y.dtype) if len(terms) > 1 else y.dtype
    direct = y.layout.is_contiguous and y.dtype is dtype
    total = y if direct else builder.scratch(y.shape, dtype)
    builder.fill(total, 0)
    for index, (copy, term) in enumerate(zip(copies, terms, strict=True)):
        window = total.viewed(*copy.window(dtype))
        with builder.scope():
            if window.layout.overlaps_itself():
                _accumulate(builder, window, term)
            elif index:
                builder.map("add", window, [window, term], 1, 1)
            else:
                builder.copy(window, term)
    builder.copy(y, total)


def _accumulate(builder: Primitives, window: Region, dy: Region) -> None:
    """Adds `dy` to a view that overlaps itself, by splitting it into pieces that do not."""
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

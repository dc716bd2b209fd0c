"""The planning half of the strided iterator, which loops over several operands at once.

Like PyTorch's TensorIterator, it broadcasts the operands, sorts the axes by stride, and coalesces
neighbours, so that a kernel sees as few loops as the strides allow.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.core.traced import larger, smaller
from nnc.native import lib

DTYPE_CODES = {dtype: getattr(lib, f"NNC_{dtype.name}") for dtype in DType}


class Axis(NamedTuple):
    """Mirrors `nnc_axis`."""

    size: int
    strides: tuple[int, ...]
    """One for each operand, in bytes."""

    def tiles(self, step: int) -> Axis:
        """Tiles this axis: returns the outer axis that counts tiles of `step` elements."""
        return Axis(ceil_div(self.size, step), tuple(stride * step for stride in self.strides))


def ceil_div(total: int, step: int) -> int:
    return -(-total // step)


def even_step(total: int, most: int, multiple: int = 1) -> int:
    """Returns a tile length of at most `most` that cuts `total` into nearly equal tiles."""
    most = larger(most, 1)
    step = ceil_div(total, ceil_div(total, most))
    return smaller(smaller(ceil_div(step, multiple) * multiple, most), total)


def single(operand_count: int) -> Axis:
    return Axis(1, (0,) * operand_count)


def axes_of(shape: Sequence[int], regions: Sequence[Region | None]) -> list[Axis]:
    """The axes of `shape` that are longer than 1, with each region broadcast to it."""
    strides = [[0] * len(regions) for _ in shape]
    for operand, region in enumerate(regions):
        if region is not None:
            sizes, steps, dtype = region.layout
            for axis in range(-len(sizes), 0):
                if sizes[axis] != 1:
                    strides[axis][operand] = steps[axis] * dtype.itemsize
    return [Axis(size, tuple(strides[axis])) for axis, size in enumerate(shape) if size != 1]


def coalesce(axes: Iterable[Axis], by: int | None = None) -> list[Axis]:
    """Merges neighbouring axes, innermost first, wherever every operand's strides allow.

    With `by`, the axes are first sorted by the strides of that operand.
    """
    if by is not None:
        axes = sorted(axes, key=lambda axis: abs(axis.strides[by]) or math.inf)
    result: list[Axis] = []
    for axis in axes:
        if result and axis.strides == tuple(s * result[-1].size for s in result[-1].strides):
            result[-1] = Axis(result[-1].size * axis.size, result[-1].strides)
        else:
            result.append(axis)
    return result


def count(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def loop_nest(axes: Sequence[Axis]) -> dict[str, Any]:
    """The fields of an `nnc_loop_nest`."""
    return {"rank": len(axes), "count": count(axes), "axes": list(axes)}


def region_over(region: Region, axes: Sequence[Axis], operand: int) -> Region:
    """One operand's view of `axes`, with size 1 where it does not vary."""
    strides = [axis.strides[operand] // region.dtype.itemsize for axis in axes]
    sizes = [axis.size if stride else 1 for axis, stride in zip(axes, strides, strict=True)]
    return region.strided(sizes, strides)


def restrided(
    axes: Sequence[Axis], operand: int, strides: Sequence[int], dtype: DType
) -> list[Axis]:
    """Replaces one operand's strides in `axes`. The new ones are given in elements."""
    return [
        Axis(size, (*old[:operand], new * dtype.itemsize, *old[operand + 1 :]))
        for (size, old), new in zip(axes, strides, strict=True)
    ]


def transposed_axis(inner: Axis, outer: Sequence[Axis], regions: Sequence[Region]) -> Axis | None:
    """Detects a transposed operand: one that is strided along `inner`, but dense on an outer axis.

    Returns that outer axis, or None.
    """
    for index, size in enumerate(region.dtype.itemsize for region in regions):
        for axis in outer:
            if axis.strides[index] == size and abs(inner.strides[index]) > size:
                return axis
    return None


def dtype_codes(regions: Sequence[Region]) -> list[int]:
    return [DTYPE_CODES[region.dtype] for region in regions]


def scalar_fields(scalars: Sequence[float], real: DType) -> list[dict[str, float]]:
    """Converts each number to the `nnc_scalar` that a formula of compute type `real` reads."""
    if real.is_float:
        return [{"real": s} for s in scalars]
    integers = (s if isinstance(s, int) else int(s) for s in scalars)
    # The field is signed, so a uint64 from 2^63 on goes in as the int64 with the same bits.
    return [{"integer": n - 2**64 * (n >= 2**63)} for n in integers]


def scatter_fields(dx: Region, dy: Region, indices: Region) -> dict[str, Any]:
    """The fields that every device's scatter takes."""
    return {
        "index_count": indices.size,
        "row_count": dx.shape[0],
        "source_count": dy.shape[0],
        "row_strides": [region.strides[0] * region.dtype.itemsize for region in (dx, dy)],
        "dtype": DTYPE_CODES[dx.dtype],
    }

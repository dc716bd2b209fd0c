"""Prepares operands for the fused row kernels of softmax and the norms, in shared/rows.h.

Those kernels need each row to be contiguous and of the compute dtype unless the device stages
rows in fast memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nnc.backends.axes import DTYPE_CODES, axes_of, ceil_div, coalesce, loop_nest
from nnc.backends.lowering.common.maps import unbroadcast
from nnc.backends.lowering.primitives import Primitives, compute_dtype
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.core.layout import Layout

# A row costs some 40 ns however short it is. At 16 elements, reductions and maps are still faster.
_SHORTEST = 32
# One thread computes a whole row. Rows are refused if they are longer than this times their number,
# since so few long rows would leave threads idle.
_LONG = 16384
# The gradients of scale and bias are summed over parts of this many rows. The partial sums then add
# an eighth to one operand's memory traffic, and are too short to gather much rounding error.
_ROWS_PER_PART = 16


class Rows:
    """The rows of `x`. A row is a set of elements whose positions differ only on `axes`.

    A scale and bias vary along all of those axes, or with `channel_axis` along that one alone.
    """

    def __init__(
        self, builder: Primitives, x: Region, axes: Sequence[int], channel_axis: int | None = None
    ) -> None:
        self._builder, self._x, self._axes, self._channel_axis = builder, x, axes, channel_axis
        self._real = compute_dtype(x.dtype)
        self._order = sorted(x.layout.order, key=lambda axis: (axis in axes, axis != channel_axis))
        self._length = math.prod(x.shape[axis] for axis in axes)
        self._channels = 1 if channel_axis is None else x.shape[channel_axis]
        self._outer = self._starts(x).shape

    @property
    def are_faster(self) -> bool:
        """True if a row kernel beats separate reductions and maps, which suit any layout."""
        x, longest = self._x, _LONG * math.prod(self._outer)
        if not (x.size and _SHORTEST * self._channels <= self._length <= longest):
            return False
        innermost = [axis for axis in x.layout.order if x.shape[axis] > 1][-1]
        return innermost in self._axes and innermost != self._channel_axis

    def are_staged(self, count: int = 1) -> bool:
        """True if the kernel can stage `count` rows, which may then have any float dtype."""
        return self._channel_axis is None and self._builder.stages_rows(
            self._real, self._length, count
        )

    def run(
        self,
        kernel: str,
        result: Region | None,
        dy: Region | None = None,
        affine: Sequence[Region | None] = (None, None),
        gradients: Sequence[Region | None] = (None, None),
        addends: Sequence[Region] = (),
        total: Region | None = None,
        **fields: Any,
    ) -> None:
        """Emits a row kernel.

        `affine` holds the scale and the bias, and `gradients` their gradients. All have the rank of
        `x`. Staged rows may have up to two `addends`. Their sum with `x` then takes its place,
        rounded to the dtype of `result`, and is also written to `total`.
        """
        builder, real, by_channel = self._builder, self._real, self._channel_axis is not None
        count = 2 if dy else 1
        staged = self.are_staged(count)
        # A scale and bias are staged once for many rows, so they must be the same for all.
        stages_affine = self.are_staged(count + 2) and all(
            self._starts(region).size == 1 for region in affine if region
        )
        inputs = [region and self._as_row_input(region, staged) for region in (self._x, dy)]
        inputs += [region and self._as_row_input(region, stages_affine) for region in affine]
        target, sum_target = (
            region and self._as_target(region, staged) for region in (result, total)
        )
        rows_per_part = _ROWS_PER_PART if any(gradients) and not by_channel else 1
        partials = [gradient and self._partial_sums(gradient) for gradient in gradients]

        operands = [target, *inputs, *(partial and partial[0] for partial in partials)]
        if addends:
            first, second, *_ = *(self._as_row_input(each, staged) for each in addends), None
            operands += [first, second, sum_target]
        starts = [region and self._starts(region) for region in operands]
        fields |= {
            "rows": loop_nest(coalesce(axes_of(self._outer, starts), by=1)),
            "length": self._length,
            "channels": self._channels,
            "rows_per_part": rows_per_part,
            "part_stride": 0 if by_channel else self._length * real.itemsize,
        }
        if staged:
            dtypes = [DTYPE_CODES[region.dtype if region else real] for region in operands]
            builder.launch(
                f"staged_{kernel}", real, "nnc_cuda_staged_rows", (fields, dtypes), *operands
            )
        else:
            builder.launch("channel_" * by_channel + kernel, real, "nnc_rows", fields, *operands)
        for wanted, written in ((result, target), (total, sum_target)):
            if wanted and written:
                builder.copy(wanted, written)
        for gradient, partial in zip(gradients, partials, strict=True):
            if gradient and partial:
                unbroadcast(builder, gradient, partial)

    def _partial_sums(self, gradient: Region) -> Region:
        """Allocates partial sums of `gradient`, with a new first axis for the parts."""
        if self._channel_axis is None:
            shape = (ceil_div(math.prod(self._outer), _ROWS_PER_PART), *gradient.shape)
        else:
            shape = (1, *map(max, self._outer, gradient.shape))
        return self._builder.scratch(shape, self._real, (0, *(axis + 1 for axis in self._order)))

    def _as_row_input(self, region: Region, staged: bool) -> Region:
        dtype = region.dtype if staged else self._real
        if self._fits(region, dtype):
            return region
        return self._builder.converted(region, dtype, self._order)

    def _as_target(self, region: Region, staged: bool) -> Region:
        dtype = region.dtype if staged else self._real
        if self._fits(region, dtype):
            return region
        return self._builder.scratch(region.shape, dtype, self._order)

    def _starts(self, region: Region) -> Region:
        return region.strided(region.shape_reduced(self._axes), region.strides)

    def _fits(self, region: Region, dtype: DType) -> bool:
        dense = Layout.dense(region.shape, dtype, self._order)
        return region.dtype is dtype and all(
            region.strides[axis] == dense.strides[axis] or region.shape[axis] == 1
            for axis in self._axes
        )

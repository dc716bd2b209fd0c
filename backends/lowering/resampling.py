"""Resizing and pooling regions. Resizing and RoI align have a banded matrix for each axis."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from nnc import cmd
from nnc.backends.axes import ceil_div, even_step
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.geometry.sampling import Sampling, samplings_of
from nnc.commands.geometry.windows import channels_first, channels_last
from nnc.core.dtypes import DType

_BAND_FIELDS = 3  # as in `band`, whose first field is its first column
# Longer sums gather too much rounding error in float32, so they use float64.
_LONGEST_NARROW_SUM = 64


def _bands(
    builder: Primitives, sampling: Sampling, real: DType, transposed: bool = False
) -> tuple[Region, Region]:
    """Computes an axis's banded matrix: the columns that each row covers, and their weights."""
    inputs, outputs, taps = sampling.inputs, len(sampling.outputs), _taps(sampling)
    fields = {
        "inputs": inputs,
        "outputs": outputs,
        "taps": taps,
        "step": sampling.step,
        "shift": sampling.shift,
        "divisor": sampling.divisor,
    }
    if sampling.filter:
        fields |= {**sampling.filter._asdict(), "radius": sampling.filter.radius}
    if sampling.in_float32:
        fields |= {**sampling.in_float32._asdict(), "in_float32": True}
    tables: list[Region] = []
    passes = [("bands_of_outputs", outputs), ("bands_of_inputs", inputs)]
    for kernel, rows in passes if transposed else passes[:1]:
        tables.append(builder.scratch((rows, _BAND_FIELDS), DType.INT64))
        tables.append(builder.scratch((taps, outputs), real))
        builder.for_each(kernel, real, "nnc_axis_sampling", fields, rows, 8 * taps, *tables)
    return tables[-2], tables[-1]


def _taps(sampling: Sampling) -> int:
    """Returns the most inputs that one output reads, plus one in case its position is rounded."""
    return min(math.ceil(2 * sampling.filter.radius) + 1, sampling.inputs) if sampling.filter else 1


def _sampled_part(y: Region, samplings: dict[int, Sampling]) -> Region:
    for axis, sampling in samplings.items():
        y = y.along(axis, sampling.outputs.start, sampling.outputs.start + len(sampling.outputs))
    return y


def _resample_axis(
    builder: Primitives,
    target: Region,
    source: Region,
    axis: int,
    order: Sequence[int],
    matrix: tuple[Region, Region],
) -> None:
    """Multiplies one axis by a banded matrix. Both regions are dense in `order`."""
    rows = target.shape[axis]
    columns = math.prod(target.shape[inner] for inner in order[order.index(axis) + 1 :])
    width = even_step(columns, builder.run_length, 16)
    height = even_step(rows, builder.run_length // width)
    fields = {
        "rows": rows,
        "source_rows": source.shape[axis],
        "columns": columns,
        "patch_rows": height,
        "patch_columns": width,
    }
    patches = target.size // (rows * columns) * ceil_div(rows, height) * ceil_div(columns, width)
    operands = (target, source, *matrix)
    builder.for_each(
        "resample", target.dtype, "nnc_resample", fields, patches, width * height, *operands
    )


def _resample(
    builder: Primitives, y: Region, x: Region, samplings: dict[int, Sampling], transposed: bool
) -> None:
    if not samplings:
        builder.copy(y, x)
        return
    order = max(y, x, key=lambda region: region.size).layout.order
    long = any(
        _taps(sampling)
        > _LONGEST_NARROW_SUM * (sampling.step / sampling.divisor if transposed else 1)
        for sampling in samplings.values()
    )
    real = WIDE if long else compute_dtype(x.dtype)
    # Inner axes vectorise worst, so they are resampled while the image is at its smallest.
    axes = [axis for axis in order if axis in samplings and y.shape[axis] <= x.shape[axis]]
    axes += [axis for axis in reversed(order) if y.shape[axis] > x.shape[axis]]
    source = builder.dense_input(x, real, order)
    with builder.dense_output(y, real, order) as result:
        for axis in axes:
            shape = (*source.shape[:axis], y.shape[axis], *source.shape[axis + 1 :])
            target = result if axis == axes[-1] else builder.scratch(shape, real, order)
            matrix = _bands(builder, samplings[axis], real, transposed)
            _resample_axis(builder, target, source, axis, order, matrix)
            source = target


@lowerings.forward(cmd.upsample)
def _upsample(builder: Primitives, command: cmd.upsample, x: Region, y: Region) -> None:
    samplings = samplings_of(command, x.shape, y.shape)
    if (inside := _sampled_part(y, samplings)).size < y.size:
        builder.fill(y, command.extrapolation)
    if not (y := inside).size:
        return
    if command.blends or not samplings:
        _resample(builder, y, x, samplings, transposed=False)
        return
    # Nearest neighbour: one gather serves all axes, given each source pixel's offset from the
    # corner of its image.
    shape = [size if axis in samplings else 1 for axis, size in enumerate(y.shape)]
    offsets, corner = builder.scratch(shape, DType.INT64, y.layout.order), x
    builder.fill(offsets, 0)
    for axis, sampling in samplings.items():
        bands, _ = _bands(builder, sampling, WIDE)
        picks = bands[(slice(None), 0, *[None] * (y.rank - 1 - axis))]
        builder.map("add", offsets, [offsets, picks], 1, x.strides[axis])
        corner = corner.along(axis, 0, 1)
    builder.emit_gather(y, corner, offsets, rows=0, row_stride=1)


@lowerings.backward(cmd.upsample)
def _upsample_backward(builder: Primitives, command: cmd.upsample, dy: Region, dx: Region) -> None:
    samplings = samplings_of(command, dx.shape, dy.shape)
    if (dy := _sampled_part(dy, samplings)).size:
        _resample(builder, dx, dy, samplings, transposed=True)
    else:
        builder.fill(dx, 0)


def _checked_rois(builder: Primitives, rois: Region, image: Region) -> Region:
    builder.require_range("the batch indices in rois", rois[:, 0], 0, image.shape[0])
    builder.require_range("rois", rois, -sys.float_info.max, math.inf, "be finite")
    return builder.dense_input(rois, WIDE)


class _Rois:
    """The regions of interest of one call.

    The constructor checks them and computes their bilinear weights. `image` and `cells` are
    channels-last views.
    """

    def __init__(
        self,
        builder: Primitives,
        command: cmd.roi_align,
        image: Region,
        cells: Region,
        rois: Region,
    ) -> None:
        self.image, self.cells = (
            region.permute(channels_first(command.layout, 4)).permute(channels_last(4))
            for region in (image, cells)
        )
        self.real = compute_dtype(image.dtype)
        self._builder = builder
        rois = _checked_rois(builder, rois, image)
        self._tables = [rois]
        for axis, corner in ((1, 2), (2, 1)):
            size, count = self.image.shape[axis], rois.shape[0] * self.cells.shape[axis]
            bands = builder.scratch((count, _BAND_FIELDS), DType.INT64)
            weights = builder.scratch((count, size), WIDE)
            fields = {
                "size": size,
                "cells": self.cells.shape[axis],
                "corner": corner,
                "scale": command.spatial_scale,
                "sampling_ratio": command.sampling_ratio,
                "aligned": command.aligned,
            }
            builder.for_each(
                "weigh_roi_cells", WIDE, "nnc_roi_axis", fields, count, 64, bands, weights, rois
            )
            self._tables += [bands, weights]

    def run(self, kernel: str, image: Region, cells: Region, tasks: int) -> None:
        """Emits a kernel with one item for each of `tasks` and each run of channels."""
        (_, height, width, channels), (rois, down, across, _) = image.shape, cells.shape
        if not channels or not tasks:
            return
        run = even_step(channels, self._builder.run_length, 16)
        fields = {
            "rois": rois,
            "height": height,
            "width": width,
            "cells_down": down,
            "cells_across": across,
            "channels": channels,
            "run": run,
        }
        # A cell reads some 16 pixels.
        count, cost = tasks * ceil_div(channels, run), 16 * run * rois * down * across // tasks
        operands = (image, cells, *self._tables)
        self._builder.for_each(kernel, self.real, "nnc_roi_align", fields, count, cost, *operands)


@lowerings.forward(cmd.roi_align)
def _roi_align(
    builder: Primitives, command: cmd.roi_align, x: Region, rois: Region, y: Region
) -> None:
    job = _Rois(builder, command, x, y, rois)
    image = builder.dense_input(job.image, job.real)
    with builder.dense_output(job.cells, job.real) as cells:
        job.run("pool_rois", image, cells, math.prod(cells.shape[:3]))


@lowerings.backward(cmd.roi_align)
def _roi_align_backward(
    builder: Primitives, command: cmd.roi_align, dy: Region, rois: Region, dx: Region, drois: None
) -> None:
    job = _Rois(builder, command, dx, dy, rois)
    cells = builder.dense_input(job.cells, job.real)
    with builder.dense_output(job.image, job.real) as image:
        builder.fill(image, 0)
        job.run("spread_rois", image, cells, math.prod(image.shape[:2]))


def _pick_maxima(
    builder: Primitives,
    command: cmd.roi_pool,
    x: Region,
    rois: Region,
    cells: Region,
    weights: Region | None = None,
) -> None:
    """Writes each cell's maximum. With `weights`, it lists the pixels that give them instead."""
    fields = {
        **dict(zip(("channels", "height", "width"), x.shape[1:], strict=True)),
        "cells_down": cells.shape[2],
        "cells_across": cells.shape[3],
        "scale": command.spatial_scale,
        "sampling_ratio": command.sampling_ratio or 0,
        "interpolates": command.sampling_ratio is not None,
        "aligned": command.aligned,
        "lists_winners": weights is not None,
    }
    real = compute_dtype(x.dtype)
    operands = builder.dense_input(x, real), cells, _checked_rois(builder, rois, x), weights
    builder.for_each("pick_roi_maxima", real, "nnc_roi_pool", fields, cells.size, 64, *operands)


@lowerings.forward(cmd.roi_pool)
def _roi_pool(
    builder: Primitives, command: cmd.roi_pool, x: Region, rois: Region, y: Region
) -> None:
    with builder.dense_output(y, compute_dtype(x.dtype)) as cells:
        _pick_maxima(builder, command, x, rois, cells)


@lowerings.backward(cmd.roi_pool)
def _roi_pool_backward(
    builder: Primitives,
    command: cmd.roi_pool,
    dy: Region,
    x: Region,
    rois: Region,
    dx: Region,
    drois: None,
) -> None:
    winners, weights = (builder.scratch(dy.shape, dtype) for dtype in (DType.INT64, WIDE))
    _pick_maxima(builder, command, x, rois, winners, weights)
    if not dy.size:
        builder.fill(dx, 0)
        return
    # The first row collects the gradients of the cells that take no pixel.
    sums, flat = builder.scratch((1 + dx.size,), dx.dtype), (dy.size,)
    builder.emit_scatter(
        sums, builder.reshaped(dy, flat), winners.reshape(flat), weights.reshape(flat)
    )
    builder.copy(dx, sums[1:].reshape(dx.shape))

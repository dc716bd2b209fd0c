"""Resampling, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.ranges import within
from nnc.commands.geometry.sampling import Filter, Sampling, samplings_of
from nnc.commands.geometry.windows import channels_first
from nnc.core.dtypes import Array
from nnc.core.errors import BoundsError


class _Taps(NamedTuple):
    """A sparse matrix in coordinate form: each source, times its weight, is added to its target."""

    targets: Array
    sources: Array
    weights: Array

    @staticmethod
    def at(targets: Array, positions: Array, size: int, share: float = 1) -> _Taps:
        """Builds linear interpolation between the two inputs around each position."""
        fraction, whole = np.modf(np.clip(positions, 0, size - 1))
        below, between = whole.astype(np.int64), fraction > 0
        return _Taps(
            np.append(targets, targets[between]),
            np.append(below, below[between] + 1),
            np.append(1 - fraction, fraction[between]) * share,
        )

    def transposed(self) -> _Taps:
        return _Taps(self.sources, self.targets, self.weights)

    def apply(self, x: Array, axis: int, size: int) -> Array:
        terms = np.moveaxis(x, axis, -1)[..., self.sources] * self.weights
        total = np.zeros((*terms.shape[:-1], size))
        np.add.at(total.T, self.targets, terms.T)
        return np.moveaxis(total, -1, axis)


def _weights(taps: Filter, distances: Array) -> Array:
    d, a = abs(distances) * taps.squeeze, taps.cubic_a
    if not taps.is_cubic:
        return np.asarray(1 - d)
    near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d - 1) * (d - 2) ** 2
    return np.asarray(np.where(d <= 1, near, far))


def _taps(sampling: Sampling) -> _Taps:
    outputs, last, taps = np.array(sampling.outputs, int), sampling.inputs - 1, sampling.filter
    positions = (np.arange(outputs.size) * sampling.step + sampling.shift) / sampling.divisor
    if rounding := sampling.in_float32:
        positions = positions.astype(np.float32).astype(float) + rounding.offset
        positions = np.ceil(positions) if rounding.rounds_up else positions
    if not taps:
        return _Taps.at(outputs, np.floor(positions), sampling.inputs)
    reach = math.ceil(taps.radius)
    sources = np.floor(positions).astype(int)[:, None] + np.arange(-reach, reach + 1)
    distances = sources - positions[:, None]
    is_read = abs(distances) < taps.radius
    if taps.excludes_outside:  # an output with no tap inside keeps reading the edge
        is_inside = is_read & (sources >= 0) & (sources <= last)
        is_read = np.where(is_inside.any(1, keepdims=True), is_inside, is_read)
    weights = np.where(is_read, _weights(taps, distances), 0)
    weights /= weights.sum(1, keepdims=True)
    return _Taps(outputs[is_read.nonzero()[0]], sources[is_read].clip(0, last), weights[is_read])


@forward(cmd.upsample)
def _upsample(command: cmd.upsample, x: Array, y: Array) -> None:
    inside = [slice(None)] * y.ndim
    for axis, sampling in samplings_of(command, x.shape, y.shape).items():
        x = _taps(sampling).apply(x, axis, y.shape[axis])
        inside[axis] = slice(sampling.outputs.start, sampling.outputs.stop)
    y[...] = command.extrapolation
    y[*inside] = x[*inside]


@backward(cmd.upsample)
def _upsample_backward(command: cmd.upsample, dy: Array, dx: Array) -> None:
    for axis, sampling in samplings_of(command, dx.shape, dy.shape).items():
        dy = _taps(sampling).transposed().apply(dy, axis, sampling.inputs)
    dx[...] = dy


def _cell_taps(command: cmd.roi_align, low: float, high: float, cells: int, size: int) -> _Taps:
    low, high = low * command.spatial_scale, high * command.spatial_scale
    extent = (high - low if command.aligned else max(high - low, 1)) / cells
    starts = low - command.aligned / 2 + np.arange(cells) * extent
    samples = command.sampling_ratio or np.maximum(np.ceil(extent), 1)
    step = extent / samples
    # A very large cell has about one sample for each pixel, so only those near the image are
    # generated.
    vast = not command.sampling_ratio and not samples <= 2 * size + 5
    cell, sample = np.indices((cells, 2 * size + 5 if vast else int(samples))).reshape(2, -1)
    if vast:
        sample = sample + np.maximum(np.floor((-1 - starts[cell]) / step - 0.5), 0)
    positions = starts[cell] + (sample + 0.5) * step
    inside = (positions >= -1) & (positions <= size) & (sample < samples)
    return _Taps.at(cell[inside], positions[inside], size, 1 / samples)


def _regions(
    command: cmd.roi_align, rois: Array, x: Array, y: Array
) -> Iterator[tuple[Array, Array, _Taps, _Taps]]:
    """Yields each roi's image and cells, channels first, and the taps of its height and width."""
    within("the batch indices in rois", rois[:, 0], 0, len(x))
    for value in rois[~np.isfinite(rois)]:
        raise BoundsError(f"rois must be finite, found {value}")
    x, y = (array.transpose(channels_first(command.layout, 4)) for array in (x, y))
    for (batch, left, top, right, bottom), cells in zip(rois, y, strict=True):
        down = _cell_taps(command, top, bottom, y.shape[2], x.shape[2])
        across = _cell_taps(command, left, right, y.shape[3], x.shape[3])
        yield x[int(batch)], cells, down, across


@forward(cmd.roi_align)
def _roi_align(command: cmd.roi_align, x: Array, rois: Array, y: Array) -> None:
    for image, cells, down, across in _regions(command, rois, x, y):
        cells[...] = across.apply(down.apply(image, 1, cells.shape[1]), 2, cells.shape[2])


@backward(cmd.roi_align)
def _roi_align_backward(
    command: cmd.roi_align, dy: Array, rois: Array, dx: Array, drois: None
) -> None:
    dx[...] = 0
    for image, cells, down, across in _regions(command, rois, dx, dy):
        rows = across.transposed().apply(cells, 2, image.shape[2])
        image[...] += down.transposed().apply(rows, 1, image.shape[1])

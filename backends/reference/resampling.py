"""Resampling, one axis at a time."""

from __future__ import annotations

import itertools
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


def _cell_samples(
    command: cmd.roi_align | cmd.roi_pool, low: float, high: float, cells: int, size: int
) -> tuple[Array, Array, float]:
    """Returns the cell and the position of each sample inside the image, and a cell's samples."""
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
    return cell[inside], positions[inside], samples


def _cell_taps(command: cmd.roi_align, low: float, high: float, cells: int, size: int) -> _Taps:
    cell, positions, samples = _cell_samples(command, low, high, cells, size)
    return _Taps.at(cell, positions, size, 1 / samples)


def _check_rois(rois: Array, x: Array) -> None:
    within("the batch indices in rois", rois[:, 0], 0, len(x))
    for value in rois[~np.isfinite(rois)]:
        raise BoundsError(f"rois must be finite, found {value}")


def _regions(
    command: cmd.roi_align, rois: Array, x: Array, y: Array
) -> Iterator[tuple[Array, Array, _Taps, _Taps]]:
    """Yields each roi's image and cells, channels first, and the taps of its height and width."""
    _check_rois(rois, x)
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


def _candidates(
    command: cmd.roi_pool, low: float, high: float, cells: int, size: int
) -> Iterator[tuple[Array, Array]]:
    """Yields each cell's pixels on one axis, and their weights. A weight of 0 stands for a 0."""
    if command.sampling_ratio is None:
        ends = np.array([low * command.spatial_scale, high * command.spatial_scale], np.float32)
        first, last = np.trunc(ends + np.copysign(0.5, ends, dtype=float)).astype(np.float32)
        edges = np.arange(cells + 1, dtype=np.float32) * (np.maximum(last - first + 1, 1) / cells)
        every = np.arange(size)
        for start, end in itertools.pairwise(edges):
            pixels = every[(every >= first + np.floor(start)) & (every < first + np.ceil(end))]
            yield pixels, np.ones(len(pixels))
        return
    owners, positions, samples = _cell_samples(command, low, high, cells, size)
    for cell in range(cells):
        fraction, whole = np.modf(positions[owners == cell].clip(0, size - 1))
        pixels = np.column_stack([whole, whole + 1]).clip(0, size - 1).astype(int).ravel()
        weights = np.column_stack([1 - fraction, fraction]).ravel()
        outside = (0, int(len(whole) < samples))
        yield np.pad(pixels, outside), np.pad(weights, outside)


def _maxima(
    command: cmd.roi_pool, x: Array, rois: Array, y: Array
) -> Iterator[tuple[tuple[Array | int, ...], tuple[Array | int, ...], Array]]:
    """Yields an index of cells in `y`, that of the pixels of `x` that they take, and weights."""
    _check_rois(rois, x)
    channels = np.arange(x.shape[1])
    for roi, (batch, left, top, right, bottom) in enumerate(rois):
        down = enumerate(_candidates(command, top, bottom, y.shape[2], x.shape[2]))
        across = enumerate(_candidates(command, left, right, y.shape[3], x.shape[3]))
        for (i, (rows, high)), (j, (columns, wide)) in itertools.product(down, across):
            if (weights := np.outer(high, wide).ravel()).size:
                pixels = x[int(batch)][:, rows[:, None], columns].reshape(-1, weights.size)
                best = np.where(weights != 0, weights * pixels, 0).argmax(1)
                row, column = np.divmod(best, len(columns))
                source = int(batch), channels, rows[row], columns[column]
                yield (roi, channels, i, j), source, weights[best]


@forward(cmd.roi_pool)
def _roi_pool(command: cmd.roi_pool, x: Array, rois: Array, y: Array) -> None:
    y[...] = 0
    for cells, pixels, weights in _maxima(command, x, rois, y):
        y[cells] = np.where(weights != 0, weights * x[pixels], 0)


@backward(cmd.roi_pool)
def _roi_pool_backward(
    command: cmd.roi_pool, dy: Array, x: Array, rois: Array, dx: Array, drois: None
) -> None:
    dx[...] = 0
    for cells, pixels, weights in _maxima(command, x, rois, dy):
        dx[pixels] += np.where(weights != 0, weights * dy[cells], 0)

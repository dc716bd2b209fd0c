"""Sampling at the points of a grid, one tap at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.core.dtypes import Array

_CUBIC_A = -0.75


class _Tap(NamedTuple):
    """For each point, a pixel of one axis, or -1 for zeros. `slope` is its weight's derivative."""

    pixel: Array
    weight: Array
    slope: Array


def _positions(command: cmd.grid_sample, coordinates: Array, size: int) -> Array:
    if not command.normalized:
        return coordinates
    shifted = (coordinates.astype(np.float32) if command.mode == "nearest" else coordinates) + 1
    if command.align_corners:
        return np.asarray(shifted / 2 * (size - 1), float)
    return np.asarray(((shifted * size).astype(float) - 1) / 2)


def _weigh(mode: str, d: Array) -> tuple[Array, Array]:
    """Returns the filter and its derivative at the distance `d`."""
    a = _CUBIC_A
    if mode == "cubic":
        near = (a + 2) * d**3 - (a + 3) * d**2 + 1, 3 * (a + 2) * d**2 - 2 * (a + 3) * d
        far = a * (d - 1) * (d - 2) ** 2, a * (d - 2) * (3 * d - 4)
        weight, slope = np.where(d <= 1, near, far)
        return weight, slope
    return (1 - d, 0 * d - 1) if mode == "linear" else (0 * d + 1, 0 * d)


def _axis_taps(command: cmd.grid_sample, coordinates: Array, size: int) -> Iterator[_Tap]:
    positions, pixels = _positions(command, coordinates, size), np.arange(size)
    cycle = np.append(pixels, pixels[-2:0:-1] if command.align_corners else pixels[::-1])
    if command.padding == "reflection":
        positions = np.fmod(positions, max(len(cycle), 2))
    else:
        positions = positions.clip(-size - 4, size + 4)
    whole = np.nan_to_num(np.rint(positions) if command.mode == "nearest" else np.floor(positions))
    stretch = (size - command.align_corners) / 2 if command.normalized else 1
    for offset in np.arange(command.taps) - (command.taps - 1) // 2:
        index = whole.astype(int) + offset
        pixel = cycle[index % len(cycle)] if command.padding == "reflection" else index
        pixel = pixel.clip(0, size - 1)
        if command.padding == "zeros":
            pixel = np.where((pixel == index) | np.isnan(positions), pixel, -1)
        weight, slope = _weigh(command.mode, abs(index - positions))
        yield _Tap(pixel, weight, slope * (stretch if offset <= 0 else -stretch))


def _taps(
    command: cmd.grid_sample, x: Array, grid: Array
) -> Iterator[tuple[tuple[Array, ...], Array, tuple[_Tap, ...]]]:
    """Yields an index into a channels-last `x`, where that is inside, and each axis's tap."""
    axes = [_axis_taps(command, grid[..., -1 - a], size) for a, size in enumerate(x.shape[2:])]
    batch = np.arange(len(x)).reshape(-1, *[1] * (grid.ndim - 2))
    for taps in itertools.product(*axes):
        is_inside = np.all([tap.pixel >= 0 for tap in taps], axis=0)
        yield (batch, *(tap.pixel for tap in taps)), is_inside[..., None], taps


@forward(cmd.grid_sample)
def _grid_sample(command: cmd.grid_sample, x: Array, grid: Array, y: Array) -> None:
    image, samples = np.moveaxis(x, 1, -1), np.moveaxis(y, 1, -1)
    samples[...] = 0
    for index, is_inside, taps in _taps(command, x, grid):
        weight = np.prod([tap.weight for tap in taps], axis=0)[..., None]
        samples += np.where(is_inside, weight * image[index], 0)


@backward(cmd.grid_sample)
def _grid_sample_backward(
    command: cmd.grid_sample,
    dy: Array,
    x: Array,
    grid: Array,
    dx: Array | None,
    dgrid: Array | None,
) -> None:
    image, dy = np.moveaxis(x, 1, -1), np.moveaxis(dy, 1, -1)
    dimage, slopes = np.zeros_like(image), np.zeros((grid.shape[-1], *dy.shape))
    for index, is_inside, taps in _taps(command, x, grid):
        weights = [tap.weight[..., None] for tap in taps]
        np.add.at(dimage, index, np.where(is_inside, math.prod(weights) * dy, 0))
        for axis, tap in enumerate(taps):
            slope = math.prod([*weights[:axis], tap.slope[..., None], *weights[axis + 1 :]])
            slopes[-1 - axis] += np.where(is_inside, slope * image[index], 0)
    if dx is not None:
        dx[...] = np.moveaxis(dimage, -1, 1)
    if dgrid is not None:
        dgrid[...] = np.moveaxis((slopes * dy).sum(-1), 0, -1)

"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.windows import PaddedImage, nchw, taps_between
from nnc.commands.geometry.windows import Slide
from nnc.core.dtypes import Array


def _cells(padded: PaddedImage) -> Array:
    """Returns the elements of every window, less some of the padding, as [N, C, *windows, tap]."""
    return np.stack([padded[tap] for tap in padded.taps_on_image()], axis=-1)


@forward(cmd.max_pool)
def _max_pool(command: cmd.max_pool, x: Array, y: Array) -> None:
    slides = command.slides(x.shape)
    x, y = nchw(command.layout, x), nchw(command.layout, y)
    y[...] = _cells(PaddedImage(x, slides, y.shape[2:], border=-np.inf)).max(-1)


@forward(cmd.argmax_pool)
def _argmax_pool(command: cmd.argmax_pool, x: Array, y: Array) -> None:
    slides = command.slides(x.shape)
    x, y = nchw(command.layout, x), nchw(command.layout, y)
    numbers = np.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:])
    places = _cells(PaddedImage(numbers, slides, y.shape[2:], border=-1))
    cells = _cells(PaddedImage(x, slides, y.shape[2:], border=-np.inf))
    wins = (places >= 0) & ((cells == cells.max(-1, keepdims=True)) | np.isnan(cells))
    y[...] = np.take_along_axis(places, wins.argmax(-1, keepdims=True), -1)[..., 0]


@backward(cmd.max_pool)
def _max_pool_backward(command: cmd.max_pool, dy: Array, x: Array, y: Array, dx: Array) -> None:
    slides = command.slides(x.shape)
    dy, x, y, dx = (nchw(command.layout, array) for array in (dy, x, y, dx))
    values, inside, gradient = (
        PaddedImage(image, slides, y.shape[2:])
        for image in (x, np.ones_like(x, bool), np.zeros_like(x))
    )
    unclaimed = np.ones_like(y, bool)
    for tap in values.taps_on_image():
        wins = unclaimed & inside[tap] & ((values[tap] == y) | np.isnan(values[tap]))
        gradient.add(tap, np.where(wins, dy, 0))
        unclaimed &= ~wins
    dx[...] = gradient.image


@forward(cmd.average_pool)
def _average_pool(command: cmd.average_pool, x: Array, y: Array) -> None:
    slides = command.slides(x.shape)
    x, y = nchw(command.layout, x), nchw(command.layout, y)
    y[...] = _cells(PaddedImage(x, slides, y.shape[2:])).sum(-1) / _divisors(command, slides, x, y)


@backward(cmd.average_pool)
def _average_pool_backward(command: cmd.average_pool, dy: Array, dx: Array) -> None:
    slides = command.slides(dx.shape)
    dy, dx = nchw(command.layout, dy), nchw(command.layout, dx)
    gradient = PaddedImage(np.zeros_like(dx), slides, dy.shape[2:])
    shares = dy / _divisors(command, slides, dx, dy)
    for tap in gradient.taps_on_image():
        gradient.add(tap, shares)
    dx[...] = gradient.image


def _divisors(command: cmd.average_pool, slides: Sequence[Slide], x: Array, y: Array) -> Array:
    """Returns the number of elements in each window that count towards its mean."""
    counts = np.ones(())
    for slide, size, windows in zip(slides, x.shape[2:], y.shape[2:], strict=True):
        low, high = (-slide.before, size + slide.after) if command.count_include_pad else (0, size)
        lengths = [len(taps_between(slide, window, low, high)) for window in range(windows)]
        counts = counts[..., None] * lengths
    return counts

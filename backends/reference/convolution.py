"""Convolutions.

A convolution relates an image, a filter and one value for each window, all in [N, C, *spatial]
order. Each of the three can be computed from the other two, which gives the forward and both
gradients. A transposed convolution is the same with the roles of the image and the windows swapped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.sums import total
from nnc.backends.reference.common.windows import PaddedImage, nchw
from nnc.commands.geometry.windows import Slide
from nnc.core.dtypes import Array

Convolution: TypeAlias = cmd.convolution | cmd.convolution_transpose


def _cell(w: Array, tap: tuple[int, ...]) -> Array:
    return np.asarray(np.moveaxis(w, (0, 1), (-2, -1))[tap])


class _Products(NamedTuple):
    slides: Sequence[Slide]
    groups: int

    def gather(self, image: Array, w: Array, windows: Array) -> None:
        """Writes `windows`, by applying the filter at each position of the image."""
        padded = PaddedImage(image, self.slides, windows.shape[2:])
        windows[...] = 0
        for tap in padded.taps():
            windows += (self._matrices(w, tap) @ self._grouped(padded[tap])).reshape(windows.shape)

    def scatter(self, image: Array, w: Array, windows: Array) -> None:
        """Writes `image`, by adding each window's value times the filter to its pixels."""
        padded = PaddedImage(np.zeros_like(image), self.slides, windows.shape[2:])
        for tap in padded.taps():
            cells = self._matrices(w, tap).mT @ self._grouped(windows)
            padded.add(tap, cells.reshape(*image.shape[:2], *windows.shape[2:]))
        image[...] = padded.image

    def correlate(self, image: Array, w: Array, windows: Array) -> None:
        """Writes `w`: each window's value times its pixels, summed over windows and samples."""
        padded = PaddedImage(image, self.slides, windows.shape[2:])
        for tap in padded.taps():
            per_sample = self._grouped(windows) @ self._grouped(padded[tap]).mT
            _cell(w, tap)[...] = total(per_sample, [0]).reshape(w.shape[:2])

    def _grouped(self, image: Array) -> Array:
        """Reshapes an image to [N, group, channel in the group, position]."""
        batch, channels, *spatial = image.shape
        return image.reshape(batch, self.groups, channels // self.groups, math.prod(spatial))

    def _matrices(self, w: Array, tap: tuple[int, ...]) -> Array:
        """Returns one tap of the filter as [group, window channel, image channel]."""
        return _cell(w, tap).reshape(self.groups, len(w) // self.groups, w.shape[1])


@forward(cmd.convolution, cmd.convolution_transpose)
def convolve(command: Convolution, x: Array, w: Array, bias: Array | None, y: Array) -> None:
    products = _Products(command.slides(x.shape, w.shape), command.groups)
    x, w, y = (nchw(command.layout, array) for array in (x, w, y))
    if isinstance(command, cmd.convolution):
        products.gather(x, w, y)
    else:
        products.scatter(y, w, x)
    if bias is not None:
        np.moveaxis(y, 1, -1)[...] += bias


@backward(cmd.convolution, cmd.convolution_transpose)
def _convolution_backward(
    command: Convolution,
    dy: Array,
    x: Array,
    w: Array,
    dx: Array | None,
    dw: Array | None,
    dbias: Array | None,
) -> None:
    products = _Products(command.slides(x.shape, w.shape), command.groups)
    dy, x, w = (nchw(command.layout, array) for array in (dy, x, w))
    transposed = isinstance(command, cmd.convolution_transpose)
    if dx is not None and transposed:
        products.gather(dy, w, nchw(command.layout, dx))
    elif dx is not None:
        products.scatter(nchw(command.layout, dx), w, dy)
    if dw is not None:
        image, windows = (dy, x) if transposed else (x, dy)
        products.correlate(image, nchw(command.layout, dw), windows)
    if dbias is not None:
        dbias[...] = total(dy, [0, *range(2, dy.ndim)]).ravel()

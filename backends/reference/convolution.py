"""Convolutions.

Three products, all in [N, C, *spatial] order, relate an image, a filter and one value per window.
A transposed convolution is the same three with the image and the windows in each other's place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.sums import total
from nnc.backends.reference.common.windows import Canvas, nchw
from nnc.commands.geometry.windows import Slide
from nnc.core.dtypes import Array

Convolution: TypeAlias = cmd.convolution | cmd.convolution_transpose


def _cell(w: Array, tap: tuple[int, ...]) -> Array:
    return np.asarray(np.moveaxis(w, (0, 1), (-2, -1))[tap])


class _Products(NamedTuple):
    slides: Sequence[Slide]
    groups: int

    def gather(self, image: Array, w: Array, windows: Array) -> None:
        """Write `windows`: the filter applied at each place of the image."""
        canvas = Canvas(image, self.slides, windows.shape[2:])
        windows[...] = 0
        for tap in canvas.taps():
            windows += (self._matrices(w, tap) @ self._grouped(canvas[tap])).reshape(windows.shape)

    def scatter(self, image: Array, w: Array, windows: Array) -> None:
        """Write `image`: each window's value, spread over its cells by the filter."""
        canvas = Canvas(np.zeros_like(image), self.slides, windows.shape[2:])
        for tap in canvas.taps():
            cells = self._matrices(w, tap).mT @ self._grouped(windows)
            canvas.add(tap, cells.reshape(*image.shape[:2], *windows.shape[2:]))
        image[...] = canvas.image

    def correlate(self, image: Array, w: Array, windows: Array) -> None:
        """Write `w`: each window's value times its cells, summed over windows and samples."""
        canvas = Canvas(image, self.slides, windows.shape[2:])
        for tap in canvas.taps():
            per_sample = self._grouped(windows) @ self._grouped(canvas[tap]).mT
            _cell(w, tap)[...] = total(per_sample, [0]).reshape(w.shape[:2])

    def _grouped(self, image: Array) -> Array:
        """[N, group, channel in the group, place]."""
        batch, channels, *spatial = image.shape
        return image.reshape(batch, self.groups, channels // self.groups, math.prod(spatial))

    def _matrices(self, w: Array, tap: tuple[int, ...]) -> Array:
        """One cell of the filter: [group, channel of the windows, channel of the image]."""
        return _cell(w, tap).reshape(self.groups, len(w) // self.groups, w.shape[1])


@forward(cmd.convolution, cmd.convolution_transpose)
def _convolution(command: Convolution, x: Array, w: Array, bias: Array | None, y: Array) -> None:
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

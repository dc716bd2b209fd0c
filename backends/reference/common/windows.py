"""Sliding windows, as one strided slice of an image for each cell of the kernel."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from nnc.commands.geometry.windows import Slide, channels_first
from nnc.core.dtypes import Array


def nchw(layout: str, image: Array) -> Array:
    """Views an image, or a filter, as [N, C, *spatial]."""
    return image.transpose(channels_first(layout, image.ndim))


def taps_between(slide: Slide, window: int, low: int, high: int) -> range:
    """Returns the taps of one window whose positions lie from `low` up to `high`."""
    first = window * slide.stride - slide.before
    places = range(first, first + slide.kernel * slide.dilation, slide.dilation)
    return range(bisect_left(places, low), bisect_left(places, high))


class PaddedImage:
    """An image [N, C, *spatial] padded with `border`, under so many `windows` on each axis."""

    def __init__(
        self, image: Array, slides: Sequence[Slide], windows: Sequence[int], border: float = 0
    ) -> None:
        self.image, self._slides, self._windows, self._border = image, slides, windows, border

    def taps(self) -> Iterator[tuple[int, ...]]:
        """Yields the taps of the kernel, in row-major order."""
        return np.ndindex(*(slide.kernel for slide in self._slides))

    def taps_on_image(self) -> Iterator[tuple[int, ...]]:
        """Yields the first tap, and those that lie on the image in some window.

        A pool's kernel may be far larger than its image, and its other taps see only padding.
        """
        axes = zip(self._slides, self._windows, self.image.shape[2:], strict=True)
        return itertools.product(
            *(
                sorted({0}.union(*(taps_between(slide, at, 0, size) for at in range(count))))
                for slide, count, size in axes
            )
        )

    def __getitem__(self, tap: tuple[int, ...]) -> Array:
        """Returns the pixel that each window has at one tap, as [N, C, *windows]."""
        cells = np.full((*self.image.shape[:2], *self._windows), self._border, self.image.dtype)
        windows, pixels = self._overlap(tap)
        cells[:, :, *windows] = self.image[:, :, *pixels]
        return cells

    def add(self, tap: tuple[int, ...], values: Array) -> None:
        """Adds each window's value to the pixel that it has at one tap, unless that is padding."""
        windows, pixels = self._overlap(tap)
        self.image[:, :, *pixels] += values[:, :, *windows]

    def _overlap(self, tap: tuple[int, ...]) -> tuple[list[slice], list[slice]]:
        """Returns the windows whose tap lies inside the image, and the pixels that it lies on."""
        windows, pixels = [], []
        axes = zip(self._slides, tap, self._windows, self.image.shape[2:], strict=True)
        for slide, cell, count, size in axes:
            first = cell * slide.dilation - slide.before
            places = range(first, first + count * slide.stride, slide.stride)
            windows.append(slice(bisect_left(places, 0), bisect_left(places, size)))
            inside = places[windows[-1]]
            pixels.append(slice(inside.start, inside.stop, inside.step))
        return windows, pixels

"""Runs a command on random views of larger buffers, with canaries to catch stray accesses."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from nnc.core.dtypes import Array
from nnc.testing.arrays import generator, is_float, poison
from nnc.testing.sample_call import SampleCall, Target, read

STYLES = ("dense", "permuted", "sliced", "scattered")
# Finite, since adding to a NaN would leave it as it was.
CANARY = 77
# More than the widest vector, in the narrowest dtype.
MARGIN = 70


def random_strides(array: Array, style: str, rng: Generator) -> list[int]:
    """Returns random strides for a view of `array`. A broadcast axis keeps stride 0."""
    permuted, gapped = style in ("permuted", "scattered"), style in ("sliced", "scattered")
    strides, span = [0] * array.ndim, 1
    for axis in rng.permutation(array.ndim) if permuted else reversed(range(array.ndim)):
        if array.strides[axis] == 0 and array.size:
            continue
        step = (1, 1, 1, -1, -1, 2, -2)[rng.integers(7)] if style == "scattered" else 1
        strides[axis] = span * step
        span = span * abs(step) * max(array.shape[axis], 1) + gapped * int(rng.integers(4))
    return strides


class GuardedTensor:
    """Holds a copy of `array` in `tensor`, a random view of a buffer full of canaries."""

    def __init__(
        self, array: Array, target: Target, style: str, rng: Generator, written: bool = False
    ) -> None:
        self._shape, self._strides = array.shape, random_strides(array, style, rng)
        spans = [max(n - 1, 0) * step for n, step in zip(array.shape, self._strides, strict=True)]
        misalignment = int(rng.integers(16))
        self._offset = MARGIN + misalignment - sum(span for span in spans if span < 0)
        size = self._offset + sum(span for span in spans if span > 0) + MARGIN
        # A stray read of NaN spoils the result, which gives it away.
        canary = np.nan if is_float(array) and not written else CANARY
        self._initial = np.full(size, canary, array.dtype)
        self._view(self._initial)[...] = array
        self._buffer = target.tensor(self._initial)
        self.tensor = self._buffer.view(array.shape, self._offset, self._strides)

    def assert_untouched(self) -> None:
        if read(self._buffer).tobytes() != self._initial.tobytes():
            raise AssertionError("an operand was changed")

    def result(self) -> Array:
        """Checks that nothing outside the view has changed, and returns the view's values."""
        buffer = read(self._buffer).copy()
        values = self._view(buffer).copy()
        self._view(buffer)[...] = self._view(self._initial)
        if buffer.tobytes() != self._initial.tobytes():
            raise AssertionError("something outside a view was written")
        return values

    def _view(self, buffer: Array) -> Array:
        strides = [stride * buffer.itemsize for stride in self._strides]
        return np.ndarray(
            self._shape, buffer.dtype, buffer, self._offset * buffer.itemsize, strides
        )


def run_on_views(sample: SampleCall, target: Target, *styles: str) -> list[Array | None]:
    """Runs the sample with each operand laid out in one of `styles`, and returns the outputs."""
    rng = generator(sample.title, styles)

    def guarded(array: Array, written: bool) -> GuardedTensor:
        return GuardedTensor(array, target, styles[rng.integers(len(styles))], rng, written)

    inputs = [None if array is None else guarded(array, False) for array in sample.inputs]
    outputs = [spec and guarded(poison(spec), True) for spec in sample.outputs]
    strides = [operand and operand.tensor.strides for operand in inputs + outputs]
    with sample.noting_failures(f"with strides {strides}"):
        views = ([x.tensor if x else None for x in side] for side in (inputs, outputs))
        target.execute(sample.command, *views)
        for operand in filter(None, inputs):
            operand.assert_untouched()
        return [None if operand is None else operand.result() for operand in outputs]


def check_on_views(sample: SampleCall, target: Target, *styles: str) -> None:
    results = run_on_views(sample, target, *styles)
    with sample.noting_failures(f"on {' or '.join(styles)} views"):
        sample.check(results)

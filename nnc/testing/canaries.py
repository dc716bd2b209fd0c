"""Runs a command on random views of larger buffers, with canaries to catch stray accesses."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnc.core.dtypes import Array
from nnc.core.tensor import Tensor
from nnc.testing.arrays import generator, is_float, poison
from nnc.testing.sample_call import SampleCall, Target, read

STYLES = ("dense", "permuted", "sliced", "scattered")
# Finite, since adding to a NaN would leave it as it was.
CANARY = 77
# More than the widest vector, in the narrowest dtype.
MARGIN = 70


def random_strides(array: Array, style: str, rng: np.random.Generator) -> list[int]:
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
    """Holds a copy of `array` in `tensor`, a view of a buffer that is otherwise `canary`."""

    def __init__(
        self,
        array: Array,
        target: Target,
        strides: Sequence[int],
        canary: float,
        misalignment: int = 0,
    ) -> None:
        spans = [max(n - 1, 0) * stride for n, stride in zip(array.shape, strides, strict=True)]
        self._offset = MARGIN + misalignment - sum(span for span in spans if span < 0)
        self._shape, self._strides = array.shape, strides
        size = self._offset + sum(span for span in spans if span > 0) + MARGIN
        self._initial = np.full(size, canary, array.dtype)
        self._view(self._initial)[...] = array
        self._buffer = target.tensor(self._initial)
        self.tensor = self._buffer.view(array.shape, self._offset, strides)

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


def place(
    array: Array | None,
    target: Target,
    style: str,
    rng: np.random.Generator,
    *,
    written: bool = False,
) -> GuardedTensor | None:
    if array is None:
        return None
    canary = np.nan if is_float(array) and not written else CANARY
    strides = random_strides(array, style, rng)
    return GuardedTensor(array, target, strides, canary, int(rng.integers(16)))


def tensors(operands: Sequence[GuardedTensor | None]) -> list[Tensor | None]:
    return [None if operand is None else operand.tensor for operand in operands]


def run_on_views(sample: SampleCall, target: Target, *styles: str) -> list[Array | None]:
    """Runs the sample with each operand laid out in one of `styles`, and returns the outputs."""
    rng = generator(sample.title, styles)

    def guarded(array: Array | None, written: bool) -> GuardedTensor | None:
        return place(array, target, styles[rng.integers(len(styles))], rng, written=written)

    inputs = [guarded(array, False) for array in sample.inputs]
    outputs = [guarded(spec and poison(spec), True) for spec in sample.outputs]
    strides = [operand and operand.tensor.strides for operand in inputs + outputs]
    with sample.noting_failures(f"with strides {strides}"):
        target.execute(sample.command, tensors(inputs), tensors(outputs))
        for operand in filter(None, inputs):
            operand.assert_untouched()
        return [None if operand is None else operand.result() for operand in outputs]


def check_on_views(sample: SampleCall, target: Target, *styles: str) -> None:
    results = run_on_views(sample, target, *styles)
    with sample.noting_failures(f"on {' or '.join(styles)} views"):
        sample.check(results)

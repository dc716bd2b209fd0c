"""A batch of sequences, which may have different lengths."""

from __future__ import annotations

from nnc.backends.lowering.primitives import Epilogue, Primitives, compute_dtype
from nnc.backends.region import Region


def multiply(builder: Primitives, c: Region, a: Region, b: Region, *addends: Region) -> None:
    """`c = a @ b + addends`, for a matrix `b`."""
    epilogue = Epilogue(addends).viewed(c.shape, lambda addend: addend[..., None])
    columns = b.permute((1, 0))[(None,) * (a.rank - 1)]
    builder.contract(c[..., None], a[..., None, :], columns, epilogue)


def sum_outer_products(builder: Primitives, c: Region, a: Region, b: Region) -> None:
    """`c = Σ aᵀ·b` over all steps and sequences."""
    builder.contract(c[None, None], a[..., None], b[..., None, :])


def split(x: Region, count: int) -> list[Region]:
    """Equal parts of the last axis."""
    size = x.shape[-1] // count
    return [x[..., part * size : (part + 1) * size] for part in range(count)]


class Sequences:
    """The constructor emits the check that lengths lie between `shortest` and the time axis's."""

    def __init__(
        self,
        builder: Primitives,
        batch_first: bool,
        x: Region,
        lengths: Region | None,
        shortest: int,
    ) -> None:
        self.builder, self._batch_first = builder, batch_first
        self.real = compute_dtype(x.dtype)
        self.steps, self.batch, _ = self.time_first(x).shape
        self.lengths = lengths if lengths and lengths.size else None
        if self.lengths:
            builder.require_range("lengths", self.lengths, shortest, self.steps + 1)

    def time_first(self, x: Region) -> Region:
        return x.permute((1, 0, 2)) if self._batch_first else x

    def scratch(self, features: int) -> Region:
        return self.builder.scratch((self.steps, self.batch, features), self.real)


class Padding:
    """Masks the steps past the sequences' ends. The constructor emits the mask, if there is one."""

    def __init__(self, sequences: Sequences) -> None:
        self._sequences, self._builder = sequences, sequences.builder
        self._steps_left: Region | None = None
        if sequences.lengths:
            times = self._builder.arange(sequences.steps, sequences.real)[:, None, None]
            self._steps_left = sequences.scratch(1)
            self._builder.map("add", self._steps_left, [sequences.lengths[:, None], times], 1, -1)
            self._zero = self._builder.filled((), sequences.real, 0)

    def advance(self, time: int, state: Region, new: Region) -> None:
        """Sets `state` to `new`, except in the sequences that have ended by `time`."""
        if self._steps_left:
            self._builder.map("unless_ended", state, [self._steps_left[time], new, state])
        else:
            self._builder.copy(state, new)

    def trim(self, y: Region, x: Region) -> None:
        """Copies whole sequences, with zeros past their ends."""
        if self._steps_left:
            self._builder.map("unless_ended", y, [self._steps_left, x, self._zero])
        else:
            self._builder.copy(y, x)

    def trimmed(self, x: Region) -> Region:
        y = self._sequences.scratch(x.shape[-1])
        self.trim(y, x)
        return y

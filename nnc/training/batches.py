"""Arrays of samples, cut into batches that are read one at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np
from numpy.random import RandomState

from nnc.commands.framework import rules
from nnc.core.creation import as_tensor
from nnc.core.dtypes import Array
from nnc.core.errors import Error, GraphError, ParameterError, ShapeError, brief, suggestion
from nnc.core.shapes import Spec
from nnc.formats.data.casting import checked_cast


@dataclasses.dataclass(frozen=True)
class Batches:
    arrays: Mapping[str, Array]
    inputs: Mapping[str, Spec]
    rows: Array
    """Which samples, in which order."""
    size: int
    smallest: int = 1
    """A last batch of fewer samples joins the one before it."""

    @classmethod
    def of(cls, data: object, inputs: Mapping[str, Spec], size: int) -> Self:
        """All of `data`, which holds each input's samples along the first axis of an array."""
        if not isinstance(data, Mapping):
            raise GraphError(f"expected a mapping from input names to arrays, found {brief(data)}")
        arrays = {name: _samples(data, name) for name in inputs}
        counts = {name: len(array) for name, array in arrays.items()}
        if len(set(counts.values())) > 1 or 0 in counts.values():
            raise ShapeError(f"expected as many samples of each input, and some, found {counts}")
        return cls(arrays, inputs, np.arange(max(counts.values())), size)

    def __len__(self) -> int:
        full, rest = divmod(len(self.rows), self.size)
        return max(full + (rest >= self.smallest), 1)

    def rows_of(self, batch: int) -> Array:
        stop = None if batch == len(self) - 1 else (batch + 1) * self.size
        return self.rows[batch * self.size : stop]

    def share_of(self, batch: int, rank: int, ranks: int) -> Array:
        """A rank's part of a batch. Rather than fall below `smallest`, some parts are empty."""
        rows = self.rows_of(batch)
        parts = np.array_split(rows, max(min(ranks, len(rows) // self.smallest), 1))
        return parts[rank] if rank < len(parts) else rows[:0]

    def read(self, rows: Array) -> dict[str, Array]:
        """These samples, in the dtypes of the inputs."""
        batch = {}
        for name, array in self.arrays.items():
            try:
                batch[name] = checked_cast(
                    np.ascontiguousarray(array[rows]), self.inputs[name].dtype
                )
            except Error as error:
                raise error.within(f"input {name!r}") from None
        return batch

    def shuffled(self, random: RandomState) -> Self:
        return dataclasses.replace(self, rows=random.permutation(self.rows))

    def split(self, share: float, random: RandomState) -> tuple[Self, Self]:
        """The samples that remain, and a random share of them."""
        if not 0 < share < 1:
            raise ParameterError(f"expected a share between 0 and 1, found {share:g}")
        held = round(share * len(self.rows))
        if not 0 < held < len(self.rows):
            raise ShapeError(f"a share of {share} is {held} of the {len(self.rows)} samples")
        out, kept = map(np.sort, np.split(random.permutation(self.rows), [held]))
        return dataclasses.replace(self, rows=kept), dataclasses.replace(self, rows=out)

    def check(self) -> None:
        """Refuse batches that the inputs cannot take."""
        sizes = {len(self.rows_of(batch)) for batch in (0, len(self) - 1)}
        for name, sample in self.read(self.rows[:1]).items():
            spec = self.inputs[name]
            if spec.shape and isinstance(spec.shape[0], int) and sizes != {spec.shape[0]}:
                raise ShapeError(
                    f"input {name!r} takes batches of {spec.shape[0]} only, but there are some of "
                    f"{max(sizes - {spec.shape[0]})}: give its first size a name, such as 'batch'"
                )
            found = Spec((max(sizes), *sample.shape[1:]), spec.dtype)
            rules.require_shape(f"a batch of {name!r}", found, spec.shape)


def _samples(data: Mapping[str, object], name: str) -> Array:
    if name not in data:
        raise GraphError(f"there is no array for input {name!r}{suggestion(name, map(str, data))}")
    value = data[name]
    array = value if isinstance(value, np.ndarray) else as_tensor(value).to("cpu").numpy()
    if array.ndim == 0:
        raise ShapeError(f"expected samples of {name!r} along a first axis, found one number")
    return array

"""Cuts a data set into mini-batches, read one at a time so that it may be memory-mapped."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np
from numpy.random import RandomState

from nnc.commands.framework import rules
from nnc.core.creation import as_tensor
from nnc.core.dtypes import Array
from nnc.core.errors import GraphError, ParameterError, ShapeError, brief, error_context, suggestion
from nnc.core.shapes import Spec
from nnc.formats.data.casting import checked_cast


@dataclasses.dataclass(frozen=True)
class Batches:
    arrays: Mapping[str, Array]
    inputs: Mapping[str, Spec]
    rows: Array
    """The indices of the samples, in the order in which they are visited."""
    size: int
    min_size: int = 1
    """A last batch with fewer samples than this is merged into the one before it."""

    @classmethod
    def of(cls, data: object, inputs: Mapping[str, Spec], size: int) -> Self:
        """Batches all of `data`: an array for each input, with samples on its first axis."""
        if not isinstance(data, Mapping):
            raise GraphError(f"expected a mapping from input names to arrays, found {brief(data)}")
        arrays = {name: _samples(data, name) for name in inputs}
        counts = {name: len(array) for name, array in arrays.items()}
        if len(set(counts.values())) > 1 or 0 in counts.values():
            raise ShapeError(f"expected as many samples of each input, and some, found {counts}")
        return cls(arrays, inputs, np.arange(max(counts.values())), size)

    def __len__(self) -> int:
        full, rest = divmod(len(self.rows), self.size)
        return max(full + (rest >= self.min_size), 1)

    def rows_of(self, batch: int) -> Array:
        stop = None if batch == len(self) - 1 else (batch + 1) * self.size
        return self.rows[batch * self.size : stop]

    def shard_of(self, batch: int, rank: int, ranks: int) -> Array:
        """Returns one rank's rows. Some ranks get none if the shards would be below `min_size`."""
        rows = self.rows_of(batch)
        parts = np.array_split(rows, max(min(ranks, len(rows) // self.min_size), 1))
        return parts[rank] if rank < len(parts) else rows[:0]

    def read(self, rows: Array) -> dict[str, Array]:
        """Reads these samples, and casts them to the dtypes of the inputs."""
        batch = {}
        for name, array in self.arrays.items():
            samples = np.ascontiguousarray(array[rows])
            with error_context(f"input {name!r}"):
                batch[name] = checked_cast(samples, self.inputs[name].dtype)
        return batch

    def shuffled(self, random: RandomState) -> Self:
        return dataclasses.replace(self, rows=random.permutation(self.rows))

    def split(self, share: float, random: RandomState) -> tuple[Self, Self]:
        """Holds out a random share of the samples. Returns the rest, and then that share."""
        if not 0 < share < 1:
            raise ParameterError(f"expected a share between 0 and 1, found {share:g}")
        held = round(share * len(self.rows))
        if not 0 < held < len(self.rows):
            raise ShapeError(f"a share of {share} is {held} of the {len(self.rows)} samples")
        out, kept = map(np.sort, np.split(random.permutation(self.rows), [held]))
        return dataclasses.replace(self, rows=kept), dataclasses.replace(self, rows=out)

    def check(self) -> None:
        """Raises an error unless the batches fit the shapes and dtypes of the inputs."""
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

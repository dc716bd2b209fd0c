"""Cuts a data set into mini-batches, read one at a time so that it may be larger than memory."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.random import RandomState

from nnc.commands.framework import rules
from nnc.core.creation import as_tensor
from nnc.core.dtypes import Array
from nnc.core.errors import GraphError, ParameterError, ShapeError, brief, error_context, suggestion
from nnc.core.shapes import Spec
from nnc.formats.data.casting import checked_cast
from nnc.formats.data.picture_folders import Pictures
from nnc.ir.initializers import random_stream
from nnc.ir.preprocessing import Augmentation
from nnc.training.sources import Batch, Collator, Feed, Stream, as_array, fields_of, is_indexable

Column: TypeAlias = Array | Pictures | list[Any]


@dataclasses.dataclass(frozen=True)
class Batches:
    """The batches of data whose samples can be read in any order."""

    data: Any
    """A column for each input by name, or the user's indexable source."""
    collator: Collator
    rows: Array
    """The indices of the samples, in the order in which they are visited."""
    size: int
    is_batched: bool = False
    """True if each row of the source is a whole batch already."""
    min_size: int = 1
    """A last batch with fewer samples than this is merged into the one before it."""
    shuffle: bool = False
    seed: int = 0
    augmentation: Augmentation | None = None

    @property
    def count(self) -> int:
        if self.is_batched:
            return len(self.rows)
        full, rest = divmod(len(self.rows), self.size)
        return max(full + (rest >= self.min_size), 1)

    @property
    def columns(self) -> Mapping[str, Column]:
        return self.data if isinstance(self.data, Mapping) else {}

    def epoch(self, number: int, is_training: bool) -> Iterator[Batch]:
        rows = self.rows
        if is_training and hasattr(self.data, "set_epoch"):
            self.data.set_epoch(number)
        if is_training and self.shuffle:
            rows = random_stream(f"epoch {number}", self.seed).permutation(rows)
        for index in range(self.count):
            if self.is_batched:
                yield self.collator.whole(self.collator.arrays(self.data[int(rows[index])]))
            else:
                chosen = rows[self._span(index)]
                yield Batch(
                    len(chosen), functools.partial(self._read_part, chosen, number * is_training)
                )

    def skip_epoch(self, number: int) -> None:
        """Does nothing, as the order of an epoch follows from the seed and its number."""

    def read(self, rows: Array, epoch: int = 0) -> Feed:
        """Reads these samples in the dtypes of the inputs. With an `epoch`, it augments them."""
        if not self.columns:
            return self.collator.stacked(
                [self.collator.arrays(self.data[i]) for i in rows.tolist()]
            )
        batch = {}
        for name, column in self.columns.items():
            with error_context(f"input {name!r}"):
                batch[name] = self._read_column(name, column, rows, epoch)
        return batch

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
        if self.is_batched:
            return
        sizes = {len(self.rows[self._span(batch)]) for batch in (0, self.count - 1)}
        for name, sample in self.read(self.rows[:1]).items():
            spec = self.collator.inputs[name]
            if spec.shape and isinstance(spec.shape[0], int) and sizes != {spec.shape[0]}:
                raise ShapeError(
                    f"input {name!r} takes batches of {spec.shape[0]} only, but there are some of "
                    f"{max(sizes - {spec.shape[0]})}: give its first size a name, such as 'batch'"
                )
            found = Spec((max(sizes), *sample.shape[1:]), spec.dtype)
            rules.require_shape(f"a batch of {name!r}", found, spec.shape)

    def _span(self, batch: int) -> slice:
        return slice(
            batch * self.size, None if batch == self.count - 1 else (batch + 1) * self.size
        )

    def _read_part(self, rows: Array, epoch: int, part: slice) -> Feed:
        if len(own := rows[part]):
            return self.read(own, epoch)
        return {name: array[:0] for name, array in self.read(rows[:1]).items()}

    def _read_column(self, name: str, column: Column, rows: Array, epoch: int) -> Array:
        spec = self.collator.inputs[name]
        if isinstance(column, Pictures):
            if not (epoch and self.augmentation):
                return column.read(rows)
            # Each picture has a stream of its own, so that the number of ranks does not matter.
            streams = [
                random_stream(f"epoch {epoch} row {row}", self.seed) for row in rows.tolist()
            ]
            return column.read(rows, self.augmentation, streams)
        if isinstance(column, list):
            one = dataclasses.replace(self.collator, inputs={name: spec})
            return one.stacked([one.arrays({name: column[row]}) for row in rows])[name]
        return checked_cast(np.ascontiguousarray(column[rows]), spec.dtype)


def batches_of(data: Any, collator: Collator, size: int) -> Batches | Stream:
    """Batches all of `data`: columns with samples on their first axis, or a source of items."""
    if is_columns(data):
        given = fields_of(data, list(collator.inputs))
        columns = {name: _column(given, name) for name in collator.inputs}
        counts = {name: len(column) for name, column in columns.items()}
        if len(set(counts.values())) > 1 or 0 in counts.values():
            raise ShapeError(f"expected as many samples of each input, and some, found {counts}")
        return Batches(columns, collator, np.arange(max(counts.values())), size)
    if is_indexable(data):
        if not len(data):
            raise ShapeError("it has no samples")
        is_batched = collator.is_batch(collator.arrays(data[0]))
        return Batches(data, collator, np.arange(len(data)), size, is_batched)
    if isinstance(data, Iterable) or callable(data):
        return Stream(data, collator, size)
    raise GraphError(
        f"expected a mapping from input names to arrays, or a data source, found {brief(data)}"
    )


def is_columns(data: object) -> bool:
    """Tells the arrays of all samples from a source that has an item for each."""
    if isinstance(data, tuple):
        return not any(isinstance(entry, Mapping | tuple) for entry in data)
    return isinstance(data, Mapping) or hasattr(data, "__dlpack__")


def _column(data: Mapping[str, object], name: str) -> Column:
    if name not in data:
        raise GraphError(f"there is no array for input {name!r}{suggestion(name, map(str, data))}")
    if isinstance(value := data[name], Pictures | list):
        return value
    array = as_array(value) if hasattr(value, "__array__") else as_tensor(value).to("cpu").numpy()
    if array.ndim == 0:
        raise ShapeError(f"expected samples of {name!r} along a first axis, found one number")
    return array

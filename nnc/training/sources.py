"""Data that the user's own code yields: an indexable or iterable source of samples or of batches.

An item is a mapping from input names to arrays, a tuple in the order of the inputs, or one array.
It is a batch if its arrays have as many axes as their inputs, and a sample if they have one less.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from nnc.core.dtypes import Array
from nnc.core.errors import DTypeError, GraphError, ShapeError, brief, error_context, suggestion
from nnc.core.shapes import Spec, format_shape
from nnc.core.tensor import Tensor
from nnc.formats.data.casting import checked_cast

T = TypeVar("T")
Feed: TypeAlias = dict[str, Array]


class Batch(NamedTuple):
    """A batch that has not been read yet, since a resumed run or another rank may not need it."""

    size: int
    read: Callable[[slice], Feed]

    def shard(self, rank: int, ranks: int, min_size: int) -> slice:
        """One rank's samples. Some ranks get none if the shards would be below `min_size`."""
        parts = max(min(ranks, self.size // min_size), 1)
        each, rest = divmod(self.size, parts)
        start, stop = (each * r + min(r, rest) for r in (rank, rank + 1))
        return slice(start, stop) if rank < parts else slice(0, 0)


@dataclasses.dataclass(frozen=True)
class Collator:
    """Turns a source's items into the arrays of a graph's inputs."""

    inputs: Mapping[str, Spec]
    padding: Mapping[str, float]

    def arrays(self, item: object) -> Feed:
        """Copies an item's arrays, since a source may reuse its buffers for the next one."""
        fields = fields_of(item, list(self.inputs))
        for name in self.inputs:
            if name not in fields:
                known = suggestion(name, map(str, fields))
                raise GraphError(f"an item of the data has no array for input {name!r}{known}")
        arrays = {}
        for name, spec in self.inputs.items():
            with error_context(f"input {name!r}"):
                arrays[name] = np.array(checked_cast(as_array(fields[name]), spec.dtype))
        return arrays

    def is_batch(self, arrays: Feed) -> bool:
        missing = {self.inputs[name].rank - array.ndim for name, array in arrays.items()}
        if missing not in ({0}, {1}):
            found = ", ".join(f"{name} {format_shape(x.shape)}" for name, x in arrays.items())
            wanted = ", ".join(f"{name} {format_shape(x.shape)}" for name, x in self.inputs.items())
            raise ShapeError(f"an item with {found} is neither a sample nor a batch of {wanted}")
        return missing == {0}

    def stacked(self, samples: Sequence[Feed]) -> Feed:
        """Stacks samples, and pads the shorter ones at the end of each axis."""
        if any(map(self.is_batch, samples)):
            raise ShapeError("the data mixes samples and batches")
        batch = {}
        for name, spec in self.inputs.items():
            arrays = [sample[name] for sample in samples]
            if len(found := {array.shape for array in arrays}) == 1:
                batch[name] = np.stack(arrays)
                continue
            if name not in self.padding:
                raise ShapeError(
                    f"samples of {name!r} have the shapes {format_shape(min(found))} and "
                    f"{format_shape(max(found))}: state a filler, as in padding={{{name!r}: 0}}"
                )
            filler = checked_cast(np.array(self.padding[name]), spec.dtype)
            batch[name] = np.full((len(arrays), *np.max(list(found), axis=0)), filler)
            for row, array in zip(batch[name], arrays, strict=True):
                row[tuple(map(slice, array.shape))] = array
        return batch

    def whole(self, arrays: Feed) -> Batch:
        """The batch that holds `arrays`. Inputs that have another first size go to every rank."""
        if not self.is_batch(arrays):
            raise ShapeError("the data mixes samples and batches")
        firsts = {name: spec.shape[0] for name, spec in self.inputs.items() if spec.shape}
        lead = next((name for name in firsts if firsts[name] == "batch"), next(iter(firsts), None))
        sizes = {
            name: len(arrays[name]) for name in firsts if lead and firsts[name] == firsts[lead]
        }
        if len(set(sizes.values())) > 1 or 0 in sizes.values():
            raise ShapeError(f"expected as many samples of each input, and some, found {sizes}")
        return Batch(
            max(sizes.values(), default=1),
            lambda part: {name: x[part] if name in sizes else x for name, x in arrays.items()},
        )


@dataclasses.dataclass(frozen=True)
class Stream:
    """The batches of an iterable, or of a function that returns one for each epoch."""

    source: Any
    collator: Collator
    size: int
    min_size: int = 1
    count = None
    """The number of batches in an epoch is not known beforehand."""

    def epoch(self, number: int, is_training: bool) -> Iterator[Batch]:
        items = map(self.collator.arrays, items_of(self.source, number))
        if (first := next(items, None)) is None:
            raise ShapeError(f"the data gave nothing for epoch {number}")
        feeds: Iterator[Feed] = itertools.chain([first], items)
        if not self.collator.is_batch(first):
            feeds = map(self.collator.stacked, self._groups(feeds))
        return map(self.collator.whole, feeds)

    def skip_epoch(self, number: int) -> None:
        """Reads an epoch for nothing, if the source can only come to the next one in that way."""
        if not (takes_epoch(self.source) or hasattr(self.source, "set_epoch")):
            deque(items_of(self.source, number), maxlen=0)

    def _groups(self, samples: Iterator[Feed]) -> Iterator[list[Feed]]:
        group: list[Feed] = []
        for sample in samples:
            group.append(sample)
            if len(group) == self.size + self.min_size:
                yield group[: self.size]
                del group[: self.size]
        yield group


def is_indexable(source: Any) -> bool:
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        return False
    try:
        return not len(source) or source[0] is not None
    except NotImplementedError:  # PyTorch's IterableDataset inherits a method that only raises this
        return False


def takes_epoch(source: Any) -> bool:
    return not isinstance(source, Iterable) and bool(inspect.signature(source).parameters)


def items_of(source: Any, epoch: int) -> Iterator[Any]:
    if hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
    if not isinstance(source, Iterable):
        source = source(epoch) if takes_epoch(source) else source()
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise GraphError(
            f"the data's function must return an iterable of items, found {brief(source)}"
        )
    return iter(source)


def fields_of(item: object, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        return item
    # With one input, a list is that input's numbers unless it holds a single array.
    is_listed = isinstance(item, list) and (
        len(names) > 1 or all(hasattr(x, "shape") for x in item)
    )
    parts = item if isinstance(item, tuple) or (is_listed and isinstance(item, list)) else [item]
    if len(parts) != len(names):
        raise GraphError(f"expected an array for each of {list(names)}, found {len(parts)}")
    return dict(zip(names, parts, strict=True))


def as_array(value: Any) -> Array:
    if isinstance(value, Tensor):
        return value.to("cpu").numpy()
    try:
        array: Array = np.asanyarray(value)
    except ValueError:
        raise ShapeError(f"its rows must be equally long, found {brief(value)}") from None
    if array.dtype.kind in "OSU":
        raise DTypeError(f"expected numbers, found {brief(value)}")
    return array


def prefetched(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """Has a thread keep `depth` items ready. An error comes when its item would have."""
    if not depth:
        yield from items
        return
    pool = ThreadPoolExecutor(1, "nnc-prefetch")

    def fetch() -> Future[list[T]]:
        return pool.submit(lambda: list(itertools.islice(items, 1)))

    try:
        ahead = deque(fetch() for _ in range(depth))
        while found := ahead.popleft().result():
            ahead.append(fetch())
            yield found[0]
    finally:
        pool.shutdown(cancel_futures=True)

"""Finds the recorded value that a tensor holds, by its storage.

A recorder notes the value of each whole storage. A view is recognised by its layout when a command
reads it. So taking a view costs nothing, and a write through one view shows in all the others.
"""

from __future__ import annotations

import functools
import weakref
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from nnc.commands.indexing import scatter_elements
from nnc.core.creation import tensor as new_tensor
from nnc.core.layout import Layout
from nnc.core.storage import Alias, Storage
from nnc.core.tensor import Tensor

V = TypeVar("V")
# The storage, its value, and that value's row-major layout.
Region: TypeAlias = tuple["weakref.ref[Storage]", V, Layout]

OVERWRITE = scatter_elements(axis=0)
"""Stands for a write to a part of a storage. It takes the `positions` of that part."""


class Regions(Generic[V]):
    """A table from storages to values, which keeps no storage alive."""

    def __init__(self) -> None:
        # Keys that are weak references would collide, since dead storages' addresses are reused.
        self._table: dict[int, Region[V]] = {}

    def find(self, storage: Storage) -> Region[V] | None:
        region = self._table.get(id(storage))
        if region is not None and region[0]() is storage:
            return region
        return self.find(storage.owner) if type(storage) is Alias else None

    def bind(self, storage: Storage, value: V, layout: Layout) -> None:
        self._table[id(storage)] = weakref.ref(storage), value, layout

    def forget(self, storage: Storage) -> None:
        self._table.pop(id(storage), None)


def is_whole(tensor: Tensor) -> bool:
    """Whether `tensor` is all of its storage, in row-major order."""
    return _dense_bytes(tensor.layout) == tensor.storage.nbytes


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor's storage: the tensor itself if possible, and otherwise a vector."""
    if is_whole(tensor):
        return tensor
    storage, dtype = tensor.storage, tensor.dtype
    layout = Layout.dense((storage.nbytes // dtype.itemsize,), dtype)
    return Tensor(storage, layout, 0, tensor.writable)


def in_root(tensor: Tensor) -> Tensor:
    """The same view, of the storage that the tensor's own may be an alias of."""
    if (root := tensor.storage.root) is tensor.storage:
        return tensor
    offset = (tensor.address - root.address) // tensor.dtype.itemsize
    return Tensor(root, tensor.layout, offset, tensor.writable)


def positions(tensor: Tensor) -> Tensor:
    """The offsets of a tensor's elements in its storage, as a vector on its device."""
    offsets = np.array(tensor.offset, np.int64)
    for size, stride in zip(tensor.shape, tensor.strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(size, dtype=np.int64) * stride)
    return new_tensor(np.ravel(offsets), device=tensor.device)


@functools.lru_cache(maxsize=4096)
def _dense_bytes(layout: Layout) -> int | None:
    return layout.nbytes if layout.is_contiguous else None

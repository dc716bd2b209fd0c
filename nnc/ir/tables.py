"""The read-only tables through which users see parameters, constants and state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from nnc.core.errors import GraphError, brief, suggestion
from nnc.core.tensor import Tensor


class TensorsByName(Mapping[str, Tensor]):
    """A live view of `entries`, in which `read` turns an entry into its tensor on each look-up."""

    def __init__(self, entries: Mapping[str, Any], read: Callable[[Any], Tensor]) -> None:
        self._entries, self._read = entries, read

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._entries:
            raise _UnknownNameError(f"unknown name {brief(name)}{suggestion(name, self._entries)}")
        return self._read(self._entries[name])

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class _UnknownNameError(GraphError, KeyError):
    __str__ = GraphError.__str__

"""The arrays of an open file, whatever its format."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from nnc.core.creation import as_tensor
from nnc.core.dtypes import Array
from nnc.core.tensor import Tensor
from nnc.formats.files import attempt
from nnc.ir.quantized import Quantized


@dataclasses.dataclass(eq=False)
class Archive(Mapping[str, Array]):
    """The arrays of an open file, by name. Each lookup reads the array again, into new memory."""

    path: Path
    names: Collection[str]
    read: Callable[[str], Array | Tensor | Quantized]
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    aliases: Collection[str] = ()
    """Further names that `read` knows, which are not listed."""

    def __getitem__(self, name: str) -> Array:
        value = self._read(name)
        return value.numpy() if isinstance(value, Tensor) else value

    def tensor(self, name: str) -> Tensor:
        """Reads an array as a tensor, which for bfloat16 spares the slow import of ml_dtypes."""
        return as_tensor(self._read(name))

    def stored(self, name: str) -> Tensor | Quantized:
        """Like `tensor`, but does not decode a quantised one."""
        value = self._read_stored(name)
        return value if isinstance(value, Quantized) else as_tensor(value)

    def _read(self, name: str) -> Array | Tensor:
        value = self._read_stored(name)
        return value.decoded() if isinstance(value, Quantized) else value

    def _read_stored(self, name: str) -> Array | Tensor | Quantized:
        if name not in self:
            raise KeyError(name)
        with attempt(f"read {name!r}", self.path):
            return self.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.names or name in self.aliases

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

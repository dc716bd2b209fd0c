"""Checks what a run is given against the inputs that its graph declares."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from nnc.commands import rules
from nnc.core.creation import as_tensor, tensor
from nnc.core.errors import Error, GraphError, ShapeError, brief, suggestion
from nnc.core.layout import Layout
from nnc.core.tensor import Tensor
from nnc.graph.symbols import Symbol

# Tuples, with the usual type first, since small runs spend much of their time here.
_MAPPINGS, _PLAIN = (dict, Mapping), (list, tuple, float, int)


def input_tensors(
    inputs: object, declared: dict[str, Symbol], required: Sequence[str]
) -> dict[Symbol, Tensor]:
    """`inputs` in the order of their declarations. Those that no output needs may be missing."""
    if not isinstance(inputs, _MAPPINGS):
        raise GraphError(f"expected a mapping from input names to tensors, found {brief(inputs)}")
    if inputs.keys() != declared.keys():
        for name in inputs:
            if name not in declared:
                raise GraphError(f"unknown input {brief(name)}{suggestion(name, declared)}")
        for name in required:
            if name not in inputs:
                raise GraphError(f"input {name!r} is missing: expected {declared[name].spec}")
    tensors = {}
    for name, symbol in declared.items():
        if name in inputs:
            value = inputs[name]
            tensors[symbol] = value if type(value) is Tensor else _converted(symbol, value)
    return tensors


def _converted(symbol: Symbol, value: object) -> Tensor:
    try:
        return tensor(value, symbol.dtype) if isinstance(value, _PLAIN) else as_tensor(value)
    except Error as error:
        raise error.within(f"input {symbol.name!r}") from None


class InputSizes(Mapping[str, int]):
    """Checks the inputs, and reads the named dimensions off them."""

    def __init__(self, inputs: Iterable[Symbol], layouts: Mapping[Symbol, Layout]) -> None:
        self._origins = {str(n): s for s in inputs for n in s.shape if not isinstance(n, int)}
        self._found: dict[str, int] = {}
        for symbol, layout in layouts.items():
            rules.require_spec(f"input {symbol.name!r}", layout.spec, symbol.spec)
            for declared, size in zip(symbol.shape, layout.shape, strict=True):
                if not isinstance(declared, int):
                    self._note(str(declared), size, symbol)

    def _note(self, name: str, size: int, symbol: Symbol) -> None:
        if name not in self._found:
            self._found[name], self._origins[name] = size, symbol
        elif self._found[name] != size:
            raise ShapeError(
                f"dimension {name!r} is {self._found[name]} in input "
                f"{self._origins[name].name!r}, but {size} in input {symbol.name!r}"
            )

    def __getitem__(self, name: str) -> int:
        if name not in self._found:
            origin = self._origins[name].name
            raise ShapeError(
                f"input {origin!r} is missing, which gives dimension {name!r} its size"
            )
        return self._found[name]

    def __contains__(self, name: object) -> bool:
        return name in self._origins

    def __iter__(self) -> Iterator[str]:
        return iter(self._origins)

    def __len__(self) -> int:
        return len(self._origins)

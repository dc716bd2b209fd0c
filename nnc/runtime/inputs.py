"""Checks the tensors that a run is given against the inputs that its function declares."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from nnc.commands.framework import rules
from nnc.core.creation import as_tensor, tensor
from nnc.core.errors import Error, GraphError, ShapeError, brief, suggestion
from nnc.core.layout import Layout
from nnc.core.tensor import Tensor
from nnc.ir.values import Value

# `isinstance` is fastest on a tuple with the usual type first, which matters to small runs.
_MAPPINGS, _PLAIN = (dict, Mapping), (list, tuple, float, int)


class Signature:
    def __init__(self, declared: Mapping[str, Value], required: Iterable[Value]) -> None:
        self._declared = dict(declared)
        self._required = [value.name for value in required]

    def bind(self, inputs: object) -> dict[Value, Tensor]:
        """Returns the tensors in declaration order. Inputs that nothing reads may be left out."""
        declared = self._declared
        if not isinstance(inputs, _MAPPINGS):
            raise GraphError(
                f"expected a mapping from input names to tensors, found {brief(inputs)}"
            )
        if inputs.keys() != declared.keys():
            for name in inputs:
                if name not in declared:
                    raise GraphError(f"unknown input {brief(name)}{suggestion(name, declared)}")
            for name in self._required:
                if name not in inputs:
                    raise GraphError(f"input {name!r} is missing: expected {declared[name].spec}")
        tensors = {}
        for name, value in declared.items():
            if name in inputs:
                given = inputs[name]
                tensors[value] = given if type(given) is Tensor else _converted(value, given)
        return tensors


def _converted(value: Value, given: object) -> Tensor:
    try:
        return tensor(given, value.dtype) if isinstance(given, _PLAIN) else as_tensor(given)
    except Error as error:
        raise error.within(f"input {value.name!r}") from None


class InputSizes(Mapping[str, int]):
    """The sizes of the named dimensions, taken from inputs whose shapes it also checks."""

    def __init__(self, inputs: Iterable[Value], layouts: Mapping[Value, Layout]) -> None:
        self._origins = {str(n): s for s in inputs for n in s.shape if not isinstance(n, int)}
        self._found: dict[str, int] = {}
        for value, layout in layouts.items():
            rules.require_spec(f"input {value.name!r}", layout.spec, value.spec)
            for declared, size in zip(value.shape, layout.shape, strict=True):
                if not isinstance(declared, int):
                    self._note(str(declared), size, value)

    def _note(self, name: str, size: int, value: Value) -> None:
        if name not in self._found:
            self._found[name], self._origins[name] = size, value
        elif self._found[name] != size:
            raise ShapeError(
                f"dimension {name!r} is {self._found[name]} in input "
                f"{self._origins[name].name!r}, but {size} in input {value.name!r}"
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

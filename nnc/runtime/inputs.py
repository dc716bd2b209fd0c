"""Checks the tensors that a run is given against the inputs that its function declares."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NoReturn

from nnc.commands.framework import rules
from nnc.core.creation import as_tensor, tensor
from nnc.core.errors import Error, GraphError, ShapeError, brief, suggestion
from nnc.core.layout import Layout
from nnc.core.shapes import Spec
from nnc.core.tensor import Tensor
from nnc.ir.values import Kind, Value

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


class InputSizes(dict[str, int]):
    """The sizes of the named dimensions, taken from arguments whose shapes it also checks."""

    def __init__(self, origins: Mapping[str, Value], layouts: Mapping[Value, Layout]) -> None:
        """`origins` has a value that names each dimension."""
        self._origins = dict(origins)
        # The many tensors of a KV cache are all alike, and one check serves for them.
        distinct: dict[tuple[Spec, Layout], Value] = {}
        for value, layout in layouts.items():
            distinct.setdefault((value.spec, layout), value)
        for (spec, layout), value in distinct.items():
            rules.require_spec(_title(value), layout.spec, spec)
            for declared, size in zip(spec.shape, layout.shape, strict=True):
                if not isinstance(declared, int):
                    self._note(str(declared), size, value)

    @property
    def of_inputs(self) -> dict[str, int]:
        """The sizes that inputs have given, without those that only states have."""
        return {name: size for name, size in self.items() if self._origins[name].kind is Kind.INPUT}

    def _note(self, name: str, size: int, value: Value) -> None:
        if name not in self:
            self[name], self._origins[name] = size, value
        elif self[name] != size:
            hint = "; reset the session to start with other sizes" * (value.kind is Kind.STATE)
            raise ShapeError(
                f"dimension {name!r} is {self[name]} in {_title(self._origins[name])}, "
                f"but {size} in {_title(value)}{hint}"
            )

    def __missing__(self, name: str) -> NoReturn:
        if name not in self._origins:
            raise ShapeError(f"dimension {name!r} has a size only inside a branch or a loop")
        origin = _title(self._origins[name])
        raise ShapeError(f"{origin} is missing, which gives dimension {name!r} its size")


def _title(value: Value) -> str:
    return f"{'state' if value.kind is Kind.STATE else 'input'} {value.name!r}"

"""Guards: what a trace has assumed, and a later call must find unchanged to use that trace."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from nnc.core import dims, recording
from nnc.core.dims import Dim
from nnc.core.errors import GraphError
from nnc.core.tensor import Tensor, raw_array
from nnc.nn.module import Module

Relation = Callable[[Any, Any], bool]
_STATE_OF_PARAMETER = operator.attrgetter("variable", "variable.trainable", "storage.device")


class SizeGuards:
    """Answers questions about named sizes from one call's sizes, and remembers the answers."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes = sizes
        self._answers: dict[tuple[Relation, Any, Any], bool] = {}

    def decide(self, relation: Relation, size: Any, other: Any) -> bool:
        self._require_known(size, other)
        answer = self._answers[relation, size, other] = _holds(relation, size, other, self._sizes)
        return answer

    def value_of(self, size: Dim) -> Any:
        self._require_known(size)
        value = dims.evaluate(size, self._sizes)
        self.decide(operator.eq, size, value)
        return value

    def hold(self, sizes: Mapping[str, int]) -> bool:
        return all(_holds(*asked, sizes) == answer for asked, answer in self._answers.items())

    def _require_known(self, *sizes: Any) -> None:
        for name in sorted(dims.names(sizes) - self._sizes.keys()):
            raise GraphError(
                f"the size {name} depends on the values of tensors, so a compiled function can "
                "compute with it and return it, but Python cannot read it or branch on it"
            )


def _holds(relation: Relation, size: Any, other: Any, sizes: Mapping[str, int]) -> bool:
    return bool(relation(dims.substitute(size, sizes), dims.substitute(other, sizes)))


class StateGuards:
    """The Python objects around a function, as they were when it was traced."""

    def __init__(self) -> None:
        self._modules: dict[int, Any] = {}
        self._parameters: dict[int, Any] = {}
        self._observed: list[tuple[Callable[[], list[Any]], list[Any]]] = []
        self._contents: list[tuple[Tensor, bytes]] = []

    def watch_module(self, module: Any) -> None:
        """Guards the mode and the other attributes of a module, and of all below it."""
        if id(module) not in self._modules:
            self._modules |= {id(each): each for each in module.modules()}
            self._parameters |= {id(each): each for each in module.state_dict().values()}

    def watch_parameter(self, parameter: Any) -> None:
        self._parameters[id(parameter)] = parameter

    def watch_contents(self, tensor: Tensor) -> None:
        """Guards the elements of a tensor that the function has turned into Python numbers."""
        self._contents.append((tensor, _bytes_of(tensor)))

    def close(self, function: Callable[..., Any]) -> None:
        """Takes the snapshots. That comes last, since the function may have set attributes."""
        for module in self._modules.values():
            module.training = module.training  # until it is first set, this is a class attribute
        tables: list[Any] = list(map(vars, self._modules.values()))
        parameters = list(self._parameters.values())
        # Each call runs these, so their loops are those of C.
        readers: list[Callable[[], list[Any]]] = [
            lambda: [*chain.from_iterable(map(dict.values, tables))],
            lambda: [*chain.from_iterable(map(_STATE_OF_PARAMETER, parameters))],
            *_closure_readers(inspect.unwrap(function)),
        ]
        self._observed = [(read, found) for read in readers if (found := read())]

    def hold(self) -> bool:
        for read, before in self._observed:
            now = read()
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return False
        return all(_bytes_of(tensor) == before for tensor, before in self._contents)


def _closure_readers(function: Any) -> list[Callable[[], list[Any]]]:
    """Reads the outer variables that hold tensors or modules, since those may be assigned anew."""
    if not inspect.isfunction(function):
        return []
    table = function.__globals__
    names = [name for name in function.__code__.co_names if _is_data(table.get(name))]
    cells = [cell for cell in function.__closure__ or () if _is_data(_contents_of(cell))]
    return [lambda: [*map(table.get, names), *map(_contents_of, cells)]]


def _contents_of(cell: Any) -> Any:
    with contextlib.suppress(ValueError):  # the variable has no value
        return cell.cell_contents


def _is_data(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | Module)


def _bytes_of(tensor: Tensor) -> bytes:
    with recording.using(None):
        return raw_array(tensor.to("cpu")).tobytes()

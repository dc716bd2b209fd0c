"""Guards: what a trace has assumed, and a later call must find unchanged to use that trace."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nnc.core import dims, recording
from nnc.core.dims import Dim
from nnc.core.tensor import Tensor, raw_array
from nnc.nn.module import Module

Relation = Callable[[Any, Any], bool]


class SizeGuards:
    """Answers questions about named sizes from one call's sizes, and remembers the answers."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes = sizes
        self._answers: dict[tuple[Relation, Any, Any], bool] = {}

    def decide(self, relation: Relation, size: Any, other: Any) -> bool:
        answer = self._answers[relation, size, other] = _holds(relation, size, other, self._sizes)
        return answer

    def value_of(self, size: Dim) -> Any:
        value = dims.evaluate(size, self._sizes)
        self.decide(operator.eq, size, value)
        return value

    def hold(self, sizes: Mapping[str, int]) -> bool:
        return all(_holds(*asked, sizes) == answer for asked, answer in self._answers.items())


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
        readers: list[Callable[[], list[Any]]] = [
            functools.partial(_attributes, list(self._modules.values())),
            functools.partial(_variables, list(self._parameters.values())),
            *_closure_readers(inspect.unwrap(function)),
        ]
        self._observed = [(read, found) for read in readers if (found := read())]

    def hold(self) -> bool:
        for read, before in self._observed:
            now = read()
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return False
        return all(_bytes_of(tensor) == before for tensor, before in self._contents)


def _attributes(modules: list[Any]) -> list[Any]:
    found: list[Any] = []
    for module in modules:
        # `training` is a class attribute until it is first set, and must keep its place then.
        found += {"training": module.training, **vars(module)}.values()
    return found


def _variables(parameters: list[Any]) -> list[Any]:
    return [part for x in parameters for part in (x.variable, x.variable.trainable, x.device)]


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

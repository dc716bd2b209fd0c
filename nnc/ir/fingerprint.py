"""A canonical description of nodes, for telling whether two functions are the same.

Checkpoints store digests of it, so any change to the description changes their format. The ranks
of a data-parallel job compare it before they train together.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from nnc.commands.framework.base import Command
from nnc.core import dims
from nnc.core.errors import ShapeError
from nnc.ir.control import ControlFlow
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value
from nnc.ir.views import View


def declaration(value: Value) -> object:
    """The name and spec of a declared value. None for the others, whose names nnc may make up."""
    return None if value.kind in (Kind.COMPUTED, Kind.BOUND) else [value.name, str(value.spec)]


def describe(
    nodes: Iterable[Node],
    sizes: Mapping[str, int] | None,
    identify: Callable[[Value], object] = declaration,
) -> Iterator[Any]:
    """Yields the operation, the inputs and the outputs of each node in turn, as plain data.

    `sizes`, if given, replaces named dimensions by numbers. The values for which `identify`
    returns None are numbered in the order of their first appearance.
    """
    numbers: dict[Value, int] = {}

    def operand(value: Value) -> object:
        return identify(value) or numbers.setdefault(value, len(numbers))

    for operation, inputs, outputs in nodes:
        yield _describe_operation(operation, sizes)
        for side in (inputs, outputs):
            yield {slot: operand(value) for slot, value in enumerate(side) if value is not None}


def _describe_operation(operation: Command | View, sizes: Mapping[str, int] | None) -> object:
    try:
        if operation.is_view:
            return (operation if sizes is None else operation.sized(sizes)).serialise()
        params = operation.forward.explicit_params
        if isinstance(operation, ControlFlow):
            bodies = [_describe_body(body, sizes) for body in operation.bodies]
            params = {**operation.settings, "bodies": bodies}
        if sizes is not None:
            params = {name: dims.substitute(value, sizes) for name, value in params.items()}
    except ShapeError:  # the function cannot take these sizes
        return None
    return operation.title, params


def _describe_body(body: Function, sizes: Mapping[str, int] | None) -> list[Any]:
    """A body's values are known by their positions, since nnc makes their names up."""
    values = (*body.arguments, *(value for node in body.nodes for value in node.results))
    numbers = {value: number for number, value in enumerate(values, 1)}
    return [*describe(body.nodes, sizes, numbers.get), [numbers[y] for y in body.outputs.values()]]


def digest(parts: Iterable[object]) -> str:
    """The SHA-256 of arrays and plain data."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(part.tobytes())
        else:
            state.update(json.dumps(part, default=str, sort_keys=True).encode())
    return state.hexdigest()

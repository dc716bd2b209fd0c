"""Makes the graph of a recipe from a module and a loss function, with shapes from the data."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnc.core.dims import Size
from nnc.core.dtypes import Array, DType
from nnc.core.errors import GraphError, ShapeError, brief, error_context, suggestion
from nnc.graph.graph import Graph
from nnc.ir.shared import tracing
from nnc.ir.symbols import Symbol
from nnc.nn.module import Module
from nnc.training.batches import is_columns
from nnc.training.sources import as_array, fields_of, is_indexable, items_of

LOSS = "loss"
# How many items are compared, to find the axes whose sizes vary.
_ITEMS_COMPARED = 32


def traced(
    module: Module,
    loss: Callable[..., Any],
    data: Any,
    shapes: Mapping[str, Sequence[Any]],
    is_padded: bool,
) -> tuple[Graph, Any]:
    """Returns the graph, and the data with any items put back that an iterator has lost.

    The module takes the first fields of an item, and the loss its result and the other fields.
    """
    items, data = _first_items(data)
    parameters = inspect.signature(module.forward).parameters.values()
    named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    required = [p.name for p in named if p.default is p.empty] or ["input"]
    names = _field_names(items[0], required)
    samples = [fields_of(item, names) for item in items]
    for name in shapes.keys() - names:
        raise GraphError(f"shapes: unknown input {brief(name)}{suggestion(name, names)}")
    are_batches = not is_padded and _are_batches(data, samples[0], shapes)
    graph, lengths = Graph(), dict[tuple[int, ...], str]()
    for name in names:
        with error_context(f"input {name!r}"):
            arrays = [as_array(sample.get(name)) for sample in samples]
            shape = shapes.get(name) or _shape(arrays, are_batches, lengths)
        graph.input(name, shape, _dtype(arrays[0], module))
    if set(required) <= set(names):
        taken = [p.name for p in named if p.name in names] or required
    else:
        taken = names[: len(required)]
    by_name = {name: graph[name] for name in taken[len(required) :]}
    result = module(*(graph[name] for name in taken[: len(required)]), **by_name)
    for name, symbol in _outputs(result).items():
        graph.output(name, symbol)
    with tracing(graph):  # so that a penalty on the parameters becomes nodes too
        value = loss(result, *(graph[name] for name in names if name not in taken))
    if not isinstance(value, Symbol):
        raise GraphError(
            f"the loss function must compute on its arguments, but gave {brief(value)}"
        )
    graph.output(LOSS, value)
    return graph, data


def _first_items(data: Any) -> tuple[list[Any], Any]:
    if is_columns(data):
        columns = data if isinstance(data, Mapping | tuple) else (data,)
        values = list(columns.values() if isinstance(columns, Mapping) else columns)
        values = [
            each if isinstance(each, list) else np.atleast_1d(as_array(each)) for each in values
        ]
        rows = ([each[i] for each in values] for i in _spread(min(map(len, values), default=0)))
        items = [
            dict(zip(data, row, strict=True)) if isinstance(data, Mapping) else tuple(row)
            for row in rows
        ]
    elif is_indexable(data):
        items = [data[index] for index in _spread(len(data))]
    else:
        # The copies are for a source that reuses its buffers.
        items = list(map(copy.deepcopy, itertools.islice(items_of(data, 1), _ITEMS_COMPARED)))
        data = itertools.chain(items, data) if isinstance(data, Iterator) else data
    if not items:
        raise ShapeError("it has no samples")
    return items, data


def _are_batches(data: Any, item: Mapping[str, Any], shapes: Mapping[str, Sequence[Any]]) -> bool:
    """A module declares no shapes, so this goes by the conventions of data sets and loaders."""
    found = {name: np.shape(value) for name, value in item.items()}
    for name, shape in shapes.items():
        return len(shape) == len(found[name])
    if (
        is_columns(data)
        or len(firsts := {shape[:1] for shape in found.values()}) > 1
        or () in firsts
    ):
        return False
    name = max(found, key=lambda name: len(found[name]))
    if isinstance(data, list | tuple) and len(found[name]) > 1:
        as_batch, as_sample = (["batch", *found[name][start:]] for start in (1, 0))
        raise ShapeError(
            f"the data's items may be batches or samples: pass shapes={{{name!r}: {as_batch}}} "
            f"for batches, or {as_sample} for samples"
        )
    return not is_indexable(data)


def _spread(count: int) -> list[int]:
    return list(map(int, np.linspace(0, count - 1, min(count, _ITEMS_COMPARED))))


def _field_names(item: object, required: Sequence[str]) -> list[str]:
    if isinstance(item, Mapping):
        return list(item)
    count = len(item) if isinstance(item, tuple | list) else 1
    targets = ["target", *(f"target_{number}" for number in range(2, count + 1))]
    return [*required, *targets][:count]


def _shape(
    arrays: Sequence[Array], are_batches: bool, lengths: dict[tuple[int, ...], str]
) -> list[Size | str]:
    """Axes whose sizes vary get a name, and the same one if they vary together."""
    if len({array.ndim for array in arrays}) > 1:
        raise ShapeError("its items differ in their numbers of axes")
    shape: list[Size | str] = ["batch"]
    for sizes in list(zip(*(array.shape for array in arrays), strict=True))[are_batches:]:
        fresh = f"length_{len(lengths) + 1}" if lengths else "length"
        shape.append(sizes[0] if len(set(sizes)) == 1 else lengths.setdefault(sizes, fresh))
    return shape


def _dtype(array: Array, module: Module) -> DType:
    if array.dtype.kind in "biu":
        return DType.BOOL if array.dtype.kind == "b" else DType.INT64
    return next((p.dtype for p in module.parameters() if p.dtype.is_float), DType.FLOAT32)


def _outputs(result: object) -> Mapping[str, Any]:
    if isinstance(result, Mapping):
        return result
    if isinstance(result, tuple | list):
        return {f"output_{index}": x for index, x in enumerate(result) if isinstance(x, Symbol)}
    return {"output": result}

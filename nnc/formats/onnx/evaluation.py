"""The values of those small symbols that no input's data affects."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nnc.core import dims, shapes
from nnc.core.dims import Dim
from nnc.core.dtypes import Array, DType
from nnc.core.layout import Layout
from nnc.execute import cmd_exec
from nnc.formats.onnx import size_arithmetic
from nnc.graph.graph import Graph
from nnc.graph.symbols import Kind, Node, Symbol
from nnc.graph.views import View

# Shapes and arguments are far smaller. What is larger stays a recipe, which a plan folds.
_MOST_ELEMENTS = 1024


class Known(NamedTuple):
    array: Array
    """Its dtype is `object` if, and only if, it holds named sizes."""
    is_trained: bool = False
    """Whether it follows from a parameter, so that it holds only until that changes."""

    @property
    def names_sizes(self) -> bool:
        return self.array.dtype == object


class Evaluator:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._values: dict[Symbol, Known | None] = {}

    def note(self, symbol: Symbol, value: Known) -> None:
        self._values[symbol] = value

    def value(self, symbol: Symbol) -> Known | None:
        """Asking as each symbol is made keeps the recursion shallow."""
        if symbol.variable:
            return Known(symbol.variable.tensor.numpy(), symbol.kind is Kind.PARAMETER)
        if symbol not in self._values:
            self._values[symbol] = None
            if _is_small(symbol) and (node := self._graph.producer(symbol)):
                self._evaluate(node)
        return self._values[symbol]

    def _evaluate(self, node: Node) -> None:
        values = [symbol and self.value(symbol) for symbol in node.inputs]
        known = [value for value in values if value]
        outputs = [symbol for symbol in node.outputs if symbol]
        if len(known) < len(node.inputs) - node.inputs.count(None):
            return
        if node.operation.names_sizes or not all(map(_is_small, outputs)):
            return
        is_trained = any(value.is_trained for value in known)
        for symbol, array in zip(outputs, _results(node, values, outputs), strict=False):
            self._values[symbol] = Known(settled(array, symbol.dtype), is_trained)


def settled(array: Array, dtype: DType) -> Array:
    """`array` as plain numbers, if it names no size."""
    named = (Dim, size_arithmetic.Quotient)
    if array.dtype == object and any(isinstance(entry, named) for entry in array.flat):
        return array
    return array.astype(dtype.numpy, copy=False)


def _is_small(symbol: Symbol) -> bool:
    return not dims.mentioned(symbol.shape) and symbol.spec.size <= _MOST_ELEMENTS


def _results(node: Node, values: list[Known | None], outputs: list[Symbol]) -> list[Array]:
    operation, arrays = node.operation, [value.array for value in values if value]
    if isinstance(operation, View):
        return [_viewed(operation, arrays[0], outputs[0].dtype)]
    if operation.forward.is_random:
        return []
    if any(value and value.names_sizes for value in values):
        is_whole = len(arrays) == len(values)
        result = size_arithmetic.apply(operation, arrays, outputs[0].dtype) if is_whole else None
        return [] if result is None else [result]
    results = [s and np.empty(shapes.concrete(s.shape), s.dtype.numpy) for s in node.outputs]
    cmd_exec(operation, [value and value.array for value in values], list(results))
    return [result for result in results if result is not None]


def _viewed(view: View, source: Array, dtype: DType) -> Array:
    applied = view.apply(Layout.dense(source.shape, dtype), {})
    assert applied, "every view applies to a row-major source"
    layout, start = applied
    steps = zip(np.indices(layout.shape, sparse=True), layout.strides, strict=True)
    positions = np.broadcast_to(start + sum(index * step for index, step in steps), layout.shape)
    return np.take(source, positions.reshape(-1)).reshape(layout.shape)

"""The values of those small symbols that no input's data affects."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.core import dims
from nnc.core.creation import as_tensor
from nnc.core.dims import Dim
from nnc.core.dtypes import INDICES, Array, DType
from nnc.core.errors import ParameterError
from nnc.formats.onnx import size_arithmetic
from nnc.ir.builder import Builder
from nnc.ir.interpreter import evaluate
from nnc.ir.nodes import Node
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind
from nnc.ir.views import View

# Shapes and arguments are far smaller. What is larger stays a recipe, which a plan folds.
_SMALL = 1024
# An argument may come of larger constants, up to this many elements.
_LARGE = 2**24


class Known(NamedTuple):
    array: Array
    """Its dtype is `object` if, and only if, it holds named sizes."""
    is_trained: bool = False
    """Whether it follows from a parameter, so that it holds only until that changes."""

    @property
    def names_sizes(self) -> bool:
        return self.array.dtype == object


class Evaluator:
    def __init__(self, graph: Builder) -> None:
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
            node = self._graph.producer(symbol)
            if node and all(_has_at_most(_SMALL, each) for each in node.outputs if each):
                self._evaluate(node)
        return self._values[symbol]

    def required(self, symbol: Symbol, what: str) -> Known:
        """The value of an argument, which is worth more work. A refusal says what prevents it."""
        if value := self.value(symbol):
            return value
        if self.reads_data(symbol):
            raise ParameterError(f"{what} must not depend on an input's data")
        unknown = set(self._unknown_sources(symbol))
        # The values of large tensors are forgotten with this evaluator.
        thorough = Evaluator(self._graph)
        thorough._values = dict(self._values)
        for node in self._graph.nodes:
            if outputs := [each for each in node.outputs if each and each in unknown]:
                if all(_has_at_most(_LARGE, each) for each in node.outputs if each):
                    thorough._evaluate(node)
                if not thorough.value(outputs[0]):
                    raise ParameterError(f"{what} cannot be worked out: {_obstacle(node)}")
        return thorough.required(symbol, what)

    def reads_data(self, symbol: Symbol) -> bool:
        """Whether the elements of an input take part in this symbol, and not just its sizes."""
        return any(not self._graph.producer(each) for each in self._unknown_sources(symbol))

    def _unknown_sources(self, symbol: Symbol) -> Iterator[Symbol]:
        """`symbol` and all that it is computed from, as far back as the known values."""
        pending, seen = [symbol], set()
        while pending:
            if (each := pending.pop()) not in seen and not self.value(each):
                seen.add(each)
                yield each
                node = self._graph.producer(each)
                pending += filter(None, node.inputs if node else ())

    def _evaluate(self, node: Node[Symbol]) -> None:
        values = [symbol and self.value(symbol) for symbol in node.inputs]
        known = [value for value in values if value]
        outputs = [symbol for symbol in node.outputs if symbol]
        if len(known) < len(node.inputs) - node.inputs.count(None):
            return
        is_trained = any(value.is_trained for value in known)
        for symbol, array in zip(outputs, _results(node, values, outputs), strict=False):
            self._values[symbol] = Known(settled(array, symbol.dtype), is_trained)


def settled(array: Array, dtype: DType) -> Array:
    """`array` as plain numbers, if it names no size."""
    if array.dtype == object and any(isinstance(entry, Dim) for entry in array.flat):
        return array
    return array.astype(dtype.numpy, copy=False)


def _has_at_most(count: int, symbol: Symbol) -> bool:
    return not dims.mentioned(symbol.shape) and symbol.spec.size <= count


def _obstacle(node: Node[Symbol]) -> str:
    """Why the outputs of a node are not known, although its inputs are."""
    operation = node.operation
    if operation.forward.is_random:
        return "it depends on random numbers"
    for symbol in filter(None, node.outputs):
        if not _has_at_most(_LARGE, symbol):
            size = "has a named size" if dims.mentioned(symbol.shape) else "is too large"
            return f"it depends on the elements of {symbol.name!r}, {symbol.spec}, which {size}"
    return f"it depends on named sizes through {operation.name}, which nnc cannot follow here"


def _results(node: Node[Symbol], values: list[Known | None], outputs: list[Symbol]) -> list[Array]:
    operation, arrays = node.operation, [value.array for value in values if value]
    if operation.names_sizes:
        return _numbered(operation, outputs[0])
    if operation.is_view:
        return [_viewed(node, arrays[0])]
    if operation.forward.is_random:
        return []
    if any(value and value.names_sizes for value in values):
        is_whole = len(arrays) == len(values)
        result = size_arithmetic.apply(operation, arrays, outputs[0].dtype) if is_whole else None
        return [] if result is None else [result]
    inputs = [value and as_tensor(value.array) for value in values]
    return [each.numpy() for each in evaluate(node, inputs) if each is not None]


def _numbered(operation: Command | View, output: Symbol) -> list[Array]:
    """Of the nodes whose parameters name sizes, only a range of whole numbers has known entries."""
    if not isinstance(operation, cmd.arange) or output.dtype not in INDICES:
        return []
    return [np.array([operation.start + i * operation.step for i in range(output.spec.size)])]


def _viewed(node: Node[Symbol], source: Array) -> Array:
    """Applies a view to positions, since tensors cannot hold named sizes."""
    (positions,) = evaluate(node, [as_tensor(np.arange(source.size).reshape(source.shape))])
    assert positions is not None
    return np.take(source, positions.numpy().reshape(-1)).reshape(positions.shape)

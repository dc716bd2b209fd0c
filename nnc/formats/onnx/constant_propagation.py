"""Constant and shape propagation: the values of small symbols that no input's data affects.

Numeric values come from the IR's interpreter. Values that contain symbolic sizes, such as the
result of Shape, come from `size_arithmetic`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from nnc import cmd
from nnc.core import dims, shapes
from nnc.core.creation import as_tensor
from nnc.core.dims import Dim
from nnc.core.dtypes import INDICES, Array, DType
from nnc.core.errors import ParameterError
from nnc.core.shapes import Spec
from nnc.formats.onnx import size_arithmetic
from nnc.formats.onnx.diagnostics import DEPENDS_ON_DATA
from nnc.ir.builder import Builder
from nnc.ir.control import ControlFlow
from nnc.ir.interpreter import evaluate
from nnc.ir.nodes import Node
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind
from nnc.ir.views import Reshape

# Every result of up to this many elements is evaluated, which covers shapes and arguments. Larger
# ones stay nodes, for the compiler's constant folding.
_SMALL = 1024
# The limit when an operator requires a value, which may derive from larger constants.
_LARGE = 2**24

# A tensor's spec, those of a sequence's elements, or None for an empty optional.
InputType: TypeAlias = Spec | tuple[Spec, ...] | None


class InputValues(NamedTuple):
    """Lets a caller that has a run's inputs import a model whose ranks or attributes they give."""

    given: Mapping[str, Array]
    needed: set[str]
    """Gains the name of each input whose value the import asks for, given or not."""
    types: Mapping[str, InputType] = {}
    """These replace the types that the model declares."""
    untyped: set[str] | None = None
    """Gains the name of each input whose declared type leaves too much open."""


class KnownValue(NamedTuple):
    array: Array
    """The value. Its dtype is `object` if, and only if, it holds symbolic sizes."""
    is_trained: bool = False
    """True if the value derives from a parameter, and so holds only until that changes."""

    @property
    def names_sizes(self) -> bool:
        return self.array.dtype == object


class ConstantPropagator:
    def __init__(self, graph: Builder, inputs: InputValues | None = None) -> None:
        self._graph, self._inputs = graph, inputs or InputValues({}, set())
        self._values: dict[Symbol, KnownValue | None] = {}

    def record(self, symbol: Symbol, value: KnownValue) -> None:
        self._values[symbol] = value

    def value(self, symbol: Symbol) -> KnownValue | None:
        """Returns the value of `symbol` if it is small and known.

        The importer asks as it makes each symbol, which keeps the recursion shallow.
        """
        if symbol.variable:
            return KnownValue(symbol.variable.tensor.numpy(), symbol.kind is Kind.PARAMETER)
        if symbol not in self._values:
            self._values[symbol] = None
            if node := self._graph.producer(symbol):
                self._evaluate(node, _SMALL)
        return self._values[symbol]

    def fixed(self, symbol: Symbol) -> Array | None:
        """Returns the value of a small symbol that neither inputs nor training can change."""
        value = self.value(symbol)
        return None if not value or value.is_trained or value.names_sizes else value.array

    def if_known(self, symbol: Symbol) -> Array | None:
        """Like `required`, but returns None if only a run can tell the value."""
        with contextlib.suppress(ParameterError):
            return None if self.reads_data(symbol) else self.required(symbol, "")
        return None

    def required(self, symbol: Symbol, what: str) -> Array:
        """Returns the value of an operator's argument, or raises an error that says why it cannot.

        Unlike `value`, this also evaluates large intermediate tensors.
        """
        if value := self.value(symbol):
            return value.array
        unknown, (given, needed, *_) = set(self._unknown_sources(symbol)), self._inputs
        inputs = [each for each in unknown if not self._graph.producer(each)]
        needed.update(each.name for each in inputs if each.kind is Kind.INPUT)
        if any(each.kind is not Kind.INPUT or each.name not in given for each in inputs):
            raise ParameterError(f"{what} {DEPENDS_ON_DATA}")
        # A temporary propagator holds the large values, so that they are freed afterwards.
        extended = ConstantPropagator(self._graph)
        extended._values = self._values | {each: KnownValue(given[each.name]) for each in inputs}
        for node in self._graph.nodes:
            if outputs := [each for each in node.results if each in unknown]:
                extended._evaluate(node, _LARGE)
                if not extended.value(outputs[0]):
                    raise ParameterError(f"{what} cannot be worked out: {_why_unknown(node)}")
        return extended.required(symbol, what)

    def reads_data(self, symbol: Symbol) -> bool:
        """Returns True if `symbol` depends on an input's elements, and not just on its shape."""
        return any(not self._graph.producer(each) for each in self._unknown_sources(symbol))

    def _unknown_sources(self, symbol: Symbol) -> Iterator[Symbol]:
        """Yields `symbol` and its ancestors, stopping at those whose values are known."""
        pending, seen = [symbol], set()
        while pending:
            if (each := pending.pop()) not in seen and not self.value(each):
                seen.add(each)
                yield each
                if node := self._graph.producer(each):
                    pending += node.operands

    def _evaluate(self, node: Node[Symbol], limit: int) -> None:
        """Computes a node's outputs, if its inputs are known and no output exceeds `limit`."""
        if not all(has_at_most(limit, symbol) for symbol in node.results):
            return
        known = list(filter(None, map(self.value, node.operands)))
        if len(known) == len(node.operands):
            is_trained = any(value.is_trained for value in known)
            # A quantised weight is not folded either, since a product is to read its codes.
            is_trained |= isinstance(node.operation, cmd.dequantize) and node.results[0].ndim > 1
            arrays = results_of(node, [value.array for value in known])
            for symbol, array in zip(node.results, arrays, strict=False):
                self._values[symbol] = KnownValue(concretize(array, symbol.dtype), is_trained)


def concretize(array: Array, dtype: DType) -> Array:
    """Converts `array` to `dtype`, unless it holds symbolic sizes."""
    if array.dtype == object and any(isinstance(entry, Dim) for entry in array.flat):
        return array
    return array.astype(dtype.numpy, copy=False)


def has_at_most(count: int, symbol: Symbol) -> bool:
    return not dims.mentioned(symbol.shape) and symbol.spec.size <= count


def _why_unknown(node: Node[Symbol]) -> str:
    """Explains why the outputs of a node are unknown although its inputs are known."""
    operation = node.operation
    if isinstance(operation, ControlFlow):
        return "it depends on a branch or a loop"
    if not operation.is_pure:
        return "it depends on random numbers"
    for symbol in node.results:
        if not has_at_most(_LARGE, symbol):
            size = "has a named size" if dims.mentioned(symbol.shape) else "is too large"
            return f"it depends on the elements of {symbol.name!r}, {symbol.spec}, which {size}"
    return f"it depends on named sizes through {operation.name}, which nnc cannot follow here"


def results_of(node: Node[Symbol], arrays: list[Array]) -> list[Array]:
    """Returns the outputs of `node` for the values of its operands, or [] if they are unknown."""
    operation, output = node.operation, node.results[0]
    if operation.names_sizes:
        # Of the nodes whose parameters hold symbolic sizes, only an integer range is evaluated.
        if not isinstance(operation, cmd.arange) or output.dtype not in INDICES:
            return []
        return [np.array([operation.start + i * operation.step for i in range(output.spec.size)])]
    if not operation.is_pure:
        return []
    if operation.is_view:
        return [_apply_view(node, arrays[0])]
    if any(array.dtype == object for array in arrays):
        has_gaps = None in node.inputs
        result = None if has_gaps else size_arithmetic.apply(operation, arrays, output.dtype)
        return [] if result is None else [result]
    tensors = map(as_tensor, arrays)
    outputs = evaluate(node, [symbol and next(tensors) for symbol in node.inputs])
    return [each.numpy() for each in outputs if each is not None]


def _apply_view(node: Node[Symbol], source: Array) -> Array:
    """Applies a view to an array of indices and gathers, since a tensor cannot hold a `Dim`."""
    if isinstance(node.operation, Reshape):  # by far the commonest, and quicker this way
        return source.reshape(shapes.concrete(node.results[0].shape)).copy()
    (positions,) = evaluate(node, [as_tensor(np.arange(source.size).reshape(source.shape))])
    assert positions is not None
    return np.take(source, positions.numpy().reshape(-1)).reshape(positions.shape)

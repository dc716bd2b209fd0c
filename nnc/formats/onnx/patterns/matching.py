"""The queries that patterns use to inspect how a symbol was computed."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.commands.reduction import Reduction
from nnc.formats.onnx.builder import Builder
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Value
from nnc.ir.views import View


class PatternMatcher:
    def __init__(self, builder: Builder, readers: Counter[str]) -> None:
        """`readers` counts the uses of each of the model's names."""
        self.builder = builder
        self._readers = readers
        self.producer = functools.cache(builder.graph.producer)

    def operation(self, symbol: Symbol) -> Any:
        node = self.producer(symbol)
        return node and node.operation

    def inputs(self, symbol: Symbol, operation: Command | type[View | Command]) -> Sequence[Symbol]:
        """Returns the inputs of the node that made `symbol`, or () unless it is `operation`.

        `operation` is a command, or the class of a command or view.
        """
        node = self.producer(symbol)
        if node and (node.operation is operation or type(node.operation) is operation):
            return node.operands
        return ()

    def commuted(self, symbol: Symbol, command: Command) -> Iterator[tuple[Symbol, Symbol]]:
        """Yields the two inputs of a commutative command, in both orders."""
        if pair := self.inputs(symbol, command):
            yield pair[0], pair[1]
            yield pair[1], pair[0]

    def reduced(self, y: Symbol, kind: type[Reduction]) -> tuple[Symbol | None, tuple[int, ...]]:
        """Returns the input and the axes of the reduction that made `y`, if it keeps its axes."""
        if (x := self.inputs(y, kind)) and self.operation(y).keepdims:
            return x[0], self.operation(y).axes(y.ndim)
        return None, ()

    def scalar(self, symbol: Symbol) -> float | None:
        """Returns the value of a scalar that is a constant or an initializer.

        Initializers count because tools store literals in them. A number that is computed from an
        initializer, as in `abs(epsilon)`, is meant to be learned, and gives None.
        """
        value = self.builder.values.value(symbol) if is_scalar(symbol) else None
        if not value or value.names_sizes or (value.is_trained and not self._is_stored(symbol)):
            return None
        return float(value.array.flat[0])

    def _is_stored(self, symbol: Symbol) -> bool:
        """Returns True if only views and casts lie between an initializer and `symbol`."""
        operations = filter(None, map(self.operation, self.ancestors(symbol)))
        return all(isinstance(each, View | cmd.datatype_conversion) for each in operations)

    def literal(self, symbol: Symbol) -> float | None:
        """Like `scalar`, but returns None for a value that training could change."""
        array = self.builder.values.fixed(symbol) if is_scalar(symbol) else None
        return None if array is None else float(array.flat[0])

    def has_one_reader(self, symbol: Symbol) -> bool:
        return self._readers[symbol.name] <= 1

    def same(self, a: Symbol | None, b: Symbol | None, depth: int = 2) -> bool:
        """Returns True if two symbols are identical, or are common subexpressions."""
        if a is b or not (a and b and depth):
            return a is b
        first, second = self.producer(a), self.producer(b)
        if not first or not second or first.operation != second.operation:
            return False
        return (
            first.operation.is_pure
            and (a.spec, first.outputs.index(a)) == (b.spec, second.outputs.index(b))
            and len(first.inputs) == len(second.inputs)
            and all(
                self.same(p, q, depth - 1) for p, q in zip(first.inputs, second.inputs, strict=True)
            )
        )

    def ancestors(self, symbol: Symbol, depth: int = -1) -> Iterator[Symbol]:
        """Yields `symbol` and its ancestors breadth first, down to `depth` if that is given."""
        seen, level = {symbol}, [symbol]
        while level:
            yield from level
            nodes = filter(None, map(self.producer, level if depth else ()))
            level = list({s: s for node in nodes for s in node.operands if s not in seen})
            seen.update(level)
            depth -= 1


def is_learned(sources: Iterable[Value]) -> bool:
    """Returns True if a mask's sources include weights, as those of a position bias do."""
    return any(each.kind is Kind.PARAMETER and not is_scalar(each) for each in sources)


def is_scalar(symbol: Value) -> bool:
    return all(size == 1 for size in symbol.shape)

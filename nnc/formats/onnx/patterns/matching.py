"""Questions about how a symbol was computed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.formats.onnx.builder import Builder
from nnc.ir.nodes import Node
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Value
from nnc.ir.views import View


class Matcher:
    def __init__(self, builder: Builder, readers: Counter[str]) -> None:
        """`readers` counts the uses of each of the model's names."""
        self.builder = builder
        self._readers = readers
        self._producers: dict[Symbol, Node[Symbol] | None] = {}

    def producer(self, symbol: Symbol) -> Node[Symbol] | None:
        if symbol not in self._producers:
            self._producers[symbol] = self.builder.graph.producer(symbol)
        return self._producers[symbol]

    def operation(self, symbol: Symbol) -> Any:
        node = self.producer(symbol)
        return node and node.operation

    def inputs(self, symbol: Symbol, operation: Command | type[View | Command]) -> Sequence[Symbol]:
        """What `operation`, or one of that class, made `symbol` of. Empty if another did."""
        node = self.producer(symbol)
        if node and (node.operation is operation or type(node.operation) is operation):
            return list(filter(None, node.inputs))
        return ()

    def either_way(self, symbol: Symbol, command: Command) -> Iterator[tuple[Symbol, Symbol]]:
        """The two inputs of a commutative command, in both orders."""
        if pair := self.inputs(symbol, command):
            yield pair[0], pair[1]
            yield pair[1], pair[0]

    def scalar(self, symbol: Symbol) -> float | None:
        """The value of a lone number. Tools store literals as initialisers, so those count.

        A number that is computed from one, as in `abs(epsilon)`, is meant to be learned instead.
        """
        value = self.builder.known(symbol) if is_single(symbol) else None
        if not value or value.names_sizes or (value.is_trained and not self._is_stored(symbol)):
            return None
        return float(value.array.flat[0])

    def _is_stored(self, symbol: Symbol) -> bool:
        """Whether only views and casts lie between an initialiser and `symbol`."""
        operations = filter(None, map(self.operation, self.ancestors(symbol)))
        return all(isinstance(each, View | cmd.datatype_conversion) for each in operations)

    def literal(self, symbol: Symbol) -> float | None:
        """`scalar`, but not where training could change it."""
        value = self.builder.known(symbol) if is_single(symbol) else None
        return self.scalar(symbol) if value and not value.is_trained else None

    def has_one_reader(self, symbol: Symbol) -> bool:
        return self._readers[symbol.name] <= 1

    def same(self, a: Symbol | None, b: Symbol | None, depth: int = 2) -> bool:
        """Whether two symbols are equal, though the model may have computed that twice."""
        if a is b or not (a and b and depth):
            return a is b
        first, second = self.producer(a), self.producer(b)
        if not first or not second or first.operation != second.operation:
            return False
        is_repeatable = first.operation.is_view or not first.operation.forward.is_random
        return (
            is_repeatable
            and (a.spec, first.outputs.index(a)) == (b.spec, second.outputs.index(b))
            and len(first.inputs) == len(second.inputs)
            and all(
                self.same(p, q, depth - 1) for p, q in zip(first.inputs, second.inputs, strict=True)
            )
        )

    def ancestors(self, symbol: Symbol, depth: int = -1) -> Iterator[Symbol]:
        """`symbol` and what it was computed from, the nearest first, down to `depth` if given."""
        seen, level = {symbol}, [symbol]
        while level:
            yield from level
            nodes = filter(None, map(self.producer, level if depth else ()))
            level = list({s: s for node in nodes for s in node.inputs if s and s not in seen})
            seen.update(level)
            depth -= 1


def is_learned(sources: Iterable[Value]) -> bool:
    """Whether a mask made of these holds weights. Fused attention trains those only on request."""
    return any(each.kind is Kind.PARAMETER and not is_single(each) for each in sources)


def is_single(symbol: Value) -> bool:
    return all(size == 1 for size in symbol.shape)

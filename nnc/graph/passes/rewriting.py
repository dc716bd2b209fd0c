"""What the passes that merge a node into the one before it have in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from nnc.graph.symbols import Node, Symbol


class Rewrite:
    """Builds a node list in which a node may absorb the one that made its input."""

    def __init__(self, nodes: Sequence[Node], outputs: Iterable[Symbol]) -> None:
        self._uses = Counter(symbol for node in nodes for symbol in node.inputs)
        self._uses.update(outputs)
        self._nodes: list[Node | None] = []
        self._positions: dict[Symbol | None, int] = {}

    def position(self, symbol: Symbol | None) -> int:
        return self._positions.get(symbol, -1)

    def sole_producer(self, symbol: Symbol | None) -> Node | None:
        """The node that makes `symbol`, if just one input reads that."""
        single = self._uses[symbol] == 1 and symbol in self._positions
        return self._nodes[self._positions[symbol]] if single else None

    def append(self, *nodes: Node, absorbed: Node | None = None) -> None:
        if absorbed:
            self._nodes[self._positions[absorbed.outputs[0]]] = None
        for node in nodes:
            self._positions.update(dict.fromkeys(filter(None, node.outputs), len(self._nodes)))
            self._nodes.append(node)

    def result(self) -> list[Node]:
        return list(filter(None, self._nodes))

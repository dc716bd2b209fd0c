"""Support for the passes that merge a node with the producer of one of its inputs."""

from __future__ import annotations

from collections import Counter

from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Value


def use_counts(function: Function) -> Counter[Value | None]:
    """How often each value is read, with a function's result counting as a read."""
    return Counter([*(v for node in function.nodes for v in node.inputs), *function.results])


class Rewriter:
    """Collects the new nodes of a function, of which a later one may replace an earlier one."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._uses = use_counts(function)
        self._nodes: list[Node | None] = []
        self._positions: dict[Value | None, int] = {}

    def position(self, value: Value | None) -> int:
        return self._positions.get(value, -1)

    def sole_producer(self, value: Value | None) -> Node | None:
        """The node that computes `value`, provided that `value` has only one use."""
        single = self._uses[value] == 1 and value in self._positions
        return self._nodes[self._positions[value]] if single else None

    def append(self, *nodes: Node, replacing: Node | None = None) -> None:
        if replacing:
            self._nodes[self._positions[replacing.outputs[0]]] = None
        for node in nodes:
            self._positions.update(dict.fromkeys(node.results, len(self._nodes)))
            self._nodes.append(node)

    def result(self) -> Function:
        return self._function.with_nodes(filter(None, self._nodes))

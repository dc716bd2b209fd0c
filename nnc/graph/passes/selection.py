"""Passes that every plan needs: which nodes it runs, and in which mode."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from nnc.graph.symbols import Node, Symbol
from nnc.graph.views import View


def prune(nodes: Sequence[Node], outputs: Iterable[Symbol]) -> list[Node]:
    """Only the nodes that `outputs` depend on, without optional results that nothing reads."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.isdisjoint(node.outputs):
            continue
        needed.update(filter(None, node.inputs))
        kept.append(
            node if needed.issuperset(filter(None, node.outputs)) else _narrowed(node, needed)
        )
    return kept[::-1]


def _narrowed(node: Node, needed: Collection[Symbol]) -> Node:
    slots = node.call().output_slots
    outputs = (
        None if slot.optional and symbol not in needed else symbol
        for slot, symbol in zip(slots, node.outputs, strict=True)
    )
    return node._replace(outputs=tuple(outputs))


def in_mode(nodes: Iterable[Node], training: bool) -> list[Node]:
    """Settles `training=None`, in both directions."""

    def settled(node: Node) -> Node:
        command = node.operation
        if isinstance(command, View):
            return node
        forward = command.forward.in_mode(training)
        return node._replace(operation=forward.backward if command.is_backward else forward)

    return list(map(settled, nodes))

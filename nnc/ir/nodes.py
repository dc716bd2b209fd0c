"""Nodes, each of which applies a command or a view to values."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from nnc.commands.framework.base import Call, Command
from nnc.core.shapes import Spec
from nnc.ir.values import Kind, Value
from nnc.ir.views import View

# A builder's nodes hold symbols. Python 3.11 has no default for a type variable at run time.
if TYPE_CHECKING:
    import typing_extensions

    V = typing_extensions.TypeVar("V", bound=Value, default=Value, covariant=True)
else:
    V = TypeVar("V")


class Node(NamedTuple, Generic[V]):
    """One use of an operation. Empty slots, and those that a backward ignores, hold None."""

    operation: Command | View
    inputs: tuple[V | None, ...]
    outputs: tuple[V | None, ...]

    @property
    def operands(self) -> list[V]:
        """The inputs, without empty slots."""
        return [value for value in self.inputs if value is not None]

    @property
    def results(self) -> list[V]:
        """The outputs, without empty slots."""
        return [value for value in self.outputs if value is not None]

    @property
    def title(self) -> str:
        """What messages call this node, which is the name of its first result."""
        return f"node {next((value.name for value in self.results), '')!r}"

    @property
    def is_pure(self) -> bool:
        """Whether a pass may merge this node with an equal one, or evaluate it ahead of time.

        A write into a variable is a side effect, whatever the operation.
        """
        return self.operation.is_pure and all(v.kind is Kind.COMPUTED for v in self.results)

    def call(self) -> Call:
        """The checked call of a node whose operation is a command."""
        return _resolve(self.operation, specs_of(self.inputs), specs_of(self.outputs))

    def renamed(self, replacements: Mapping[Value, Value]) -> Node:
        """This node, with each value that is a key of `replacements` replaced."""
        inputs = [v if v is None else replacements.get(v, v) for v in self.inputs]
        outputs = [v if v is None else replacements.get(v, v) for v in self.outputs]
        return Node(self.operation, tuple(inputs), tuple(outputs))


def specs_of(values: Iterable[Value | None]) -> tuple[Spec | None, ...]:
    return tuple([None if value is None else value.spec for value in values])


def producers_of(nodes: Iterable[Node[V]]) -> dict[Value | None, Node[V]]:
    """Maps each result to the node that computes it."""
    return {value: node for node in nodes for value in node.results}


def needed_nodes(
    nodes: Sequence[Node], wanted: Iterable[Value], known: Container[Value] = ()
) -> list[Node]:
    """The nodes that compute `wanted` from the values in `known`, unchanged and in their order.

    This follows operands only. Dead-code elimination also follows computed dimensions.
    """
    live, kept = set(wanted), []
    for node in reversed(nodes):
        if any(value in live and value not in known for value in node.results):
            live.update(node.operands)
            kept.append(node)
    return kept[::-1]


def view_roots(nodes: Iterable[Node]) -> dict[Value | None, Value | None]:
    """Maps the result of each view to the value whose memory it aliases."""
    roots: dict[Value | None, Value | None] = {}
    for operation, inputs, outputs in nodes:
        if operation.is_view:
            roots[outputs[0]] = roots.get(inputs[0], inputs[0])
    return roots


def last_uses(nodes: Sequence[Node], results: Iterable[Value]) -> dict[Value, int]:
    """Liveness analysis: the index of the last node that reads each value, or a view of it."""
    last = dict.fromkeys(results, len(nodes))
    for index, node in reversed(list(enumerate(nodes))):
        use = last[node.results[0]] if node.operation.is_view else index
        for value in node.operands:
            last[value] = max(last.get(value, use), use)
    return last


# Networks repeat their layers, so most calls have been checked before.
_resolve = functools.lru_cache(maxsize=4096)(Command.resolve)

"""Computed dimensions: named sizes that a `dimension` node defines, where others come from inputs.

A node depends on the definition of each name that it uses, although no operand shows that.
"""

from __future__ import annotations

from collections.abc import Iterable

from nnc.commands.dimensions import dimension
from nnc.core import dims
from nnc.ir.nodes import Node, V


def definitions(nodes: Iterable[Node[V]]) -> dict[str, Node[V]]:
    """The node that defines each computed dimension."""
    return {node.operation.called: node for node in nodes if type(node.operation) is dimension}


def names_used(node: Node) -> frozenset[str]:
    """The named dimensions whose values it takes to lower `node`."""
    return node.operation.size_names | dims.names(tuple(value.shape for value in node.results))

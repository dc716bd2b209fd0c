"""Computed dimensions: named sizes that a node defines, where others come from inputs.

Such a node is a `dimension`, or a branch or loop whose shapes vary as it runs.
A node depends on the definition of each name that it uses, although no operand shows that.
"""

from __future__ import annotations

from collections.abc import Iterable

from nnc.core import dims
from nnc.ir.nodes import Node, V


def definitions(nodes: Iterable[Node[V]]) -> dict[str, Node[V]]:
    """The node that defines each computed dimension."""
    return {name: node for node in nodes for name in node.operation.defined_dimensions}


def names_used(node: Node) -> frozenset[str]:
    """The named dimensions whose values it takes to lower `node`."""
    names = node.operation.size_names | dims.names(tuple(value.shape for value in node.results))
    return names.difference(node.operation.defined_dimensions)

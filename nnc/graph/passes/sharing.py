"""Drops the nodes whose values exist already: identities, and repeats of earlier nodes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from nnc import cmd
from nnc.commands.communication import Collective
from nnc.commands.registry import is_built_in
from nnc.core.dtypes import DType
from nnc.graph.symbols import Kind, Node, Symbol
from nnc.graph.views import View

# Exporters repeat scalars and short lists for each use. Comparing whole weights would be slow.
_LARGEST_COMPARED_CONSTANT = 64


def share_values(nodes: Iterable[Node]) -> tuple[list[Node], dict[Symbol, Symbol]]:
    """The nodes that remain, and the symbol that replaces each result of the others."""
    kept: list[Node] = []
    replacements: dict[Symbol, Symbol] = {}
    earlier: dict[Hashable, Node] = {}
    for written in nodes:
        node = written.renamed(replacements)
        values: Sequence[Symbol | None] = node.outputs
        if _is_identity(node):
            values = node.inputs[:1]
        elif _is_repeatable(node):
            values = earlier.setdefault(_expression(node), node).outputs
        if values is node.outputs:
            kept.append(node)
        else:
            replacements.update(
                (s, v) for s, v in zip(node.outputs, values, strict=False) if s and v
            )
    return kept, replacements


def _is_identity(node: Node) -> bool:
    operation, inputs, (result, *others) = node
    if not (inputs and inputs[0] and result) or any(others):
        return False
    if isinstance(operation, View):
        return operation.keeps_all(inputs[0].spec)
    return isinstance(operation, cmd.dropout) and not operation.training


def _is_repeatable(node: Node) -> bool:
    """Another package's command may do more than compute. A fill is cheaper to redo than keep."""
    if isinstance(node.operation, View):
        return True
    if any(s and s.kind is Kind.BOUND for s in node.outputs):  # others read that very memory
        return False
    forward = node.operation.forward
    has_effects = isinstance(forward, Collective) or not is_built_in(type(forward))
    return any(node.inputs) and not (forward.is_random or has_effects)


def _expression(node: Node) -> Hashable:
    """Equal for nodes that compute the same. Commands are interned, but slices have no hash."""
    operation = node.operation.text if isinstance(node.operation, View) else node.operation
    return operation, tuple(map(_value, node.inputs)), tuple(s and s.spec for s in node.outputs)


def _value(symbol: Symbol | None) -> Hashable:
    if symbol and symbol.kind is Kind.CONSTANT and symbol.variable:
        value = symbol.variable.tensor
        # NumPy alone has no bfloat16.
        if value.size <= _LARGEST_COMPARED_CONSTANT and value.dtype is not DType.BFLOAT16:
            return symbol.spec, value.to("cpu").numpy().tobytes()
    return symbol

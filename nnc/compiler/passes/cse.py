"""Common-subexpression elimination (CSE), which also removes identities."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

from nnc import cmd
from nnc.core.dtypes import DType
from nnc.ir.function import Function
from nnc.ir.nodes import Node, specs_of
from nnc.ir.values import Kind, Value

# Exporters repeat scalars and short lists for each use, so small constants are compared by their
# contents. Comparing whole weights would be slow.
_LARGEST_COMPARED_CONSTANT = 64


def eliminate_common_subexpressions(function: Function) -> tuple[Function, dict[Value, Value]]:
    """Also returns the value that replaces each result of a removed node."""
    kept: list[Node] = []
    replacements: dict[Value, Value] = {}
    earlier: dict[Hashable, Node] = {}
    for original in function.nodes:
        node = original.renamed(replacements)
        values: Sequence[Value | None] = node.outputs
        if _is_identity(node):
            values = node.inputs[:1]
        # A node without inputs fills its output, which is cheaper to repeat than to keep alive.
        # A range is small, though, and sharing it lets layers share the masks that they make of it.
        elif node.is_pure and (any(node.inputs) or isinstance(node.operation, cmd.arange)):
            values = earlier.setdefault(_expression(node), node).outputs
        if values is node.outputs:
            kept.append(node)
        else:
            pairs = zip(node.outputs, values, strict=False)
            replacements.update((old, new) for old, new in pairs if old and new)
    outputs = {name: replacements.get(value, value) for name, value in function.outputs.items()}
    states = {
        name: state._replace(update=state.update and replacements.get(state.update, state.update))
        for name, state in function.states.items()
    }
    return dataclasses.replace(function, nodes=kept, outputs=outputs, states=states), replacements


def _is_identity(node: Node) -> bool:
    operation, inputs, (result, *others) = node
    if not (inputs and inputs[0] and result) or any(others):
        return False
    return operation.is_identity(inputs[0].spec)


def _expression(node: Node) -> Hashable:
    """A key that is equal for nodes that compute the same. Commands are interned."""
    operation = node.operation.text if node.operation.is_view else node.operation
    return operation, tuple(map(_operand, node.inputs)), specs_of(node.outputs)


def _operand(value: Value | None) -> Hashable:
    if not (value and value.kind is Kind.CONSTANT and value.variable):
        return value
    # NumPy can only read bfloat16 through an optional package.
    if value.spec.size > _LARGEST_COMPARED_CONSTANT or value.dtype is DType.BFLOAT16:
        return value
    return value.spec, value.variable.tensor.to("cpu").numpy().tobytes()

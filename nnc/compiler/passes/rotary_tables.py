"""Hoists the sines and cosines out of rotary embeddings, so that all layers share one table.

What is left of each `rotary_embedding` is a single element-wise step. It no longer depends on the
offset, so a decoder does not lower it again for each token.
"""

from __future__ import annotations

from collections.abc import Hashable

from nnc import cmd
from nnc.commands.rotary import rotary_tables, table_dtype
from nnc.core.dtypes import DType
from nnc.core.shapes import Spec
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Value


def hoist_rotary_tables(function: Function) -> Function:
    nodes: list[Node] = []
    known: dict[Hashable, tuple[Value, ...]] = {}

    def shared(node: Node) -> tuple[Value, ...]:
        """Appends `node`, unless an equal one came before, and returns the outputs to use."""
        key = node.operation, node.inputs, tuple(value.spec for value in node.results)
        if key not in known:
            known[key] = tuple(node.results)
            nodes.append(node)
        return known[key]

    for node in function.nodes:
        operation = node.operation
        rotary = None if operation.is_view else operation.forward
        first = int(operation.is_backward)  # the backward takes dy, and then the same inputs
        if not isinstance(rotary, cmd.rotary_embedding) or node.inputs[first + 2]:
            nodes.append(node)
            continue
        x, positions = node.inputs[first : first + 2]
        assert x
        if not positions:
            counted = Value(f"{x.name} positions", Spec(x.shape[-2:-1], DType.INT64))
            (positions,) = shared(Node(cmd.arange(rotary.offset), (), (counted,)))
        spec = Spec(rotary.table_shape(x.shape, positions.shape), table_dtype(x.dtype))
        tables = Value(f"{x.name} cos", spec), Value(f"{x.name} sin", spec)
        found = shared(Node(rotary_tables(rotary.base), (positions,), tables))
        inputs = (*node.inputs[: first + 1], None, *found, *node.inputs[first + 4 :])
        rest = rotary.replace(offset=0)
        nodes.append(Node(rest.backward if first else rest, inputs, node.outputs))
    return function.with_nodes(nodes)

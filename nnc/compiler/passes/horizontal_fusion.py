"""Horizontal fusion: merges independent nodes that are too small to be worth a launch each.

Those are the updates of a training step, of which each parameter has its own, and the products of
one token with several weights, such as the projections to queries, keys and values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.commands.fusion import GroupMember, fused, fused_horizontally, quantized_product
from nnc.commands.optimizers import scheduled
from nnc.ir.function import Function
from nnc.ir.nodes import Node, view_roots
from nnc.ir.values import Kind, Value

# A product of more rows than this fills a GPU alone. A named size may turn out to be 1.
_FEW_ROWS = 4
_GIVEN_TO_RUNS = (Kind.INPUT, Kind.STATE, Kind.BOUND, Kind.UPDATED)
_MERGED_UPDATES = (scheduled, cmd.datatype_conversion, cmd.data_transfer)


def fuse_horizontally(function: Function) -> Function:
    groups = [*_sibling_products(function), *_update_groups(function)]
    return function.with_nodes(_merged(nodes) if len(nodes) > 1 else nodes[0] for nodes in groups)


def _sibling_products(function: Function) -> list[list[Node]]:
    """Groups the products of one value with constant weights, in the place of the first."""
    # The views of stored weights go first, so that every product finds its own ready.
    views: list[list[Node]] = []
    produced = {value for node in function.nodes for value in node.results}
    read = {value for node in function.nodes for value in node.operands}
    stored = {value for value in read - produced if value.kind not in _GIVEN_TO_RUNS}
    groups: list[list[Node]] = []
    siblings: dict[Value, list[Node]] = {}
    for node in function.body:
        if node.operation.is_view and node.operands[0] in stored and not node.operation.names_sizes:
            views.append([node])
            stored.update(node.results)
        elif not (_is_small_product(node) and stored.issuperset(node.operands[1:])):
            groups.append([node])
        elif (x := node.operands[0]) in siblings:
            siblings[x].append(node)
        else:
            groups.append(siblings.setdefault(x, [node]))
    if all(len(nodes) == 1 for nodes in groups):
        return [[node] for node in function.body]
    return [*views, *groups]


def _is_small_product(node: Node) -> bool:
    operation = node.operation
    product = operation.product if isinstance(operation, fused | quantized_product) else operation
    if not isinstance(product, cmd.gemm):
        return False
    rows = [size for size in node.results[0].shape[:-1] if isinstance(size, int)]
    return math.prod(rows) <= _FEW_ROWS


def _update_groups(function: Function) -> list[list[Node]]:
    """Groups the updates of each command by how many others they must wait for."""
    roots = view_roots(function.nodes)
    written: dict[Value, int] = {}
    read: dict[Value, int] = {}
    groups: dict[tuple[int, type | int], list[Node]] = {}

    def memory(value: Value) -> Value:
        value = roots.get(value) or value
        return function.aliases.get(value, value)

    for index, node in enumerate(function.updates):
        sources, targets = list(map(memory, node.operands)), list(map(memory, node.results))
        earlier = [written.get(v, -1) for v in (*sources, *targets)] + [
            read.get(v, -1) for v in targets
        ]
        level = 1 + max(earlier)
        written.update(dict.fromkeys(targets, level))
        read.update({value: max(level, read.get(value, -1)) for value in sources})
        merges = isinstance(node.operation, _MERGED_UPDATES) and all(node.outputs)
        groups.setdefault((level, type(node.operation) if merges else index), []).append(node)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


def _merged(nodes: Sequence[Node]) -> Node:
    inputs = tuple(dict.fromkeys(value for node in nodes for value in node.operands))
    outputs = tuple(value for node in nodes for value in node.results)
    numbers: dict[Value | None, int] = {v: index for index, v in enumerate((*inputs, *outputs))}
    members = []
    for command, sources, targets in nodes:
        assert isinstance(command, Command)
        reads, writes = (tuple(map(numbers.get, side)) for side in (sources, targets))
        members.append(GroupMember(command, reads, writes, tuple(v and v.dtype for v in targets)))
    return Node(fused_horizontally(tuple(members)), inputs, outputs)

"""Element-wise fusion: merges element-wise nodes into groups that take one pass over memory.

A group runs in the place of its last member. It can therefore grow only until a node outside the
group reads one of its results.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from nnc import cmd
from nnc.commands.elementwise import Elementwise
from nnc.commands.framework.base import Command
from nnc.commands.fusion import GroupMember, fused_elementwise
from nnc.commands.quantization import Coding
from nnc.compiler.passes.rewriting import use_counts
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value

# A group this large spends little of its time on memory. The limit keeps the pass linear.
_LARGEST_GROUP = 24


@dataclass(eq=False)
class _Group:
    key: Hashable
    positions: list[int]
    is_open: bool = True


def fuse_elementwise(function: Function) -> Function:
    nodes, uses = function.nodes, use_counts(function)
    ending_at = {group.positions[-1]: group.positions for group in _groups(function.body)}
    grouped = {position for positions in ending_at.values() for position in positions}
    return function.with_nodes(
        _merged([nodes[p] for p in ending_at[position]], uses) if position in ending_at else node
        for position, node in enumerate(nodes)
        if position in ending_at or position not in grouped
    )


def _groups(nodes: Sequence[Node]) -> set[_Group]:
    producers: dict[Value | None, _Group] = {}
    last_unfusable = -1
    for position, node in enumerate(nodes):
        group = _Group(_fusion_key(node), [position])
        for source in dict.fromkeys(producers[v] for v in node.inputs if v in producers):
            if (
                source.is_open
                and source.key == group.key
                and len(source.positions) + len(group.positions) <= _LARGEST_GROUP
                and (source.positions[-1] > last_unfusable or _can_be_delayed(source, nodes))
            ):
                group.positions += source.positions
            source.is_open = False
        if group.key:
            group.positions.sort()
            producers.update((v, group) for p in group.positions for v in nodes[p].results)
        elif not node.operation.is_view:
            last_unfusable = position
    return {group for group in producers.values() if len(group.positions) > 1}


def _fusion_key(node: Node) -> Hashable:
    """What all members of a group must have in common, or None if `node` cannot be fused."""
    forward = node.operation.forward
    # A complex product reads neighbouring elements. A command that checks its values stays on its
    # own so that its error names the right node.
    if not isinstance(forward, Elementwise | Coding) or isinstance(forward, cmd.cmul):
        return None
    # 4-bit codes and groups do not line up with the elements.
    if isinstance(forward, Coding) and (forward.bits == 4 or forward.group):
        return None
    if forward.checks_values or forward.names_sizes:
        return None
    # All members have one shape, or some would be recomputed for each copy of a broadcast.
    operands, results = node.operands, node.results
    shape = results[0].shape
    if any(value.shape != shape for value in results):
        return None
    # Whether two differently named sizes agree shows only in a run, which the node must check.
    for value in operands:
        sizes = zip(reversed(value.shape), reversed(shape), strict=False)
        if value.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
            return None
    widths = [value.dtype.itemsize for value in (*operands, *results) if value.dtype.is_float]
    return shape, bool(widths), 8 in widths


def _can_be_delayed(group: _Group, nodes: Sequence[Node]) -> bool:
    """Whether moving the group past other nodes keeps no more tensors alive than before."""
    members = [nodes[position] for position in group.positions]
    written = {value for node in members for value in node.results}
    read = {value for node in members for value in node.operands}
    return sum(value.kind is Kind.COMPUTED for value in read - written) <= 1


def _merged(members: Sequence[Node], uses: Counter[Value | None]) -> Node:
    read = Counter(value for node in members for value in node.operands)
    written = dict.fromkeys(value for node in members for value in node.results)
    inputs = [value for value in read if value not in written]
    numbers: dict[Value | None, int] = {v: index for index, v in enumerate([*inputs, *written])}
    grouped = []
    for command, sources, targets in members:
        assert isinstance(command, Command)
        reads, writes = (tuple(map(numbers.get, side)) for side in (sources, targets))
        grouped.append(GroupMember(command, reads, writes, tuple(v and v.dtype for v in targets)))
    # The last result comes first, because messages name a node after its first output.
    results = tuple(value for value in reversed(written) if uses[value] > read[value])
    return Node(
        fused_elementwise(tuple(grouped), tuple(numbers[v] for v in results)),
        tuple(inputs),
        results,
    )

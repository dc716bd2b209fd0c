"""Joins element-wise nodes into chains, each of which takes one pass over memory.

A chain runs where its last link stood. So it can grow only until another node reads from it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from nnc import cmd
from nnc.commands.base import Command
from nnc.commands.elementwise import Elementwise
from nnc.commands.fusion import Link, chained
from nnc.graph.symbols import Kind, Node, Symbol
from nnc.graph.views import View

# By now memory traffic is a small part of the time. The limit keeps this pass linear.
_MOST_LINKS = 24


@dataclass(eq=False)
class _Chain:
    kind: Hashable
    positions: list[int]
    is_open: bool = True


def chain(nodes: Sequence[Node], outputs: Iterable[Symbol]) -> list[Node]:
    uses = Counter(symbol for node in nodes for symbol in node.inputs)
    uses.update(outputs)
    ending_at = {each.positions[-1]: each.positions for each in _chains(nodes)}
    linked = {position for positions in ending_at.values() for position in positions}
    return [
        _joined([nodes[p] for p in ending_at[position]], uses) if position in ending_at else node
        for position, node in enumerate(nodes)
        if position in ending_at or position not in linked
    ]


def _chains(nodes: Sequence[Node]) -> set[_Chain]:
    makers: dict[Symbol | None, _Chain] = {}
    last_other_work = -1
    for position, node in enumerate(nodes):
        grown = _Chain(_kind(node), [position])
        for source in dict.fromkeys(makers[symbol] for symbol in node.inputs if symbol in makers):
            if (
                source.is_open
                and source.kind == grown.kind
                and len(source.positions) + len(grown.positions) <= _MOST_LINKS
                and (source.positions[-1] > last_other_work or _can_wait(source, nodes))
            ):
                grown.positions += source.positions
            source.is_open = False
        if grown.kind:
            grown.positions.sort()
            makers.update((s, grown) for p in grown.positions for s in nodes[p].outputs if s)
        elif not isinstance(node.operation, View):
            last_other_work = position
    return {each for each in makers.values() if len(each.positions) > 1}


def _kind(node: Node) -> Hashable:
    """What the links of a chain have in common, or None for a node that can be none."""
    command = node.operation
    if isinstance(command, View) or not isinstance(forward := command.forward, Elementwise):
        return None
    # A complex product reads the elements beside its own, and a refusal must name its own node.
    if isinstance(forward, cmd.cmul) or forward.checks_values or command.names_sizes:
        return None
    inputs, outputs = (list(filter(None, side)) for side in (node.inputs, node.outputs))
    # One shape for all links means that none is computed once for each copy of a broadcast.
    shape = outputs[0].shape
    if any(symbol.shape != shape for symbol in outputs):
        return None
    # Names that only a run can show to agree are left for their own node to refuse.
    for symbol in inputs:
        sizes = zip(reversed(symbol.shape), reversed(shape), strict=False)
        if symbol.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
            return None
    widths = [symbol.dtype.itemsize for symbol in (*inputs, *outputs) if symbol.dtype.is_float]
    return shape, bool(widths), 8 in widths


def _can_wait(chain: _Chain, nodes: Sequence[Node]) -> bool:
    """Whether running later, after other work, keeps no more tensors alive meanwhile."""
    members = [nodes[position] for position in chain.positions]
    made = {symbol for node in members for symbol in node.outputs if symbol}
    read = {symbol for node in members for symbol in node.inputs if symbol}
    return sum(symbol.kind is Kind.COMPUTED for symbol in read - made) <= 1


def _joined(members: Sequence[Node], uses: Counter[Symbol | None]) -> Node:
    read = Counter(symbol for node in members for symbol in node.inputs if symbol)
    made = dict.fromkeys(symbol for node in members for symbol in node.outputs if symbol)
    inputs = [symbol for symbol in read if symbol not in made]
    values: dict[Symbol | None, int] = {s: value for value, s in enumerate([*inputs, *made])}
    links = []
    for command, sources, targets in members:
        assert isinstance(command, Command)
        reads, writes = (tuple(map(values.get, side)) for side in (sources, targets))
        links.append(Link(command, reads, writes, tuple(s and s.dtype for s in targets)))
    # The last comes first, since a node goes by the name of its first output.
    results = tuple(symbol for symbol in reversed(made) if uses[symbol] > read[symbol])
    return Node(chained(tuple(links), tuple(values[s] for s in results)), tuple(inputs), results)

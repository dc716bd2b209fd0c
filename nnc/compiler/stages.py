"""Splits a function into stages, between which the host reads the computed dimensions.

Commands are lowered for exact shapes, so a node cannot be prepared before the sizes that it uses
are known. The level of a dimension is the length of the longest chain of dimensions that must be
read before it. One stage computes all dimensions of a level, so there are as few stages as
possible. Each computes only what its dimensions need. The last stage has all the rest, including
every write to a variable, and so a size that is refused changes nothing.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from nnc.core import dims
from nnc.ir.dimensions import definitions, names_used
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Value


class Stage(NamedTuple):
    function: Function
    carried: Sequence[Value]
    """The results of earlier stages that this one reads, beside the whole function's arguments."""
    uses: Sequence[str]
    """The dimensions of earlier stages that this one needs."""
    defines: Mapping[str, Value]
    """The dimensions to read afterwards, each with the output that holds it."""
    released: Sequence[Value]
    """Those of `carried` that no later stage reads."""


def split_into_stages(function: Function) -> list[Stage]:
    """Returns no stages for a function that uses no computed dimension."""
    if not (levels := _levels(function.nodes)):
        return []
    done: set[Value] = set()
    bodies = []
    for wanted in (*(level.values() for level in levels), function.results):
        bodies.append(nodes := _needed(function.nodes, wanted, done))
        # A view is repeated in each stage that reads it. That is free, and weights stay constants.
        done.update(v for n in nodes if not n.operation.is_view for v in n.results)

    stages: list[Stage] = []
    computed = {name for level in levels for name in level}
    read_later: set[Value] = set()
    for nodes, level in zip(reversed(bodies), [{}, *reversed(levels)], strict=True):
        written = dict.fromkeys(value for node in nodes for value in node.results)
        read = [value for node in nodes for value in node.operands]
        own = function.with_nodes(nodes)
        if stages:
            kept = [v for v in written if v in read_later or v in level.values()]
            outputs = {str(position): value for position, value in enumerate(kept)}
            own = dataclasses.replace(function.returning(), nodes=nodes, outputs=outputs)
        else:
            read += function.results
        carried = [v for v in dict.fromkeys(read) if v in done and v not in written]
        released = [value for value in carried if value not in read_later]
        read_later.update(carried)
        used = computed & _names_in(nodes, carried)
        stages.append(Stage(own, carried, sorted(used), level, released))
    return stages[::-1]


def _levels(nodes: Sequence[Node]) -> list[dict[str, Value]]:
    """Groups the dimensions that some node uses by their level."""
    if not (defined := definitions(nodes)):
        return []
    producers = {value: node for node in nodes for value in node.results}
    earliest: dict[Value, int] = {}
    used: set[str] = set()
    # Passes order nodes by their operands alone, so a use may precede its definition.
    pending = list(producers)[::-1]
    while pending:
        if (value := pending[-1]) in earliest:
            pending.pop()
            continue
        node = producers[value]
        used |= (names := defined.keys() & names_used(node))
        waits = [(source, 0) for source in node.operands if source in producers]
        waits += [(defined[name].results[0], 1) for name in names]
        if unknown := [source for source, _ in waits if source not in earliest]:
            pending += unknown
        else:
            earliest[value] = max((earliest[source] + gap for source, gap in waits), default=0)
    levels: defaultdict[int, dict[str, Value]] = defaultdict(dict)
    for name, node in defined.items():
        if name in used:
            levels[earliest[node.results[0]]][name] = node.results[0]
    return [levels[level] for level in sorted(levels)]


def _needed(nodes: Sequence[Node], wanted: Iterable[Value], done: Container[Value]) -> list[Node]:
    live, kept = set(wanted), []
    for node in reversed(nodes):
        if any(value in live and value not in done for value in node.results):
            live.update(node.operands)
            kept.append(node)
    return kept[::-1]


def _names_in(nodes: Sequence[Node], values: Sequence[Value]) -> frozenset[str]:
    """Includes the names in carried values, since a copy of one is lowered from its spec."""
    return dims.names(tuple(value.shape for value in values)).union(*map(names_used, nodes))

"""Splits a function into stages, between which the host reads the computed dimensions.

Commands are lowered for exact shapes, so a node cannot be prepared before the sizes that it uses
are known. The level of a dimension is the length of the longest chain of dimensions that must be
read before it. One stage computes all dimensions of a level, so there are as few stages as
possible. Each computes only what its dimensions need. The last stage has all the rest, including
every write to a variable, and so a size that is refused changes nothing. Earlier stages may append
to a state, which leaves its old contents as they are.

A branch or loop whose shapes vary as it runs belongs to no stage. The host runs it between two.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nnc.commands.dimensions import dimension
from nnc.core import dims
from nnc.ir.control import ControlFlow
from nnc.ir.dimensions import definitions, names_used
from nnc.ir.function import Function
from nnc.ir.nodes import Node, needed_nodes, producers_of
from nnc.ir.values import Kind, Value


class Stage(NamedTuple):
    function: Function
    carried: Sequence[Value]
    """The values from earlier stages that this one reads, beside the whole function's arguments."""
    uses: Sequence[str]
    """The computed dimensions that this one needs."""
    then: Sequence[Node]
    """For the host to do afterwards: the dimensions to read, and the branches and loops to run."""
    released: Sequence[Value]
    """The values that nothing needs after that."""


def split_into_stages(function: Function) -> list[Stage]:
    """Returns no stages for a function that uses no computed dimension."""
    if not (levels := _levels(function.nodes)):
        return []
    done: set[Value] = set()
    bodies = []
    for level in (*levels, []):
        wanted = [v for node in level for v in host_operands(node)] if level else function.results
        nodes = needed_nodes(function.nodes, wanted, done)
        written = {value for node in nodes for value in node.results}
        read = [value for node in nodes for value in node.operands]
        if not level:
            read += wanted
        carried = [value for value in dict.fromkeys(read) if value in done and value not in written]
        new = [v for v in wanted if _is_weight(v) or (v.kind is Kind.COMPUTED and v not in done)]
        bodies.append((level, nodes, carried, new))
        # A view is repeated in each stage that reads it. That is free, and weights stay constants.
        done.update(v for n in (*nodes, *level) if not n.operation.is_view for v in n.results)

    stages: list[Stage] = []
    computed = definitions(function.nodes).keys()
    read_later: set[Value] = set()
    for level, nodes, carried, wanted in reversed(bodies):
        own = function.with_nodes(nodes)
        on_host = [value for node in level for value in host_operands(node)]
        if level:
            made = [v for n in nodes if not n.operation.is_view for v in n.results]
            kept = dict.fromkeys([*wanted, *(value for value in made if value in read_later)])
            appends = {v: function.aliases[v] for v in made if v in function.aliases}
            returned = (value for value in kept if value not in appends)
            outputs = {str(position): value for position, value in enumerate(returned)}
            own = dataclasses.replace(
                function.returning(), nodes=nodes, outputs=outputs, aliases=appends
            )
        released = [value for value in (*carried, *on_host) if value not in read_later]
        read_later.update(carried, on_host)
        # A carried value may have to be copied, and a copy is lowered from its spec.
        names = dims.names(tuple(value.shape for value in carried)).union(*map(names_used, nodes))
        stages.append(Stage(own, carried, sorted(computed & names), level, released))
    return stages[::-1]


def host_operands(node: Node) -> list[Value]:
    """What the host needs as tensors for one of a stage's `then`. Bodies read weights in place."""
    if not isinstance(node.operation, ControlFlow):
        return node.results
    own = node.operation.operands(node.inputs)
    return [*own, *(value for value in node.operands[len(own) :] if not _is_weight(value))]


def _is_weight(value: Value) -> bool:
    return value.kind in (Kind.PARAMETER, Kind.CONSTANT)


def _is_for_host(node: Node) -> bool:
    return isinstance(node.operation, ControlFlow) and bool(node.operation.fresh)


def _levels(nodes: Sequence[Node]) -> list[list[Node]]:
    """Groups the nodes that the host must attend to, by the first stage after which it can."""
    if not (defined := definitions(nodes)):
        return []
    producers = producers_of(nodes)
    earliest: dict[Value | None, int] = {}
    used: set[str] = set()
    # Passes order nodes by their operands alone, so a use may precede its definition.
    pending = list(producers)[::-1]
    while pending:
        if (value := pending[-1]) in earliest:
            pending.pop()
            continue
        node = producers[value]
        used |= (names := defined.keys() & names_used(node))
        waits = [(x, _is_for_host(producers[x])) for x in node.operands if x in producers]
        waits += [(defined[name].results[0], True) for name in names]
        if unknown := [source for source, _ in waits if source not in earliest]:
            pending += unknown
        else:
            earliest[value] = max((earliest[source] + gap for source, gap in waits), default=0)
    levels: defaultdict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        operation = node.operation
        if _is_for_host(node) or (isinstance(operation, dimension) and operation.called in used):
            levels[earliest[node.results[0]]].append(node)
    return [levels[level] for level in sorted(levels)]

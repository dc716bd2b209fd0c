"""Dead-code elimination (DCE)."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from nnc.core import dims
from nnc.ir.dimensions import definitions, names_used
from nnc.ir.function import Function
from nnc.ir.nodes import Node, V, producers_of
from nnc.ir.states import State
from nnc.ir.values import Kind, Value


def eliminate_dead_code(function: Function) -> Function:
    return function.with_nodes(live_nodes(function.nodes, function.results))


def remove_unused(function: Function, inputs: bool = False) -> Function:
    """Eliminates dead code, and drops the variables, and optionally inputs, that nothing reads.

    With `inputs`, the states that the outputs do not depend on in any run are dropped as well.
    """
    if inputs:
        function = dataclasses.replace(function, states=_observable_states(function))
    nodes = live_nodes(function.nodes, function.results)
    used = {*function.results, *(value for node in nodes for value in node.inputs)}
    kept = {name: value for name, value in function.inputs.items() if value in used or not inputs}
    return dataclasses.replace(
        function,
        inputs=kept,
        variables=[value for value in function.variables if value in used],
        nodes=nodes,
        preprocessing={name: how for name, how in function.preprocessing.items() if name in kept},
    )


def _observable_states(function: Function) -> dict[str, State]:
    found: dict[str, State] = {}
    while True:
        results = dataclasses.replace(function, states=found).results
        nodes = live_nodes(function.nodes, results)
        read = {*results, *(value for node in nodes for value in node.operands)}
        read |= {state.value for state in found.values()}
        # A node may use only the size of a state, such as the length of a cache for a position.
        sizes = {name for node in nodes for name in node.operation.size_names}
        sizes |= dims.names(tuple(value.shape for value in read))
        given = [value for value in function.arguments if value in read or value.kind is Kind.INPUT]
        sizes -= dims.names(tuple(value.shape for value in given))
        needed = {
            name: state
            for name, state in function.states.items()
            if state.value in read or sizes & dims.names(state.value.shape)
        }
        if len(needed) == len(found):
            return needed
        found = needed


def live_nodes(nodes: Sequence[Node[V]], results: Iterable[Value]) -> list[Node[V]]:
    """The nodes that `results` depend on, without the optional outputs that nothing reads."""
    live: set[Value | None] = {*results}
    if defined := definitions(nodes):
        live |= _needed_with_definitions(nodes, live, defined)
    kept = []
    for node in reversed(nodes):
        if not live.isdisjoint(written := node.results):
            live.update(node.inputs)
            kept.append(node if live.issuperset(written) else _without_dead_outputs(node, live))
    return kept[::-1]


def _needed_with_definitions(
    nodes: Sequence[Node], results: Iterable[Value | None], defined: Mapping[str, Node]
) -> set[Value | None]:
    """Follows names as well as operands. After a pass, a use may precede its definition."""
    producers = producers_of(nodes)
    needed, pending = set(), list(results)
    while pending:
        if (value := pending.pop()) not in needed and (node := producers.get(value)):
            needed.add(value)
            pending += node.operands
            pending += (defined[name].results[0] for name in defined.keys() & names_used(node))
    return needed


def _without_dead_outputs(node: Node[V], live: Collection[Value | None]) -> Node[V]:
    outputs = (
        None if slot.optional and value not in live else value
        for slot, value in zip(node.call().output_slots, node.outputs, strict=True)
    )
    return node._replace(outputs=tuple(outputs))

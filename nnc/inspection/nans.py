"""Finds where the first NaN of a run comes from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnc import cmd
from nnc.compiler.executable import Task
from nnc.core.creation import tensor
from nnc.core.dtypes import Array
from nnc.core.errors import Error
from nnc.core.shapes import format_shape
from nnc.core.tensor import Tensor
from nnc.graph.graph import Graph
from nnc.graph.plan import Plan
from nnc.inspection import arguments
from nnc.inspection.node_runner import NodeRunner
from nnc.inspection.provenance import ProvenanceTracer
from nnc.ir.builder import Builder
from nnc.ir.control import ControlFlow, Loop
from nnc.ir.dimensions import definitions
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value


@dataclass(frozen=True)
class FirstNaN:
    name: str
    """The symbol that holds it."""
    kind: str
    """One of node, input, parameter, constant and state."""
    command: str | None
    index: tuple[int, ...]
    """The index of the first NaN in row-major order."""
    count: int
    infinity: str | None = None
    """If the node read an infinity, the symbol in which that infinity first appeared."""
    inside: tuple[str, ...] = ()
    """The branches and the rounds of loops, counted from 0, in which the node ran."""

    def __str__(self) -> str:
        place = f"at {format_shape(self.index)}" + f" and {self.count - 1:,} more" * (
            self.count > 1
        )
        if self.command is None:
            return f"{self.kind} {self.name!r} holds NaN {place}"
        cause = f", from an infinity that began in {self.infinity!r}" if self.infinity else ""
        around = "".join(f"{each}: " for each in self.inside)
        return f"{around}node {self.name!r}: {self.command} makes the first NaN, {place}{cause}"


def find_nan(subject: Graph | Plan, inputs: Mapping[str, Any] | None = None) -> FirstNaN | None:
    """Run a plan, or a graph as it is written, node by node until something holds a NaN.

    Inputs, weights and the first contents of states are looked at first. A trainer's parameters
    and state stay as they are.
    """
    plan = arguments.as_plan(subject, optimize=False)
    try:
        runner = NodeRunner(plan, {} if inputs is None else inputs)
    except Error:
        # A NaN makes nonsense of a size that is computed from it, so look before each such size.
        for node in definitions(plan.executor.source.nodes).values():
            before = Graph.from_function(plan.executor.source.returning(*node.operands))
            if found := find_nan(before, inputs):
                return found
        raise
    tracer = ProvenanceTracer(plan)
    aliases = _aliases(plan.nodes)
    infinities: dict[Value | None, str] = {}  # for each symbol with one, where it began
    for step in _values(plan, runner, inputs or {}):
        if isinstance(step, int):
            if found := _search_bodies(runner, step, tracer):
                return found
            continue
        task, symbol, value = step
        if not symbol.dtype.is_float or np.isfinite(array := _on_host(value)).all():
            continue
        name, read = tracer.name(symbol), task.node.operands if task else []
        for each in read:
            read += [source for source in aliases.get(each, ()) if source not in read]
        infinity = next((infinities[s] for s in read if s in infinities), None)
        if not (nans := np.isnan(array)).any():
            infinities[symbol] = infinity or name
            continue
        index = tuple(map(int, np.unravel_index(nans.argmax(), nans.shape)))
        if task is None:
            return FirstNaN(name, _kind(symbol, plan.graph), None, index, int(nans.sum()), infinity)
        command = tracer.within(task.path).of(task.node).command
        inside = tuple(
            _place(node, role, runner.rounds.get(node.results[0]), tracer)
            for node, role in task.path
        )
        return FirstNaN(name, "node", command, index, int(nans.sum()), infinity, inside)
    return None


def _search_bodies(runner: NodeRunner, task: int, tracer: ProvenanceTracer) -> FirstNaN | None:
    """Searches each run of a body of a branch or a loop that the host drives."""
    node = runner.host_node(task)
    for call, body, feed in runner.body_calls(task):
        if found := find_nan(body, feed):
            finished = call.rounds if isinstance(node.operation, Loop) else None
            return replace(found, inside=(_place(node, call.role, finished, tracer), *found.inside))
    return None


def _place(node: Node, role: str, finished: int | None, tracer: ProvenanceTracer) -> str:
    """`finished` counts the rounds, if `node` is a loop."""
    if finished is not None:
        role = f"round {finished}" if role == "body" else f"the test before round {finished}"
    return f"{node.operation.title} {tracer.name(node.results[0])!r}, {role}"


def _aliases(nodes: Sequence[Node]) -> dict[Value, list[Value]]:
    """Maps each value that no command writes to those whose elements it may hold."""
    found: dict[Value, list[Value]] = {}
    for node in nodes:
        operation, pairs = node.operation, []
        if operation.is_view:
            pairs = [(node.results[0], node.operands[0])]
        elif isinstance(operation, ControlFlow):
            carried = operation.carried if isinstance(operation, Loop) else 0
            if isinstance(operation, Loop):
                pairs += zip(node.results, operation.split(node.inputs)[1], strict=False)
            for role, body in zip(operation.roles, operation.bodies, strict=True):
                found |= _aliases(body.nodes)
                pairs += zip(body.arguments[:carried], node.results, strict=False)
                pairs += zip(body.arguments[carried:][::-1], node.operands[::-1], strict=False)
                if role != "test":
                    pairs += zip(node.results, body.outputs.values(), strict=True)
        for value, source in pairs:
            found.setdefault(value, []).append(source)
    return found


def _values(
    plan: Plan, runner: NodeRunner, inputs: Mapping[str, Any]
) -> Iterator[tuple[Task | None, Value, Tensor] | int]:
    """Yields the run's inputs, weights and states, then runs each node and yields its outputs.

    Before the outputs of a branch or a loop that the host drives, it yields that task's number.
    """
    source = plan.executor.source
    first_contents = {state.value: state.initial for state in source.states.values()}
    read = (symbol for node in source.nodes for symbol in node.inputs)
    for symbol in dict.fromkeys([*read, *source.results]):
        if symbol and symbol.variable:
            yield None, symbol, symbol.variable.tensor
        elif symbol and symbol.kind is Kind.INPUT and symbol.name in inputs:
            yield None, symbol, tensor(inputs[symbol.name], symbol.dtype)
        elif symbol and (initial := first_contents.get(symbol)) is not None:
            yield None, symbol, initial
    for index, _, _ in runner.walk():
        if index in runner.on_host:
            yield index
        for symbol, value in runner.run(index).items():
            yield runner.executable.tasks[index], symbol, value


def _kind(symbol: Value, graph: Builder) -> str:
    if symbol.kind is Kind.UPDATED:
        return "parameter" if symbol.name in graph.parameters else "state"
    return "input" if symbol.kind is Kind.BOUND else symbol.kind.value


def _on_host(value: Tensor) -> Array:
    """Returns an array, with 16-bit floats widened since NumPy alone has no bfloat16."""
    value = value.to("cpu")
    narrow = value.dtype.itemsize < 4
    return (cmd.datatype_conversion("float32")(value) if narrow else value).numpy()

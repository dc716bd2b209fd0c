"""Finds where the first NaN of a run comes from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnc import cmd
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
from nnc.ir.dimensions import definitions
from nnc.ir.nodes import Node, view_roots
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

    def __str__(self) -> str:
        place = f"at {format_shape(self.index)}" + f" and {self.count - 1:,} more" * (
            self.count > 1
        )
        if self.command is None:
            return f"{self.kind} {self.name!r} holds NaN {place}"
        cause = f", from an infinity that began in {self.infinity!r}" if self.infinity else ""
        return f"node {self.name!r}: {self.command} makes the first NaN, {place}{cause}"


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
    roots = view_roots(plan.nodes)
    infinities: dict[Value | None, str] = {}  # for each symbol with one, where it began
    for node, symbol, value in _values(plan, runner, inputs or {}):
        if not symbol.dtype.is_float or np.isfinite(array := _on_host(value)).all():
            continue
        name, read = tracer.name(symbol), [roots.get(s, s) for s in (node.inputs if node else ())]
        infinity = next((infinities[s] for s in read if s in infinities), None)
        if not (nans := np.isnan(array)).any():
            infinities[symbol] = infinity or name
            continue
        index = tuple(map(int, np.unravel_index(nans.argmax(), nans.shape)))
        kind = "node" if node else _kind(symbol, plan.graph)
        command = node and tracer.of(node).command
        return FirstNaN(name, kind, command, index, int(nans.sum()), infinity)
    return None


def _values(
    plan: Plan, runner: NodeRunner, inputs: Mapping[str, Any]
) -> Iterator[tuple[Node | None, Value, Tensor]]:
    """Yields the run's inputs, weights and states, then runs each node and yields its outputs."""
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
    for index, task in enumerate(runner.executable.tasks):
        for symbol, value in runner.run(index).items():
            yield task.node, symbol, value


def _kind(symbol: Value, graph: Builder) -> str:
    if symbol.kind is Kind.UPDATED:
        return "parameter" if symbol.name in graph.parameters else "state"
    return "input" if symbol.kind is Kind.BOUND else symbol.kind.value


def _on_host(value: Tensor) -> Array:
    """Returns an array, with 16-bit floats widened since NumPy alone has no bfloat16."""
    value = value.to("cpu")
    narrow = value.dtype.itemsize < 4
    return (cmd.datatype_conversion("float32")(value) if narrow else value).numpy()

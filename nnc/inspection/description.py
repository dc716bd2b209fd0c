"""Describes a graph's nodes with their shapes, parameter counts and FLOPs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nnc.compiler.executable import Path, node_key
from nnc.core import dims
from nnc.core.shapes import Spec
from nnc.graph.graph import Graph
from nnc.graph.plan import Plan
from nnc.inspection import arguments, drawing, notebook, text
from nnc.inspection.provenance import Provenance, ProvenanceTracer
from nnc.ir.control import ControlFlow, Loop
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value


@dataclass(frozen=True)
class NodeFacts(Provenance):
    inputs: tuple[str, ...]
    outputs: Mapping[str, Spec]
    parameters: int
    """The number of elements in its parameters. A shared one counts at its first reader."""
    flops: int | None
    """A branch counts its dearest body, and a loop all the rounds that it can have, or else one."""
    bodies: Sequence[BodyFacts] = ()


@dataclass(frozen=True)
class BodyFacts:
    """One body of a branch or a loop. What it uses from outside keeps its name."""

    role: str
    arguments: Mapping[str, Spec]
    nodes: Sequence[NodeFacts]
    results: tuple[str, ...]


def _with_bodies(nodes: Sequence[NodeFacts]) -> Iterator[NodeFacts]:
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from _with_bodies(body.nodes)


@dataclass(frozen=True, eq=False)
class Description:
    """The result of `describe`. Printing it gives a table.

    FLOPs and the arena are None if a dimension has no given size and the graph refuses size 1.
    """

    inputs: Mapping[str, Spec]
    nodes: Sequence[NodeFacts] = field(repr=False)
    outputs: Mapping[str, str]
    """For each output, the name of its symbol in `nodes`, `inputs` or `states`."""
    sizes: Mapping[str, int]
    """The size of each named dimension, as used for FLOPs and the arena."""
    parameters: int
    flops: int | None
    arena_bytes: int | None
    states: Mapping[str, Spec] = field(default_factory=dict)
    updates: Mapping[str, str] = field(default_factory=dict)
    """For each state that has an update, the name of that symbol."""

    def table(self) -> str:
        rows = [["node", "command", "output", "parameters", "FLOPs", "weights", "covers"]]
        rows += [[name, "input", str(spec), "", "", "", ""] for name, spec in self.inputs.items()]
        for name, spec in self.states.items():
            role = f"state, then {self.updates[name]}" if name in self.updates else "state"
            rows.append([name, role, str(spec), "", "", "", ""])
        for node in _with_bodies(self.nodes):
            counts = Counter(map(str, node.outputs.values())).items()
            specs = ", ".join(
                spec if count == 1 else f"{count} of {spec}" for spec, count in counts
            )
            figures = (f"{count:,}" if count else "" for count in (node.parameters, node.flops))
            name, command, weights, covers = node.cells()
            rows.append([name, command, specs, *figures, weights, covers])
        return f"{text.table(rows, ('parameters', 'FLOPs'))}\n\n{self._footer()}"

    def dot(self) -> str:
        """A drawing in the DOT language."""
        return drawing.dot(self)

    def svg(self) -> str:
        """The same drawing, laid out by Graphviz."""
        return drawing.svg(self.dot())

    def __str__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return notebook.table_html(self.table())

    def _footer(self) -> str:
        counts = f"{len(self.nodes):,} nodes, {self.parameters:,} parameter elements"
        sizes = arguments.format_sizes(self.sizes)
        if self.flops is None or self.arena_bytes is None:
            return f"{counts}; FLOPs and the arena need other sizes than {sizes}"
        flops, arena = text.quantity(self.flops, "FLOP"), text.quantity(self.arena_bytes, "B")
        return f"{counts}; {flops} and an arena of {arena}" + (sizes and f" with {sizes}")


def describe(
    subject: Graph | Plan,
    inputs: Mapping[str, Any] | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
) -> Description:
    """The nodes of a plan, or those that a graph's outputs need, as they are written.

    Named dimensions take their sizes from `sizes` and `inputs`. The others keep their names in
    shapes, and count as 1 in figures, or as in a new session if only states have them.
    """
    plan = arguments.as_plan(subject, optimize=False)
    function, tracer = plan.executor.function, ProvenanceTracer(plan)
    known = arguments.known_sizes(plan, inputs, sizes)
    counted = arguments.with_default_sizes(plan, known)
    shown = {name: known.get(name, size) for name, size in plan.dimensions.items()}
    try:
        executable = plan.schedule_for(counted)
    except arguments.SIZE_ERRORS:
        if counted == known:
            raise
        executable = None  # the graph needs more than the assumed size of 1
    flops: Counter[object] = Counter()
    for task in executable.tasks if executable else ():
        flops[node_key(task.node, task.path)] += task.call.flops if task.call else 0
    captured: dict[Value, Value] = {}

    def name(value: Value) -> str:
        return name(captured[value]) if value in captured else tracer.name(value)

    def specs(symbols: Sequence[Value | None]) -> dict[str, Spec]:
        return {name(s): arguments.with_sizes(s.spec, shown) for s in symbols if s}

    def bodies_of(node: Node, control: ControlFlow, path: Path) -> Iterator[BodyFacts]:
        for role, body in zip(control.roles, control.bodies, strict=True):
            own = len(body.inputs) - control.captures
            captured.update(zip(body.arguments[own:][::-1], node.operands[::-1], strict=False))
            inner = [facts(each, (*path, (node, role))) for each in body.nodes]
            results = tuple(map(name, body.outputs.values()))
            yield BodyFacts(role, specs(body.arguments[:own]), inner, results)

    def facts(node: Node, path: Path) -> NodeFacts:
        operation, provenance = node.operation, tracer.within(path).of(node)
        bodies = [*bodies_of(node, operation, path)] if isinstance(operation, ControlFlow) else []
        costs = [sum(each.flops or 0 for each in body.nodes) for body in bodies]
        cost = max(costs, default=flops[node_key(node, path)])
        if isinstance(operation, Loop) and executable:
            rounds = 1 if operation.length is None else dims.substitute(operation.length, counted)
            cost = sum(costs) * rounds
        inner = sum(each.parameters for body in bodies for each in body.nodes)
        return NodeFacts(
            **vars(provenance),
            inputs=tuple(specs(node.inputs)),
            outputs=specs(node.outputs),
            parameters=inner + sum(uncounted.pop(each, 0) for each in provenance.weights),
            flops=cost if executable else None,
            bodies=tuple(bodies),
        )

    uncounted = {name: plan.graph[name].spec.size for name in plan.graph.parameters}
    nodes = [facts(node, ()) for node in function.nodes]
    bound = [s for node in plan.nodes for s in node.inputs if s and s.kind is Kind.BOUND]
    return Description(
        inputs=specs([*function.inputs.values(), *bound]),
        nodes=nodes,
        outputs={name: tracer.name(function.outputs[name]) for name in plan.outputs},
        sizes=counted,
        parameters=sum(node.parameters for node in nodes),
        flops=sum(node.flops or 0 for node in nodes) if executable else None,
        arena_bytes=executable.arena_bytes if executable else None,
        states=specs([state.value for state in function.states.values()]),
        updates={name: tracer.name(s.update) for name, s in function.states.items() if s.update},
    )

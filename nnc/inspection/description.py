"""Describes a graph's nodes with their shapes, parameter counts and FLOPs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nnc.core.shapes import Spec
from nnc.graph.graph import Graph
from nnc.graph.plan import Plan
from nnc.inspection import arguments, drawing, notebook, text
from nnc.inspection.provenance import Provenance, ProvenanceTracer
from nnc.ir.values import Kind, Value


@dataclass(frozen=True)
class NodeFacts(Provenance):
    inputs: tuple[str, ...]
    outputs: Mapping[str, Spec]
    parameters: int
    """The number of elements in its parameters. A shared one counts at its first reader."""
    flops: int | None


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
        for node in self.nodes:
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
    flops: Counter[tuple[Value | None, ...]] = Counter()
    for node, call, _ in executable.tasks if executable else ():
        flops[node.outputs] += call.flops

    def specs(symbols: Sequence[Value | None]) -> dict[str, Spec]:
        return {tracer.name(s): arguments.with_sizes(s.spec, shown) for s in symbols if s}

    uncounted = {name: plan.graph[name].spec.size for name in plan.graph.parameters}
    nodes = []
    for node in function.nodes:
        provenance = tracer.of(node)
        nodes.append(
            NodeFacts(
                **vars(provenance),
                inputs=tuple(specs(node.inputs)),
                outputs=specs(node.outputs),
                parameters=sum(uncounted.pop(name, 0) for name in provenance.weights),
                flops=flops[node.outputs] if executable else None,
            )
        )
    bound = [s for node in plan.nodes for s in node.inputs if s and s.kind is Kind.BOUND]
    return Description(
        inputs=specs([*function.inputs.values(), *bound]),
        nodes=nodes,
        outputs={name: tracer.name(function.outputs[name]) for name in plan.outputs},
        sizes=counted,
        parameters=sum(node.parameters for node in nodes),
        flops=flops.total() if executable else None,
        arena_bytes=executable.arena_bytes if executable else None,
        states=specs([state.value for state in function.states.values()]),
        updates={name: tracer.name(s.update) for name, s in function.states.items() if s.update},
    )

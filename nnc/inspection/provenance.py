"""Traces the nodes of a plan back to those that the user wrote."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

from nnc.compiler.executable import Path
from nnc.compiler.passes.constant_folding import constant_values
from nnc.graph.plan import Plan
from nnc.inspection import text
from nnc.ir.control import ControlFlow
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value

_STORED = (Kind.PARAMETER, Kind.CONSTANT, Kind.UPDATED)


@dataclass(frozen=True)
class Provenance:
    name: str
    """The name of the node's first output."""
    commands: tuple[str, ...]
    """The titles of its commands, of which a fused node has several."""
    covers: tuple[str, ...]
    """The names of the graph's nodes whose work this one does, in order."""
    weights: tuple[str, ...]
    """The parameters and constants that the covered nodes read, even if folded, largest first."""
    inside: tuple[str, ...] = field(default=(), kw_only=True)
    """The branches and loops around it, the outermost first, each as its name and the body's."""

    @property
    def command(self) -> str:
        return " + ".join(text.abridged(self.commands))

    def cells(self) -> tuple[str, str, str, str]:
        """Returns the table cells for name, command, weight and covered nodes.

        The largest weight is shown because it identifies the layer of a node without a name.
        """
        covers = ", ".join(self.covers) if len(self.covers) > 1 else ""
        name = f"{self.inside[-1]}: {self.name}" if self.inside else self.name
        return "  " * len(self.inside) + name, self.command, "".join(self.weights[:1]), covers


class ProvenanceTracer:
    """Finds the source nodes of an optimised node, without any records from the passes.

    It walks the source graph back from the node's outputs, up to values that the plan still has.
    """

    def __init__(self, plan: Plan) -> None:
        written, outputs = plan.executor.source.body, plan.executor.function.outputs
        self._replacements = plan.replacements
        self._aliases = {outputs[name]: name for name in reversed(list(plan.outputs))}
        self._boundary = constant_values(plan.executor.source)
        self._boundary.update(s for node in plan.nodes for s in node.outputs if s)
        self._weights: dict[Value, dict[Value, None]] = {}
        self._inside: tuple[str, ...] = ()
        self._index(written)

    def within(self, path: Path) -> ProvenanceTracer:
        """The tracer for the nodes of a body."""
        if not path:
            return self
        (node, role), *rest = path
        if (key := (node.outputs, role)) not in self._bodies:
            self._bodies[key] = self._for_body(node, role)
        return self._bodies[key].within(tuple(rest))

    def _for_body(self, node: Node, role: str) -> ProvenanceTracer:
        """Passes copy the values of a body, so those are matched by their names."""
        _, source = self._producers.get(node.results[0], (-1, node))
        assert isinstance(node.operation, ControlFlow)
        assert isinstance(source.operation, ControlFlow)
        position = node.operation.roles.index(role)
        written = source.operation.opened(source.inputs)[position].nodes
        kept = {v.name: v for each in node.operation.bodies[position].nodes for v in each.results}
        same = {v: kept[v.name] for each in written for v in each.results if v.name in kept}
        inner = copy.copy(self)
        inner._enter(f"{self._name_of(node)} {role}", set(same.values()))  # noqa: SLF001
        inner._index([each.renamed(same) for each in written])  # noqa: SLF001
        return inner

    def _enter(self, body: str, values: set[Value]) -> None:
        self._inside, self._boundary = (*self._inside, body), values

    def _index(self, written: Sequence[Node]) -> None:
        self._producers = {s: (i, n) for i, n in enumerate(written) for s in n.outputs if s}
        self._bodies: dict[object, ProvenanceTracer] = {}
        for node in written:
            sources = [self._weights_of(value) for value in node.inputs if value]
            if sources and all(sources):
                merged = {weight: None for source in sources for weight in source}
                self._weights.update(dict.fromkeys(filter(None, node.outputs), merged))

    def name(self, value: Value) -> str:
        """Returns a value's name. An output with only a generated name gets its output name."""
        return self._aliases.get(value, value.name) if "#" in value.name else value.name

    def of(self, node: Node) -> Provenance:
        covered = self._covered(node)
        computing = [each for each in covered if not each.operation.is_view] or covered
        read = (value for each in covered for value in each.inputs if value)
        weights = {weight: weight.spec.size for s in read for weight in self._weights_of(s)}
        # A scalar constant does not identify a layer.
        named = (w for w, size in weights.items() if size > 1 or w.kind is not Kind.CONSTANT)
        return Provenance(
            self._name_of(node),
            tuple(each.operation.title for each in computing),
            tuple(map(self._name_of, computing)),
            tuple(weight.name for weight in sorted(named, key=lambda w: -weights[w])),
            inside=self._inside,
        )

    def _name_of(self, node: Node) -> str:
        return self.name(next(filter(None, node.outputs)))

    def _weights_of(self, value: Value) -> dict[Value, None]:
        return {value: None} if value.kind in _STORED else self._weights.get(value, {})

    def _covered(self, node: Node) -> list[Node]:
        found: dict[int, Node] = {}
        pending = [value for value in node.outputs if value and value not in node.inputs]
        while pending:
            index, producer = self._producers.get(pending.pop(), (-1, None))
            if producer and index not in found:
                found[index] = producer
                sources = (self._replacements.get(s, s) for s in producer.inputs if s)
                if not isinstance(producer.operation, ControlFlow):
                    pending += [value for value in sources if value not in self._boundary]
        return [found[index] for index in sorted(found)] or [node]

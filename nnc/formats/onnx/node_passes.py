"""Passes over a model's nodes before import: dead-code elimination and sorting.

ONNX requires nodes in topological order, but tools that edit models often append theirs, and
runtimes accept that.
"""

from __future__ import annotations

import dataclasses
import graphlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nnc.core.errors import GraphError
from nnc.formats.onnx.protos import AttributeProto, NodeProto, StringStringEntryProto, TensorProto

STANDARD_DOMAINS = ("", "ai.onnx")
_MAX_NAMES_SHOWN = 5


@dataclasses.dataclass(slots=True, eq=False)
class OnnxNode:
    """The fields of a `NodeProto`. Passes read them often, and a message is slow to read."""

    op_type: str
    input: list[str]
    output: list[str]
    attribute: Sequence[AttributeProto] = ()
    name: str = ""
    domain: str = ""
    overload: str = ""
    metadata_props: Sequence[StringStringEntryProto] = ()
    graphs: dict[str, Subgraph] = dataclasses.field(default_factory=dict)
    """The attributes that are graphs."""
    converter: Callable[..., Any] | None = None
    """Set for a node that a rewrite has made, and that no operator of ONNX's stands for."""

    @property
    def reads(self) -> list[str]:
        """The inputs, and the names that the sub-graphs use from outside."""
        if not self.graphs:
            return self.input
        return [*self.input, *(name for graph in self.graphs.values() for name in graph.captures)]

    @property
    def operator(self) -> str:
        """The operator's name, preceded by its domain unless that is the standard one."""
        return self.op_type if self.domain in STANDARD_DOMAINS else f"{self.domain}.{self.op_type}"

    @staticmethod
    def of(node: NodeProto) -> OnnxNode:
        lists = node.input[:], node.output[:], node.attribute[:]
        names = node.name, node.domain, node.overload
        return OnnxNode(node.op_type, *lists, *names, node.metadata_props)


class Step(NamedTuple):
    node: OnnxNode
    opset: int
    """The opset of the model, or of the local function that the node comes from."""


@dataclasses.dataclass(slots=True, eq=False)
class Subgraph:
    inputs: list[str]
    steps: list[Step]
    outputs: list[str]
    initializers: list[TensorProto]

    @property
    def names(self) -> set[str]:
        """The names of the inputs and of the nodes' outputs."""
        return {*self.inputs, *(name for node, _ in self.steps for name in node.output)}

    @property
    def captures(self) -> set[str]:
        read = (name for node, _ in self.steps for name in node.reads)
        return {*read, *self.outputs} - self.names


def label_of(node: OnnxNode) -> str:
    """Returns the name by which messages refer to a node."""
    return node.name or next(iter(node.output), "")


def walk(steps: Iterable[Step]) -> Iterator[OnnxNode]:
    """Yields each node, and then those of its sub-graphs, to any depth."""
    for node, _ in steps:
        yield node
        for graph in node.graphs.values():
            yield from walk(graph.steps)


def prune_and_sort(steps: Sequence[Step], outputs: Iterable[str]) -> list[Step]:
    """Returns the steps that `outputs` depend on, in topological order.

    Steps that are already in such an order keep it.
    """
    producers: defaultdict[str, list[int]] = defaultdict(list)
    for index, (node, _) in enumerate(steps):
        for name in filter(None, node.output):
            producers[name].append(index)
    before: dict[int, list[int]] = {}
    pending = [index for name in outputs for index in producers[name]]
    while pending:
        if (index := pending.pop()) not in before:
            for graph in steps[index].node.graphs.values():
                graph.steps = prune_and_sort(graph.steps, graph.outputs)
            before[index] = [i for name in steps[index].node.reads for i in producers[name]]
            pending += before[index]
    if all(producer < index for index, earlier in before.items() for producer in earlier):
        return [steps[index] for index in sorted(before)]
    try:
        return [steps[index] for index in _stable_toposort(before)]
    except graphlib.CycleError as error:
        cycle = [label_of(steps[index].node) for index in error.args[1]]
        raise GraphError(f"these nodes form a cycle: {format_cycle(cycle)}") from None


def _stable_toposort(before: Mapping[int, Sequence[int]]) -> Iterator[int]:
    """Sorts topologically. Among the nodes that are ready, the first in the file comes next."""
    sorter = graphlib.TopologicalSorter(before)
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        yield (index := heapq.heappop(ready))
        sorter.done(index)


def format_cycle(names: Sequence[str]) -> str:
    shown = list(map(repr, names[:_MAX_NAMES_SHOWN]))
    return " -> ".join(shown + ["..."] * (len(names) > len(shown)))

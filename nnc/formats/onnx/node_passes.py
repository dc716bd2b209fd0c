"""Passes over a model's nodes before import: inlining, dead-code elimination and sorting.

ONNX requires nodes in topological order, but tools that edit models often append theirs, and
runtimes accept that.
"""

from __future__ import annotations

import dataclasses
import graphlib
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from nnc.core.errors import GraphError
from nnc.formats.onnx.protos import (
    AttributeProto,
    FunctionProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    StringStringEntryProto,
)

STANDARD_DOMAINS = ("", "ai.onnx")
# A few functions that each call the next one twice would otherwise fill the memory.
_MAX_INLINED_NODES = 1_000_000
_MAX_NAMES_SHOWN = 5

_Key: TypeAlias = tuple[str, str, str]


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


def label_of(node: OnnxNode) -> str:
    """Returns the name by which messages refer to a node."""
    return node.name or next(iter(node.output), "")


def inline_calls(model: ModelProto) -> list[Step]:
    """Returns the model's nodes, with each call of a local function replaced by its body."""
    opset = _opset_of(model.opset_import, 0)
    steps = [Step(OnnxNode.of(node), opset) for node in model.graph.node]
    return _Inliner(model).inline(steps) if model.functions else steps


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
            before[index] = [i for name in steps[index].node.input for i in producers[name]]
            pending += before[index]
    if all(producer < index for index, earlier in before.items() for producer in earlier):
        return [steps[index] for index in sorted(before)]
    try:
        return [steps[index] for index in _stable_toposort(before)]
    except graphlib.CycleError as error:
        cycle = [label_of(steps[index].node) for index in error.args[1]]
        raise GraphError(f"these nodes form a cycle: {_format_cycle(cycle)}") from None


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


def _format_cycle(names: Sequence[str]) -> str:
    shown = list(map(repr, names[:_MAX_NAMES_SHOWN]))
    return " -> ".join(shown + ["..."] * (len(names) > len(shown)))


def _opset_of(imports: Iterable[OperatorSetIdProto], default: int) -> int:
    return next((each.version for each in imports if each.domain in STANDARD_DOMAINS), default)


def _callee(node: OnnxNode | NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


class _Inliner:
    """Inlines local functions. `onnx.inliner` drops default attributes and knows only one opset.

    Values get the names that `onnx.inliner` would give them: `h` in the third call becomes `h__3`.
    """

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._taken = {value.name for value in (*graph.input, *graph.initializer)}
        self._taken.update(name for node in graph.node for name in (*node.input, *node.output))
        self._calls = 0

    def inline(self, steps: Sequence[Step]) -> list[Step]:
        self._check_size(step.node for step in steps)
        done, pending = [], list(reversed(steps))
        while pending:
            step = pending.pop()
            if function := self._functions.get(_callee(step.node)):
                opset = _opset_of(function.opset_import, step.opset)
                pending += reversed([Step(node, opset) for node in self._body(function, step.node)])
            else:
                done.append(step)
        return done

    def _check_size(self, nodes: Iterable[OnnxNode]) -> None:
        callees = {key: list(map(_callee, f.node)) for key, f in self._functions.items()}
        sizes: dict[_Key, int] = {}
        try:
            for key in graphlib.TopologicalSorter(callees).static_order():
                sizes[key] = 1 + sum(sizes[callee] for callee in callees.get(key, ()))
        except graphlib.CycleError as error:
            cycle = _format_cycle([name for _, name, _ in error.args[1]])
            raise GraphError(f"these functions call themselves: {cycle}") from None
        if sum(sizes.get(_callee(node), 0) for node in nodes) > _MAX_INLINED_NODES:
            raise GraphError(f"its functions expand to more than {_MAX_INLINED_NODES:,} nodes")

    def _body(self, function: FunctionProto, call: OnnxNode) -> Iterator[OnnxNode]:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise GraphError(
                f"node {label_of(call)!r} has more inputs or outputs than function {function.name}"
            )
        self._calls += 1
        # An input that the call leaves out is absent for the nodes that read it too.
        names = dict.fromkeys(("", *function.input), "")
        names.update(zip(function.input, call.input, strict=False))
        passed_on = []
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and names.setdefault(formal, actual) != actual:
                passed_on.append(OnnxNode("Identity", [names[formal]], [actual]))
        attributes = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
        for node in function.node:
            for name in (*node.input, *node.output):
                if name not in names:
                    names[name] = self._unique_name(f"{name}__{self._calls}")
            yield OnnxNode(
                name=node.name and f"{node.name}__{self._calls}",
                domain=node.domain,
                op_type=node.op_type,
                overload=node.overload,
                input=[names[name] for name in node.input],
                output=[names[name] for name in node.output],
                attribute=list(_bind_attributes(node.attribute, attributes)),
            )
        yield from passed_on

    def _unique_name(self, stem: str) -> str:
        name, count = stem, 0
        while name in self._taken:
            name, count = f"{stem}_{count}", count + 1
        self._taken.add(name)
        return name


def _bind_attributes(
    attributes: Iterable[AttributeProto], given: Mapping[str, AttributeProto]
) -> Iterator[AttributeProto]:
    """Resolves references to a function's attributes.

    A reference to an attribute that is not given is dropped, so that the node's default applies.
    """
    for attribute in attributes:
        if not attribute.ref_attr_name:
            yield attribute
        elif attribute.ref_attr_name in given:
            bound = AttributeProto()
            bound.CopyFrom(given[attribute.ref_attr_name])
            bound.name = attribute.name
            yield bound

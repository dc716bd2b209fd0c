"""Reads a model's nodes, inlines its local functions, and makes its names unique.

ONNX lets functions and sub-graphs reuse names. After this pass a name means one value wherever it
occurs, so the later passes need no scopes.
"""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from nnc.core.errors import GraphError
from nnc.formats.onnx.node_passes import (
    STANDARD_DOMAINS,
    OnnxNode,
    Step,
    Subgraph,
    format_cycle,
    label_of,
)
from nnc.formats.onnx.protos import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
)

# A few functions that each call the next one twice would otherwise fill the memory.
_MAX_INLINED_NODES = 1_000_000

_Key: TypeAlias = tuple[str, str, str]


class _Scope(NamedTuple):
    """What the nodes of a graph, or of one call of a function, take from around them."""

    rename: Callable[[str], str]
    opset: int
    attributes: Mapping[str, AttributeProto] = {}
    graphs: Mapping[str, Subgraph] = {}
    """The attributes of the call that are graphs. Their names are those of the caller's scope."""
    suffix: str = ""


def inline_calls(model: ModelProto) -> list[Step]:
    """Returns the model's nodes, with each call of a local function replaced by its body."""
    opset = _opset_of(model.opset_import, 0)
    steps = [Step(OnnxNode.of(node), opset) for node in model.graph.node]
    nested = [node for node, _ in steps if any(each.HasField("g") for each in node.attribute)]
    if not nested and not model.functions:
        return steps
    inliner = _Inliner(model)
    for node in nested:
        inliner.read_graphs(node, _Scope(str, opset))
    return inliner.inline(steps)


class _Inliner:
    """Inlines local functions. `onnx.inliner` drops default attributes and knows only one opset.

    Values get the names that `onnx.inliner` would give them: `h` in the third call becomes `h__3`.
    """

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._taken = {value.name for value in (*graph.input, *graph.initializer, *graph.output)}
        self._taken.update(name for node in graph.node for name in (*node.input, *node.output))
        self._calls = 0
        if self._functions:
            self._check_size(graph.node)

    def inline(self, steps: Sequence[Step]) -> list[Step]:
        done, pending = [], list(reversed(steps))
        while pending:
            step = pending.pop()
            if function := self._functions.get(_callee(step.node)):
                opset = _opset_of(function.opset_import, step.opset)
                body = self._body(function, step.node, opset)
                pending += reversed([Step(node, opset) for node in body])
                continue
            for graph in step.node.graphs.values():
                graph.steps = self.inline(graph.steps)
            done.append(step)
        return done

    def read_graphs(self, node: OnnxNode, scope: _Scope) -> None:
        for attribute in node.attribute:
            if attribute.HasField("g") and attribute.name not in node.graphs:
                node.graphs[attribute.name] = self._subgraph(attribute.g, scope)

    def _subgraph(self, graph: GraphProto, outer: _Scope) -> Subgraph:
        declared = (value.name for value in (*graph.input, *graph.initializer))
        own = dict.fromkeys([*declared, *(name for node in graph.node for name in node.output)])
        names = {name: self._unique_name(name + outer.suffix) for name in own if name}
        scope = outer._replace(rename=lambda name: names.get(name) or outer.rename(name))
        stored = {tensor.name for tensor in graph.initializer}
        return Subgraph(
            [scope.rename(value.name) for value in graph.input if value.name not in stored],
            [Step(self._node(node, scope), scope.opset) for node in graph.node],
            [scope.rename(value.name) for value in graph.output],
            [_renamed(tensor, scope.rename(tensor.name)) for tensor in graph.initializer],
        )

    def _check_size(self, nodes: Iterable[NodeProto]) -> None:
        callees = {key: list(_callees(f.node)) for key, f in self._functions.items()}
        sizes: dict[_Key, int] = {}
        try:
            for key in graphlib.TopologicalSorter(callees).static_order():
                sizes[key] = 1 + sum(sizes[callee] for callee in callees.get(key, ()))
        except graphlib.CycleError as error:
            cycle = format_cycle([name for _, name, _ in error.args[1]])
            raise GraphError(f"these functions call themselves: {cycle}") from None
        if sum(sizes.get(key, 0) for key in _callees(nodes)) > _MAX_INLINED_NODES:
            raise GraphError(f"its functions expand to more than {_MAX_INLINED_NODES:,} nodes")

    def _body(self, function: FunctionProto, call: OnnxNode, opset: int) -> Iterator[OnnxNode]:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise GraphError(
                f"node {label_of(call)!r} has more inputs or outputs than function {function.name}"
            )
        self._calls += 1
        suffix = f"__{self._calls}"
        # An input that the call leaves out is absent for the nodes that read it too.
        names = dict.fromkeys(("", *function.input), "")
        names.update(zip(function.input, call.input, strict=False))
        passed_on = []
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and names.setdefault(formal, actual) != actual:
                passed_on.append(OnnxNode("Identity", [names[formal]], [actual]))

        def rename(name: str) -> str:
            if name not in names:
                names[name] = self._unique_name(name + suffix)
            return names[name]

        attributes = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
        scope = _Scope(rename, opset, attributes, call.graphs, suffix)
        yield from (self._node(node, scope) for node in function.node)
        yield from passed_on

    def _node(self, source: NodeProto, scope: _Scope) -> OnnxNode:
        node = OnnxNode.of(source)
        node.name = node.name and node.name + scope.suffix
        node.input = list(map(scope.rename, node.input))
        node.output = list(map(scope.rename, node.output))
        for each in node.attribute:
            if each.ref_attr_name in scope.graphs:
                node.graphs[each.name] = scope.graphs[each.ref_attr_name]
        if scope.suffix:
            node.attribute = list(_bind_attributes(node.attribute, scope.attributes))
            node.metadata_props = ()  # they describe the function, and not this call of it
        self.read_graphs(node, scope)
        return node

    def _unique_name(self, stem: str) -> str:
        name, count = stem, 0
        while name in self._taken:
            name, count = f"{stem}_{count}", count + 1
        self._taken.add(name)
        return name


def _opset_of(imports: Iterable[OperatorSetIdProto], default: int) -> int:
    return next((each.version for each in imports if each.domain in STANDARD_DOMAINS), default)


def _callee(node: OnnxNode | NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _callees(nodes: Iterable[NodeProto]) -> Iterator[_Key]:
    for node in nodes:
        yield _callee(node)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _callees(attribute.g.node)


def _renamed(tensor: TensorProto, name: str) -> TensorProto:
    if name == tensor.name:
        return tensor
    copy = TensorProto()
    copy.CopyFrom(tensor)
    copy.name = name
    return copy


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

"""Copies of part of a graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from nnc.core import shapes
from nnc.core.errors import GraphError, ShapeError, brief
from nnc.graph.graph import Graph
from nnc.graph.passes import prune
from nnc.graph.symbols import Kind, Node, Symbol
from nnc.graph.views import Reshape, View


def subgraph(graph: Graph, outputs: Sequence[Symbol | str] | str) -> Graph:
    """A new graph that returns `outputs`, and has only what they need of `graph`.

    It has its own copy of the parameters. A tensor bound by reference becomes a constant.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"expected a graph, found {brief(graph)}")
    chosen = {}
    for reference in shapes.listed(outputs):
        symbol = graph.symbol(reference)
        chosen[reference if isinstance(reference, str) else symbol.name] = symbol
    copy = rebuild(graph, graph.nodes, chosen)
    for name in copy.symbols.keys() & graph.symbols.keys():
        copy[name].origin = graph[name].origin
    return copy


def rebuild(
    graph: Graph,
    nodes: Sequence[Node],
    outputs: Mapping[str, Symbol],
    frozen: Collection[Symbol] = (),
) -> Graph:
    """`subgraph` of other nodes over the same symbols. `frozen` parameters become constants."""
    nodes = prune(nodes, outputs.values())
    read = {*outputs.values(), *(symbol for node in nodes for symbol in node.inputs)}
    copy = Graph()
    for symbol in dict.fromkeys(graph.symbols.values()):
        if symbol in read and symbol.kind is Kind.INPUT:
            copy.input(symbol.name, symbol.shape, symbol.dtype)
            if stated := graph.preprocessing.get(symbol.name):
                copy.preprocess(symbol.name, image=stated.image, columns=stated.columns)
        elif symbol in read and symbol.variable:
            if symbol.kind is Kind.PARAMETER and symbol not in frozen:
                copy.parameter(symbol.name, symbol.variable.tensor, trainable=symbol.trainable)
            else:
                copy.constant(symbol.name, symbol.variable.tensor)
    for operation, inputs, results in nodes:
        out = [s and _declaration(s, isinstance(operation, View)) for s in results]
        copy.add(operation, [symbol and symbol.name for symbol in inputs], out)
    for name, symbol in outputs.items():
        copy.output(name, symbol.name)
    return copy


def with_any_batch(graph: Graph) -> Graph:
    """`graph`, or a copy in which the fixed first size of its inputs has a name."""
    fixed = {s.shape[0] for s in graph.inputs.values() if isinstance(s.shape[0], int)}
    if not fixed:
        return graph
    copy, (samples,) = Graph(), fixed
    for name, symbol in graph.inputs.items():
        batch = copy.input(name, ("batch", *symbol.shape[1:]), symbol.dtype).shape[0]
    for name, value in graph.parameters.items():
        copy.parameter(name, value, trainable=graph[name].trainable)
    for name, value in graph.constants.items():
        copy.constant(name, value)

    def declared(symbol: Symbol) -> Mapping[str, object]:
        shape = (batch, *symbol.shape[1:]) if symbol.shape[:1] == (samples,) else symbol.shape
        return {"name": symbol.name, "shape": shape, "dtype": symbol.dtype}

    for operation, inputs, results in graph.nodes:
        names = [symbol and symbol.name for symbol in inputs]
        if isinstance(operation, Reshape) and operation.shape:
            first, *others = operation.shape
            is_batched = not all(isinstance(size, int) for size in copy[str(names[0])].shape[:1])
            if is_batched and isinstance(first, int) and first % samples == 0:
                operation = Reshape((first // samples * batch, *others))
        try:
            copy.add(operation, names, [symbol and symbol.name for symbol in results])
        except ShapeError:  # nothing implies the shape of an output
            copy.add(operation, names, [s and declared(s) for s in results])
    for name, symbol in graph.outputs.items():
        copy.output(name, symbol.name)
    return copy


def _declaration(symbol: Symbol, is_view: bool) -> Mapping[str, object]:
    return {"name": symbol.name} | ({} if is_view else symbol.spec._asdict())

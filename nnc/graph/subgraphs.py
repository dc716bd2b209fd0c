"""Copies of part of a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from nnc.compiler.passes.dead_code import remove_unused
from nnc.core import dims, shapes
from nnc.core.errors import GraphError, brief
from nnc.graph.graph import Graph
from nnc.ir.function import Function
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Value
from nnc.ir.variables import Variable


def subgraph(graph: Graph, outputs: Sequence[Symbol | str] | str) -> Graph:
    """A new graph that returns `outputs`, and has only what they need of `graph`.

    It has its own copy of the parameters. A tensor bound by reference becomes a constant.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"expected a graph, found {brief(graph)}")
    chosen = {getattr(each, "name", each): graph.symbol(each) for each in shapes.listed(outputs)}
    return Graph.from_function(extract(graph.function(chosen)))


def extract(function: Function, frozen: Collection[Value] = ()) -> Function:
    """What the outputs need, over copies of the variables. `frozen` parameters become constants."""
    function = remove_unused(dataclasses.replace(function, aliases={}), inputs=True)
    sizes = function.dimensions
    for node in function.nodes:  # a size may have taken its name from an input that is gone
        node.operation.sized(sizes)
        dims.substitute(tuple(value.shape for value in node.results), sizes)

    def copy(value: Value) -> Value:
        if not value.variable:
            return value
        is_parameter = value.kind is Kind.PARAMETER and value not in frozen
        own = value.variable.tensor.copy("cpu").read_only()
        kind = Kind.PARAMETER if is_parameter else Kind.CONSTANT
        variable = Variable(own, is_parameter and value.trainable, value.variable.aliases)
        return Value(value.name, value.spec, kind, variable, value.origin)

    return function.clone(copy)

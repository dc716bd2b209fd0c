"""The public functions of low-rank adaptation (LoRA): add, save, load and merge adapters."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

from nnc.commands.framework import parameters, rules
from nnc.commands.framework.parameters import Converter, between, checked
from nnc.compiler.passes.dead_code import live_nodes
from nnc.compiler.training.lora import (
    SUFFIXES,
    Adapter,
    adapted,
    adapter_names,
    adapter_specs,
    adapters_of,
    merged,
)
from nnc.compiler.training.parameter_groups import matching
from nnc.compiler.training.step import with_frozen_statistics
from nnc.compiler.weight_uses import WeightUses
from nnc.core import shapes
from nnc.core.creation import full, zeros
from nnc.core.errors import FileError, GraphError, brief, error_context, suggestion
from nnc.core.shapes import concrete
from nnc.core.tensor import Tensor
from nnc.formats import PathLike
from nnc.formats.weights import load_weights, save_weights
from nnc.graph.graph import Graph
from nnc.graph.trainer import Trainer
from nnc.ir.function import Function
from nnc.ir.initializers import initialize
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value, variable_of
from nnc.ir.variables import Variable

SETTINGS: Mapping[str, Converter] = {
    "rank": parameters.count,
    "alpha": parameters.optional(parameters.positive),
    "dropout": between(0, 1),
}


class _Frozen(Variable):
    """A parameter that was trainable before `lora`, and will be again after `merge_lora`."""

    __slots__ = ()


def lora(
    graph: Graph,
    weights: Sequence[str] | str,
    rank: int = 8,
    alpha: float | None = None,
    *,
    dropout: float = 0.0,
    train: Sequence[str] | str = (),
    seed: int = 0,
) -> Graph:
    """A copy of `graph` that computes the same, and in which only low-rank adapters train.

    `weights` has patterns for weights of products and convolutions. Each such `W` then acts as
    `W + alpha / rank · B·A`, where `alpha` is `rank` unless given. `dropout` applies to the input
    of `A`. `train` has patterns for other parameters to keep training, such as a new head.
    """
    with error_context("lora"):
        function = _unadapted(graph)
        given = {"rank": rank, "alpha": alpha, "dropout": dropout}
        rank, alpha, dropout = (checked(key, given[key], SETTINGS[key]) for key in given)
        uses = WeightUses(function)
        candidates = {weight: uses.names[weight] for weight in uses.output_axes}
        if not (patterns := shapes.listed(weights)):
            raise GraphError("expected patterns for the weights to adapt, such as '*.query.weight'")
        kind = "weight of a product or convolution"
        chosen = {weight for pattern in patterns for weight in matching(pattern, candidates, kind)}
        tensors = {}
        for weight in filter(chosen.__contains__, candidates):
            a, b, _ = adapter_specs(weight, uses.output_axes[weight], rank)
            name, bound = adapter_names(weight)[0], 1 / math.sqrt(max(a.size // rank, 1))
            # A starts as PyTorch's linear layers do. B is zero, so that nothing changes at first.
            tensors[weight] = (
                initialize(
                    name, concrete(a.shape), "uniform", a.dtype, seed, low=-bound, high=bound
                ),
                zeros(concrete(b.shape), b.dtype),
                full((), (alpha or rank) / rank, a.dtype),
            )
        others = shapes.listed(train)
        trained = graph.select_parameters(*others, buffers=True) if others else []
        return _with_adapters(graph, function, tensors, dropout, {s.name for s in trained})


def merge_lora(graph: Graph) -> Graph:
    """A copy of `graph` in which the adapters have been added to their weights, and are gone.

    A weight that was quantised, or only stored in 16 bits, becomes a float32 parameter.
    """
    with error_context("merge_lora"):
        function = _function(graph)
        _adapters(function)
        result = graph.store.hold(lambda: merged(function).clone(_thawed))
        # Only what the adapters and quantised weights needed goes. Other dead code is the user's.
        before = _read_names(function.nodes)
        ends = [v for node in result.nodes for v in node.results if v.name not in before]
        nodes = live_nodes(result.nodes, [*ends, *result.results])
        gone = before - _read_names(nodes) - {value.name for value in result.results}
        variables = [value for value in result.variables if value.name not in gone]
        return Graph.from_function(dataclasses.replace(result, nodes=nodes, variables=variables))


def save_lora(path: PathLike, graph: Graph) -> None:
    """Write the adapters of `graph`, and its other trainable parameters, as `save_weights` does."""
    function = _function(graph)
    saved = [value for adapter in _adapters(function).values() for value in adapter]
    saved += [value for value in function.variables if value.trainable]
    graph.store.adopt(function.parameters)
    graph.store.hold(lambda: save_weights(path, {v.name: variable_of(v).tensor for v in saved}))


def load_lora(path: PathLike, graph: Graph, *, dropout: float = 0.0) -> Graph:
    """A copy of `graph` with the adapters that `save_lora` has written. It may be quantised."""
    function, stored = _unadapted(graph), load_weights(path)
    dropout, uses = checked("dropout", dropout, SETTINGS["dropout"]), WeightUses(function)
    with error_context(str(path)):
        tensors = {}
        for weight, axis in uses.output_axes.items():
            if not stored.keys().isdisjoint(names := adapter_names(weight)):
                if missing := [name for name in names if name not in stored]:
                    raise FileError(f"{missing[0]!r} is missing")
                rank = (*stored[names[0]].shape, 1)[0]
                for name, spec in zip(names, adapter_specs(weight, axis, rank), strict=True):
                    rules.require_spec(repr(name), stored[name].layout.spec, spec)
                tensors[weight] = [stored.pop(name) for name in names]
        for name in stored.keys() - graph.parameters.keys():
            if name.endswith(SUFFIXES):
                raise GraphError(f"the graph has no weight for the adapter {name!r}")
            raise GraphError(
                f"the graph has no parameter {name!r}{suggestion(name, graph.parameters)}"
            )
        if not tensors:
            raise FileError("it holds no adapters")
        tuned = _with_adapters(graph, function, tensors, dropout, stored.keys())
        for name, value in stored.items():
            tuned.assign(name, value)
        return tuned


def _function(graph: object) -> Function:
    if not isinstance(graph, Graph) or isinstance(graph, Trainer):
        raise GraphError(f"expected a model's graph, found {brief(graph)}")
    return graph.function()


def _unadapted(graph: object) -> Function:
    if adapters_of(function := _function(graph)):
        raise GraphError("this graph has adapters already: merge them first, with nnc.merge_lora")
    return function


def _adapters(function: Function) -> dict[Value, Adapter]:
    if not (adapters := adapters_of(function)):
        raise GraphError("this graph has no adapters: nnc.lora returns one that has")
    return adapters


def _with_adapters(
    graph: Graph,
    function: Function,
    tensors: Mapping[Value, Sequence[Tensor]],
    dropout: float,
    trained: Collection[str],
) -> Graph:
    adapters, taken = {}, set(graph)
    for weight, parts in tensors.items():
        if clash := taken.intersection(names := adapter_names(weight)):
            raise GraphError(f"the name {min(clash)!r} is taken, which an adapter needs")
        taken.update(names)
        kinds = Kind.PARAMETER, Kind.PARAMETER, Kind.CONSTANT
        adapters[weight] = Adapter(
            *(
                Value(name, x.layout.spec, kind, Variable(x.read_only(), kind is Kind.PARAMETER))
                for name, x, kind in zip(names, parts, kinds, strict=True)
            )
        )
    own = {value for value in function.variables if value.kind is Kind.PARAMETER}

    def copy(value: Value) -> Value:
        if value not in own:
            return value
        is_frozen = value.trainable and value.name not in trained
        return _copied(value, _Frozen if is_frozen else Variable, value.trainable and not is_frozen)

    frozen = {value for value in own if value.name not in trained}
    function = adapted(with_frozen_statistics(function, frozen), adapters, dropout)
    graph.store.adopt(function.parameters)
    return Graph.from_function(graph.store.hold(lambda: function.clone(copy)))


def _read_names(nodes: Sequence[Node]) -> set[str]:
    return {value.name for node in nodes for value in node.operands}


def _thawed(value: Value) -> Value:
    if value.kind is not Kind.PARAMETER:
        return value
    return _copied(value, Variable, value.trainable or isinstance(value.variable, _Frozen))


def _copied(parameter: Value, kind: type[Variable], trainable: bool) -> Value:
    old = variable_of(parameter)
    variable = kind(old.tensor.copy("cpu").read_only(), trainable, old.aliases)
    return Value(parameter.name, parameter.spec, parameter.kind, variable, parameter.origin)

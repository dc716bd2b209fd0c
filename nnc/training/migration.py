"""Lets a run go on from a checkpoint that an earlier nnc wrote.

Versions 1 and 2 know an imported model by the nodes that it was translated into. Where those have
changed since, what can still be compared is compared, and the rest is taken on trust. In any
version, the importer of the day may also have made other parameters of the same model.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from nnc import cmd
from nnc.core import dims
from nnc.core.dtypes import Array
from nnc.ir import fingerprint
from nnc.ir.nodes import Node
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Value
from nnc.ir.views import Expand, Reshape, Slice, Strided
from nnc.training import identity
from nnc.training.identity import FROZEN, GRAPH, WEIGHTS
from nnc.training.recipe import Recipe
from nnc.training.run import MASTER, Run, Snapshot


def graph_difference(recipe: Recipe, record: Mapping[str, Any], stored: Snapshot) -> str | None:
    """In which of GRAPH, WEIGHTS and FROZEN a checkpoint of version 1 or 2 is of another run."""
    then, nodes, frozen = record["recipe"], recipe.nodes(), recipe.frozen()
    read = identity.variables(nodes)
    # A tensor that is untied now was one with its initialiser then.
    tied = list(dict.fromkeys(map(_initialiser, read)))
    is_version_1 = record["version"] == 1
    sizes = [None] if is_version_1 else identity.probes(recipe)
    now = {
        GRAPH: fingerprint.digest(
            part for each in sizes for part in fingerprint.describe(nodes, each, _released_name)
        ),
        WEIGHTS: fingerprint.digest(map(identity.value_of, tied)),
        FROZEN: fingerprint.digest(symbol.name for symbol in tied if symbol in frozen),
    }
    if now[GRAPH] != then[GRAPH]:
        origins = [s.origin for node in nodes for s in node.results if s.origin]
        if not all(origin.is_plain for origin in origins):
            return _evident_difference(recipe, read, stored, now[FROZEN] == then[FROZEN])
        if not (_may_have_lost_size_texts if is_version_1 else _may_have_other_sizes)(nodes):
            return GRAPH
    return next((what for what in (WEIGHTS, FROZEN) if now[what] != then[what]), None)


def adapted(stored: Snapshot, run: Run) -> Snapshot:
    """`stored`, for the parameters that the recipe's imported model has and trains today.

    The model stays the function that it was when it was saved. So a parameter that was tied then
    starts from the shared value and optimiser state, and one that is no longer trained stays where
    training had left it. One that was not trained then starts with a fresh optimiser state.
    """
    graph = run.recipe.graph
    sources = {s.name: s.origin.name for s in map(graph.symbol, graph.parameters) if s.origin}
    if not sources:
        return stored
    weights = dict(stored.weights)
    for name in sources.keys() - weights.keys():
        weights[name] = stored.weights.get(sources[name], identity.value_of(graph[name]))
    own = {"", *graph.parameters.keys() - sources.keys()}
    optimizer = {key: value for key, value in stored.optimizer.items() if _owner(key) in own}
    # The trainer migrates a state from before master weights, which it knows by their absence.
    has_masters = any(key.endswith(MASTER) for key in stored.optimizer)
    for key, fresh in run.optimizer_state().items():
        if (name := _owner(key)) in sources and (has_masters or not key.endswith(MASTER)):
            former = name if name in stored.weights else sources[name]
            optimizer[key] = stored.optimizer.get(former + key.removeprefix(name), fresh)
    return stored._replace(weights=weights, optimizer=optimizer)


def _owner(key: str) -> str:
    """The parameter of an entry such as "fc.bias/m". The step count has none."""
    return key.rpartition("/")[0]


def _initialiser(symbol: Symbol) -> Symbol:
    """The variable that has the name of the initialiser which `symbol` starts from."""
    source = symbol.graph.symbols.get(symbol.origin.name, symbol) if symbol.origin else symbol
    return source if source.variable else symbol


def _released_name(symbol: Value) -> object:
    assert isinstance(symbol, Symbol)
    return fingerprint.declaration(_initialiser(symbol) if symbol.variable else symbol)


def _evident_difference(
    recipe: Recipe, read: Sequence[Symbol], stored: Snapshot, has_same_frozen: bool
) -> str | None:
    """What the checkpoint's tensors show without its digests.

    Single numbers and untrained parameters prove nothing by being absent, since one importer may
    fold them into a command and another may not.
    """
    held, frozen = stored.weights, recipe.frozen()
    trained = set(map(_owner, stored.optimizer)) - {""}
    weights = [
        s
        for s in read
        if s.kind is Kind.PARAMETER and (not s.origin or (s.trainable and s.spec.size > 1))
    ]
    for symbol in weights:
        array = held.get(symbol.name, held.get(_initialiser(symbol).name))
        if array is None or (array.shape, array.dtype) != (symbol.shape, symbol.dtype.numpy):
            return GRAPH
    if any(name not in recipe.graph.parameters and held[name].size > 1 for name in trained):
        return GRAPH
    weights = [symbol for symbol in weights if symbol.name in held]
    if not has_same_frozen and any(
        _has_other_freezing(symbol, frozen, trained, held) for symbol in weights
    ):
        return FROZEN
    constants = [s for s in identity.variables(identity.own_nodes(recipe)) if not s.origin]
    unmoved = [s for s in weights if s in frozen or not stored.step]
    unmoved += [s for s in constants if s.kind is Kind.CONSTANT]
    return None if all(_is_as_at_first(symbol, held) for symbol in unmoved) else WEIGHTS


def _has_other_freezing(
    symbol: Symbol, frozen: Collection[Symbol], trained: Collection[str], held: Mapping[str, Array]
) -> bool:
    if symbol in frozen:
        return symbol.name in trained
    # A running statistic has no optimiser state either, but it moves.
    return symbol.name not in trained and _is_as_at_first(symbol, held)


def _is_as_at_first(symbol: Symbol, held: Mapping[str, Array]) -> bool:
    first = identity.value_of(symbol)
    return np.asarray(held.get(symbol.name, ())).tobytes() == first.tobytes()


def _may_have_lost_size_texts(nodes: Sequence[Node]) -> bool:
    """Version 1 digests sizes as text, and its writer's text for a derived size is lost."""
    operations = (node.operation.forward for node in nodes)
    spells_sizes = any(
        isinstance(each, Reshape | Strided | cmd.strided_copy) for each in operations
    )
    return spells_sizes and any(map(_may_derive_sizes, nodes))


def _may_derive_sizes(node: Node) -> bool:
    """Only a name for the first axis, such as a batch that nothing slices, is sure to stay one."""
    shapes = [s.shape for s in (*node.operands, *node.results) if dims.mentioned(s.shape)]
    is_cut = isinstance(node.operation, Slice) and bool(shapes)
    return is_cut or any(dims.mentioned(s[1:]) or not dims.is_name(str(s[0])) for s in shapes)


def _may_have_other_sizes(nodes: Sequence[Node]) -> bool:
    """Version 2 digests the values of sizes, also at lengths that the graph would refuse.

    Sizes are now simplified on the premise that operands fit, which changes just those values.
    """
    return any(n.operation.names_sizes for n in nodes) and any(map(_fits_a_derived_size, nodes))


def _fits_a_derived_size(node: Node) -> bool:
    shapes = {s.shape for s in node.operands if dims.mentioned(s.shape)}
    if isinstance(node.operation, Slice | Expand):
        shapes |= {s.shape for s in node.results}
    sizes = (str(size) for shape in shapes for size in shape if dims.mentioned(size))
    return len(shapes) > 1 and not all(map(dims.is_name, sizes))

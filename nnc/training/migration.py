"""Resumes from checkpoints that an earlier nnc wrote.

`graph_difference` decides whether a checkpoint of version 1 or 2 belongs to a recipe. It computes
the digests as those versions did, and compares them. An equal digest of the graph is proof, but a
different one is not always: those versions digest the nodes that an imported model was translated
into, and symbolic sizes as they were then simplified, and both may have changed since. Where the
translation may have changed, the checkpoint's tensors are compared with the recipe's parameters
instead. Where only sizes may have, the digests of the weights decide. What can no longer be
compared is taken on trust.

`migrate_parameters` applies to every version. A later importer may tie, fold or train the
parameters of the same model differently, so it maps the stored state onto today's parameters.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnc import cmd
from nnc.compiler.training.updates import MASTER
from nnc.core import dims
from nnc.core.dtypes import Array
from nnc.ir import fingerprint
from nnc.ir.nodes import Node
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Value
from nnc.ir.views import Expand, Reshape, Slice, Strided
from nnc.training import recipe_digests
from nnc.training.epoch_loop import Run, Snapshot
from nnc.training.recipe import Recipe
from nnc.training.recipe_digests import FROZEN, GRAPH, WEIGHTS, value_of, variables


def graph_difference(recipe: Recipe, record: Mapping[str, Any], stored: Snapshot) -> str | None:
    """Returns the first of GRAPH, WEIGHTS and FROZEN in which an old checkpoint differs."""
    then, nodes, frozen = record["recipe"], recipe.nodes(), recipe.frozen()
    read = variables(nodes)
    # Today's importer unties some uses of an initialiser. They were a single tensor then.
    tied = list(dict.fromkeys(map(_initialiser, read)))
    is_version_1 = record["version"] == 1
    sizes = [None] if is_version_1 else recipe_digests.size_samples(recipe)
    now = {
        GRAPH: fingerprint.digest(
            part for each in sizes for part in fingerprint.describe(nodes, each, _legacy_name)
        ),
        WEIGHTS: fingerprint.digest(map(value_of, tied)),
        FROZEN: fingerprint.digest(symbol.name for symbol in tied if symbol in frozen),
    }
    if now[GRAPH] != then[GRAPH]:
        origins = [s.origin for node in nodes for s in node.results if s.origin]
        if not all(origin.is_plain for origin in origins):
            return _tensor_difference(recipe, read, stored, now[FROZEN] == then[FROZEN])
        if not (_size_texts_may_differ if is_version_1 else _size_values_may_differ)(nodes):
            return GRAPH
    return next((what for what in (WEIGHTS, FROZEN) if now[what] != then[what]), None)


def migrate_parameters(stored: Snapshot, run: Run) -> Snapshot:
    """Adapts `stored` to the parameters that the recipe's imported model has and trains today.

    The model must compute the same function as when it was saved. So a parameter that was tied then
    starts from the shared value and optimiser state, and one that is no longer trained stays where
    training had left it. One that was not trained then starts with a fresh optimiser state.
    """
    graph = run.recipe.graph
    sources = {s.name: s.origin.name for s in map(graph.symbol, graph.parameters) if s.origin}
    if not sources:
        return stored
    weights = dict(stored.weights)
    for name in sources.keys() - weights.keys():
        weights[name] = stored.weights.get(sources[name], value_of(graph[name]))
    own = {"", *graph.parameters.keys() - sources.keys()}
    optimizer = {key: value for key, value in stored.optimizer.items() if _owner(key) in own}
    # The trainer recognises a state from before master weights by their absence, so add none.
    has_masters = any(key.endswith(MASTER) for key in stored.optimizer)
    for key, fresh in run.optimizer_state().items():
        if (name := _owner(key)) in sources and (has_masters or not key.endswith(MASTER)):
            former = name if name in stored.weights else sources[name]
            optimizer[key] = stored.optimizer.get(former + key.removeprefix(name), fresh)
    return stored._replace(weights=weights, optimizer=optimizer)


def _owner(key: str) -> str:
    """Returns the parameter's name in an optimiser key such as "fc.bias/m", or "" for the step."""
    return key.rpartition("/")[0]


def _initialiser(symbol: Symbol) -> Symbol:
    """Returns the variable for the ONNX initialiser that `symbol` was untied from, or `symbol`."""
    source = symbol.graph.symbols.get(symbol.origin.name, symbol) if symbol.origin else symbol
    return source if source.variable else symbol


def _legacy_name(symbol: Value) -> object:
    assert isinstance(symbol, Symbol)
    return fingerprint.declaration(_initialiser(symbol) if symbol.variable else symbol)


def _tensor_difference(
    recipe: Recipe, read: Sequence[Symbol], stored: Snapshot, has_same_frozen: bool
) -> str | None:
    """Looks for a difference in the checkpoint's tensors, when its digests cannot be compared.

    A missing scalar or untrained parameter proves nothing, since one importer may fold it into a
    command and another may not.
    """
    tensors, frozen = stored.weights, recipe.frozen()
    trained = set(map(_owner, stored.optimizer)) - {""}
    weights = [
        s
        for s in read
        if s.kind is Kind.PARAMETER and (not s.origin or (s.trainable and s.spec.size > 1))
    ]
    for symbol in weights:
        array = tensors.get(symbol.name, tensors.get(_initialiser(symbol).name))
        if array is None or (array.shape, array.dtype) != (symbol.shape, symbol.dtype.numpy):
            return GRAPH
    if any(name not in recipe.graph.parameters and tensors[name].size > 1 for name in trained):
        return GRAPH
    weights = [symbol for symbol in weights if symbol.name in tensors]
    for symbol in () if has_same_frozen else weights:
        if symbol in frozen and symbol.name in trained:
            return FROZEN
        # A running statistic has no optimiser state either, but unlike a frozen weight it changes.
        if symbol not in frozen and symbol.name not in trained and _is_unchanged(symbol, tensors):
            return FROZEN
    constants = [s for s in variables(recipe_digests.native_nodes(recipe)) if not s.origin]
    untrained = [s for s in weights if s in frozen or not stored.step]
    untrained += [s for s in constants if s.kind is Kind.CONSTANT]
    return None if all(_is_unchanged(symbol, tensors) for symbol in untrained) else WEIGHTS


def _is_unchanged(symbol: Symbol, tensors: Mapping[str, Array]) -> bool:
    return np.asarray(tensors.get(symbol.name, ())).tobytes() == value_of(symbol).tobytes()


def _size_texts_may_differ(nodes: Sequence[Node]) -> bool:
    """Returns True if the graph's version 1 digest may be impossible to reproduce.

    That version digests sizes as text, and derived sizes are now written differently.
    """
    sized = Reshape | Strided | cmd.strided_copy
    has_size_arguments = any(isinstance(node.operation.forward, sized) for node in nodes)
    return has_size_arguments and any(map(_may_derive_sizes, nodes))


def _may_derive_sizes(node: Node) -> bool:
    """Returns False if the only symbolic size is a name on the first axis that is not sliced."""
    shapes = [s.shape for s in (*node.operands, *node.results) if dims.mentioned(s.shape)]
    is_sliced = isinstance(node.operation, Slice) and bool(shapes)
    return is_sliced or any(dims.mentioned(s[1:]) or not dims.is_name(str(s[0])) for s in shapes)


def _size_values_may_differ(nodes: Sequence[Node]) -> bool:
    """Returns True if the graph's version 2 digest may be impossible to reproduce.

    That version digests the values of sizes, even at lengths that the graph would reject. Sizes are
    now simplified on the assumption that operands fit, which changes exactly those values.
    """
    return any(n.operation.names_sizes for n in nodes) and any(map(_constrains_derived_size, nodes))


def _constrains_derived_size(node: Node) -> bool:
    """Returns True if the node relates different symbolic shapes, and one has a derived size."""
    shapes = {s.shape for s in node.operands if dims.mentioned(s.shape)}
    if isinstance(node.operation, Slice | Expand):
        shapes |= {s.shape for s in node.results}
    sizes = (str(size) for shape in shapes for size in shape if dims.mentioned(size))
    return len(shapes) > 1 and not all(map(dims.is_name, sizes))

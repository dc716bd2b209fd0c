"""What tells one recipe from another, so that no run resumes from another's checkpoint.

Checkpoints store these values: to change how one is worked out is to change their format. None
of them may depend on how nnc translates an imported model, since that changes between releases.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nnc.compiler.passes.dead_code import live_nodes
from nnc.core import shapes
from nnc.core.dtypes import Array
from nnc.ir.fingerprint import declaration, describe, digest
from nnc.ir.nodes import Node
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Value, variable_of
from nnc.training.batches import Batches
from nnc.training.recipe import Recipe

# Data may be too large to read before training starts, so evenly spaced samples stand for it.
_MOST_DATA_ELEMENTS = 2**22
_SCHEDULE_PROBES = 16
# A size is known by its values, since its text depends on how well nnc simplifies it.
_SIZE_PROBES = (1, 2, 7, 60, 1009, 5040, 1_000_003)

GRAPH, WEIGHTS, FROZEN = "graph", "starting weights", "frozen parameters"
UNFROZEN = "unfrozen parameters"


class Imported(NamedTuple):
    """What a run starts with for a parameter of an imported model."""

    digest: str
    is_frozen: bool


def identify(recipe: Recipe) -> dict[str, object]:
    """Plain values and digests, by what a message calls them.

    The epochs are not among them, and nor are the parameters of an imported model.
    """
    nodes, loss, frozen = own_nodes(recipe), recipe.graph.symbol(recipe.loss), recipe.frozen()
    read = [symbol for symbol in variables(nodes) if not symbol.origin]
    parts = [part for sizes in probes(recipe) for part in describe(nodes, sizes, _lasting_name)]
    return {
        GRAPH: digest(parts if nodes else [_lasting_name(loss)]),
        "seed": recipe.seed,
        WEIGHTS: digest(map(value_of, read)),
        FROZEN: digest(symbol.name for symbol in read if symbol in frozen),
        UNFROZEN: digest(sorted(shapes.listed(recipe.unfreeze))),
        "optimizer": {"cmd": recipe.optimizer.name, **recipe.optimizer.explicit_params},
        "clip_norm": recipe.clip_norm,
        "batch_size": recipe.batch_size,
        "shuffle": recipe.shuffle,
        "validation data": digest(_sample(recipe.validation_batches)),
        "data": digest(_sample(recipe.training_batches)),
    }


def imported_parameters(recipe: Recipe) -> dict[str, Imported]:
    """They go by name, since another importer may read them in another order, or fold some."""
    frozen = recipe.frozen()
    return {
        symbol.name: Imported(digest([value_of(symbol)])[:16], symbol in frozen)
        for symbol in variables(recipe.nodes())
        if symbol.origin and symbol.kind is Kind.PARAMETER
    }


def own_nodes(recipe: Recipe) -> list[Node[Symbol]]:
    """Those that the loss needs, without what an imported model was translated into."""
    nodes = [node for node in recipe.nodes() if not any(s.origin for s in node.results)]
    return live_nodes(nodes, [recipe.graph.symbol(recipe.loss)])


def variables(nodes: Iterable[Node[Symbol]]) -> list[Symbol]:
    return list(dict.fromkeys(s for node in nodes for s in node.operands if s.variable))


def value_of(symbol: Symbol) -> Array:
    return variable_of(symbol).tensor.to("cpu").numpy()


def _lasting_name(symbol: Value) -> object:
    """A value of an imported model is known by that model and the name that it has there."""
    if symbol.origin and symbol.kind is not Kind.PARAMETER:
        return [symbol.origin.model, symbol.origin.name]
    return declaration(symbol)


def schedule_so_far(recipe: Recipe, step: int) -> list[float]:
    """The schedule at some of the steps that are done. What comes after them may change."""
    steps = np.linspace(1, step, min(step, _SCHEDULE_PROBES), dtype=np.int64).tolist()
    return [recipe.factor(each) for each in steps]


def probes(recipe: Recipe) -> list[dict[str, int]]:
    names = sorted(recipe.graph.dimensions)
    return [
        {name: size * (index + 1) + index for index, name in enumerate(names)}
        for size in (_SIZE_PROBES if names else _SIZE_PROBES[:1])
    ]


def _sample(batches: Batches | None) -> Iterator[object]:
    if batches:
        width = sum(array[:1].size for array in batches.arrays.values())
        count = max(_MOST_DATA_ELEMENTS // max(width, 1), 1)
        chosen = batches.rows[:: math.ceil(len(batches.rows) / count)]
        yield len(batches.rows)
        for start in range(0, len(chosen), batches.size):
            yield from batches.read(chosen[start : start + batches.size]).values()

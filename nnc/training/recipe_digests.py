"""Digests of a recipe, which stop a run from resuming from the checkpoint of a different one.

The graph's digest is the fingerprint of `nnc.ir.fingerprint`. Checkpoints store these values, so a
change to how one is computed changes the checkpoint format. None of them may depend on how nnc
translates an imported model, since that changes between releases.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from nnc.commands.optimizers import Optimizer
from nnc.compiler.passes.dead_code import live_nodes
from nnc.compiler.training.lora import adapters_of
from nnc.core import shapes
from nnc.core.dtypes import Array
from nnc.ir.fingerprint import declaration, describe, digest
from nnc.ir.nodes import Node
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Value, variable_of
from nnc.training.batches import Batches
from nnc.training.recipe import Recipe
from nnc.training.sources import Stream

# Data may be too large to read before training starts, so only evenly spaced samples are hashed.
_MAX_DATA_ELEMENTS = 2**22
_SCHEDULE_SAMPLES = 16
# A symbolic size is hashed by its values at these points, since its text depends on how well nnc
# simplifies it.
_SIZE_SAMPLES = (1, 2, 7, 60, 1009, 5040, 1_000_003)

GRAPH, WEIGHTS, FROZEN = "graph", "starting weights", "frozen parameters"
UNFROZEN = "unfrozen parameters"
LATER_SETTINGS: dict[str, object] = {
    "accumulate": 1,
    **dict.fromkeys(("ema", "product_dtype", "padding", "augment", "adapters", "keep_best")),
    "metrics": [],
}
"""The value of each setting in a checkpoint from before there was such a setting."""


class Imported(NamedTuple):
    """The digest of an imported parameter's starting value, and whether it is frozen."""

    digest: str
    is_frozen: bool


def identify(recipe: Recipe) -> dict[str, object]:
    """Returns the settings and digests that identify a run, keyed by their names in messages.

    This leaves out an imported model's parameters, and what may change on resuming: the epochs, the
    patience, and settings that change no result.
    """
    nodes, loss, frozen = native_nodes(recipe), recipe.graph.symbol(recipe.loss), recipe.frozen()
    read = [symbol for symbol in variables(nodes) if not symbol.origin]
    samples = size_samples(recipe)
    parts = [part for sizes in samples for part in describe(nodes, sizes, _stable_name)]
    return {
        GRAPH: digest(parts if nodes else [_stable_name(loss)]),
        "seed": recipe.seed,
        WEIGHTS: digest([*map(value_of, read), *_first_states(recipe)]),
        FROZEN: digest(symbol.name for symbol in read if symbol in frozen),
        UNFROZEN: digest(sorted(shapes.listed(recipe.unfreeze))),
        "optimizer": _described(recipe.optimizer),
        "clip_norm": recipe.clip_norm,
        "batch_size": recipe.batch_size,
        "shuffle": recipe.shuffle,
        "accumulate": recipe.accumulate,
        "ema": recipe.ema,
        "product_dtype": recipe.product_dtype,
        "padding": {name: str(x) for name, x in recipe.padding.items()} if recipe.padding else None,
        "augment": dict(recipe.augment) if recipe.augment else None,
        "adapters": _adapters(recipe),
        "keep_best": list(recipe.watched) if recipe.keep_best else None,
        "metrics": list(recipe.metrics or ()),
        "validation data": digest(_data_sample(recipe.validation_batches)),
        "data": digest(_data_sample(recipe.training_batches)),
    }


def _described(optimizer: object) -> object:
    if isinstance(optimizer, Mapping):  # as a list, since the order of the patterns matters
        return [[pattern, _described(each)] for pattern, each in optimizer.items()]
    return (
        {"cmd": optimizer.name, **optimizer.explicit_params}
        if isinstance(optimizer, Optimizer)
        else None
    )


def _adapters(recipe: Recipe) -> str | None:
    """Adapters inside an imported model belong neither to it nor to the native nodes."""
    parts = [value for each in adapters_of(recipe.graph.function()).values() for value in each]
    return digest(part for v in parts for part in (v.name, value_of(v))) if parts else None


def imported_parameters(recipe: Recipe) -> dict[str, Imported]:
    """Identifies each imported parameter by name, as a later importer may reorder or fold some."""
    frozen = recipe.frozen()
    return {
        symbol.name: Imported(digest([value_of(symbol)])[:16], symbol in frozen)
        for symbol in variables(recipe.nodes())
        if symbol.origin and symbol.kind is Kind.PARAMETER
    }


def native_nodes(recipe: Recipe) -> list[Node[Symbol]]:
    """Returns the nodes that the loss needs, except those translated from an imported model."""
    nodes = [node for node in recipe.nodes() if not any(s.origin for s in node.results)]
    return live_nodes(nodes, [recipe.graph.symbol(recipe.loss)])


def variables(nodes: Iterable[Node[Symbol]]) -> list[Symbol]:
    return list(dict.fromkeys(s for node in nodes for s in node.operands if s.variable))


def value_of(symbol: Value) -> Array:
    return variable_of(symbol).tensor.to("cpu").numpy()


def _first_states(recipe: Recipe) -> Iterator[object]:
    """Yields the contents that every step reads from states, unless those are the default zeros."""
    read = {value.name for node in recipe.nodes() for value in node.operands}
    for name, state in sorted(recipe.graph.function().states.items()):
        if name in read and state.initial is not None:
            yield from (name, state.initial.shape, state.initial.numpy())


def _stable_name(symbol: Value) -> object:
    """Identifies an imported value by its model and its name there, which no release changes."""
    if symbol.origin and symbol.kind is not Kind.PARAMETER:
        return [symbol.origin.model, symbol.origin.name]
    return declaration(symbol)


def schedule_samples(recipe: Recipe, step: int) -> list[float]:
    """Samples the schedule up to `step`. Its later part may change when a run resumes."""
    steps = np.linspace(1, step, min(step, _SCHEDULE_SAMPLES), dtype=np.int64).tolist()
    return [recipe.factor(each) for each in steps]


def size_samples(recipe: Recipe) -> list[dict[str, int]]:
    """Returns several assignments of numbers to the graph's named dimensions."""
    names = sorted(recipe.graph.dimensions)
    return [
        {name: size * (index + 1) + index for index, name in enumerate(names)}
        for size in (_SIZE_SAMPLES if names else _SIZE_SAMPLES[:1])
    ]


def _data_sample(batches: Batches | Stream | None) -> Iterator[object]:
    """The user's own source may give other numbers each time, so only its length counts."""
    if isinstance(batches, Stream):
        yield "an iterable"
    elif batches and not batches.columns:
        yield len(batches.rows)
    elif batches:
        width = sum(array.size for array in batches.read(batches.rows[:1]).values())
        count = max(_MAX_DATA_ELEMENTS // max(width, 1), 1)
        chosen = batches.rows[:: math.ceil(len(batches.rows) / count)]
        yield len(batches.rows)
        for start in range(0, len(chosen), batches.size):
            yield from batches.read(chosen[start : start + batches.size]).values()

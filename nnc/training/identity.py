"""What tells one recipe from another, so that no run resumes from another's checkpoint.

Checkpoints store these values: to change how one is worked out is to change their format.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from nnc import cmd
from nnc.commands.base import Command
from nnc.core import dims
from nnc.core.errors import ShapeError
from nnc.graph.symbols import Kind, Node, Symbol
from nnc.graph.views import Reshape, Slice, Strided, View
from nnc.training.batches import Batches
from nnc.training.recipe import Recipe

# Data may be too large to read before training starts, so evenly spaced samples stand for it.
_MOST_DATA_ELEMENTS = 2**22
_SCHEDULE_PROBES = 16
# A size is known by its values, since its text depends on how well nnc simplifies it.
_SIZE_PROBES = (1, 2, 7, 60, 1009, 5040, 1_000_003)


def identify(recipe: Recipe) -> dict[str, object]:
    """Plain values and digests, by what a message calls them. The epochs are not among them."""
    nodes = recipe.nodes()
    read = {s.name: s for node in nodes for s in node.inputs if s and s.variable}
    frozen = recipe.frozen()
    return {
        "graph": _digest(part for sizes in _probes(recipe) for part in _describe(nodes, sizes)),
        "seed": recipe.seed,
        "starting weights": _digest(
            s.variable.tensor.to("cpu").numpy() for s in read.values() if s.variable
        ),
        "frozen parameters": _digest(name for name, s in read.items() if s in frozen),
        "optimizer": {"cmd": recipe.optimizer.name, **recipe.optimizer.explicit_params},
        "clip_norm": recipe.clip_norm,
        "batch_size": recipe.batch_size,
        "shuffle": recipe.shuffle,
        "validation data": _digest(_sample(recipe.validation_batches)),
        "data": _digest(_sample(recipe.training_batches)),
    }


def suits_version_1(recipe: Recipe, graph_digest: object) -> bool:
    """Whether this may be the graph of a checkpoint of version 1, which digests sizes as text.

    The text that its writer had for a derived size is lost, so such a graph has to be trusted.
    """
    nodes = recipe.nodes()
    operations = (
        n.operation if isinstance(n.operation, View) else n.operation.forward for n in nodes
    )
    spells_sizes = any(
        isinstance(each, Reshape | Strided | cmd.strided_copy) for each in operations
    )
    return graph_digest == _digest(_describe(nodes)) or (
        spells_sizes and any(map(_may_derive_sizes, nodes))
    )


def _may_derive_sizes(node: Node) -> bool:
    """Only a name for the first axis, such as a batch that nothing slices, is sure to stay one."""
    shapes = [s.shape for s in (*node.inputs, *node.outputs) if s and dims.mentioned(s.shape)]
    is_cut = isinstance(node.operation, Slice) and bool(shapes)
    return is_cut or any(dims.mentioned(s[1:]) or not dims.is_name(str(s[0])) for s in shapes)


def schedule_so_far(recipe: Recipe, step: int) -> list[float]:
    """The schedule at some of the steps that are done. What comes after them may change."""
    probes = np.linspace(1, step, min(step, _SCHEDULE_PROBES), dtype=np.int64).tolist()
    return [recipe.factor(probe) for probe in probes]


def _probes(recipe: Recipe) -> list[dict[str, int]]:
    names = sorted(recipe.graph.dimensions)
    return [
        {name: size * (index + 1) + index for index, name in enumerate(names)}
        for size in (_SIZE_PROBES if names else _SIZE_PROBES[:1])
    ]


def _describe(nodes: Sequence[Node], sizes: Mapping[str, int] | None = None) -> Iterator[object]:
    """Computed symbols go by position, since the names that a graph makes up are no promise."""
    positions: dict[Symbol, int] = {}

    def operand(symbol: Symbol) -> object:
        if symbol.kind in (Kind.COMPUTED, Kind.BOUND):
            return positions.setdefault(symbol, len(positions))
        return [symbol.name, str(symbol.spec)]

    for operation, inputs, outputs in nodes:
        yield _describe_operation(operation, sizes)
        for side in (inputs, outputs):
            yield {slot: operand(symbol) for slot, symbol in enumerate(side) if symbol}


def _describe_operation(operation: Command | View, sizes: Mapping[str, int] | None) -> object:
    from nnc.formats.spelling import spell_view

    try:
        if isinstance(operation, View):
            return spell_view(operation if sizes is None else operation.sized(sizes))
        params = operation.forward.explicit_params
        if sizes is not None:
            params = {name: dims.substitute(value, sizes) for name, value in params.items()}
    except ShapeError:  # the graph cannot take these sizes
        return None
    return operation.title, params


def _sample(batches: Batches | None) -> Iterator[object]:
    if batches:
        width = sum(array[:1].size for array in batches.arrays.values())
        count = max(_MOST_DATA_ELEMENTS // max(width, 1), 1)
        chosen = batches.rows[:: math.ceil(len(batches.rows) / count)]
        yield len(batches.rows)
        for start in range(0, len(chosen), batches.size):
            yield from batches.read(chosen[start : start + batches.size]).values()


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(part.tobytes())
        else:
            digest.update(json.dumps(part, default=str, sort_keys=True).encode())
    return digest.hexdigest()

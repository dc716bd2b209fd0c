"""Reads the `train` section of a graph file into a `Recipe`, which checks the values."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nnc import schedules
from nnc.commands.framework.registry import registered
from nnc.commands.optimizers import Optimizer
from nnc.core.dtypes import Array
from nnc.core.errors import brief, suggestion
from nnc.formats import Weights
from nnc.formats.data import arrays, inputs
from nnc.formats.yaml.blocks import GRAPH_KEYS
from nnc.formats.yaml.document import Entry, Map, Scalar
from nnc.formats.yaml.graph_file import open_graph_file
from nnc.formats.yaml.reader import PREVIOUS, Reader
from nnc.formats.yaml.syntax import computed, read_command, read_count
from nnc.graph.graph import Graph
from nnc.training.recipe import SETTINGS, Recipe

# The section has a key for each argument of a recipe that the rest of the file does not supply.
_ARGUMENTS = [field.name for field in dataclasses.fields(Recipe) if field.init]
_KEYS = (*GRAPH_KEYS, *(name for name in _ARGUMENTS if name not in ("graph", "seed")))
DECAYS = {"cosine": ("steps", "floor"), "step": ("every", "factor")}


def read_recipe(path: Path, weights: Weights, arguments: Mapping[str, object]) -> Recipe | None:
    """Returns the file's recipe, or None if it has no `train` section."""
    with open_graph_file(path, weights, arguments) as (root, stored):
        if "train" not in root:
            return None
        section = root["train"].as_map().check_keys(*_KEYS)
        reader = Reader(root, stored)
        reader.extend(section)
        loss = reader.symbol(section.get("loss", PREVIOUS)).name
    graph = Graph.from_function(reader.graph.function())
    optimizer = _optimizer(section["optimizer"])
    options: dict[str, Any] = {
        key: computed(section[key].value) for key in SETTINGS if key in section
    }
    for key in ("freeze", "unfreeze"):
        if not (patterns := section.get(key)).is_null:
            options[key] = [entry.name() for entry in patterns.as_list()]
    with ExitStack() as stack:
        data = _open_data(section["data"], path.parent, graph, stack)
        held_out = section.get("validation")
        if isinstance(validation := held_out.value, str | dict):
            validation = _open_data(held_out, path.parent, graph, stack)
        options.update(validation=validation, seed=reader.seed)
        with section.locate_errors():
            recipe = Recipe(graph, graph[loss], optimizer, data, **options)
    schedule = _schedule(section.get("schedule").as_map(), recipe.steps)
    recipe = dataclasses.replace(recipe, schedule=schedule)
    with section.locate_errors():
        recipe.prepare()  # Errors that only differentiation finds also get their place here.
    return recipe


def _optimizer(entry: Entry) -> Optimizer:
    node = entry
    if not isinstance(node, Map):  # `optimizer: adam` is short for `optimizer: {cmd: adam}`.
        node = Map(entry.mark, [(Scalar(entry.mark, "cmd"), entry)])
    command = read_command(node, ("cmd",))
    if not isinstance(command, Optimizer):
        known = [name for name, kind in registered.items() if issubclass(kind, Optimizer)]
        raise node["cmd"].error(f"expected one of {', '.join(known)}, found {command.name!r}")
    return command


def _open_data(entry: Entry, folder: Path, graph: Graph, stack: ExitStack) -> Mapping[str, Array]:
    """Returns each input's array: all from one npz or CSV file, or each from its own source.

    An npz file stays open until `stack` closes.
    """
    if isinstance(entry, Map):
        sources = entry.check_keys(*graph.inputs).pairs
        return {name: _array(graph, name, source, folder) for name, (_, source) in sources.items()}
    path = folder / entry.name()
    if inputs.is_table(path):
        return {name: _array(graph, name, entry, folder) for name in graph.inputs}
    if not arrays.is_npz(path):
        raise entry.error(
            "expected an npz file, a CSV file, or a mapping from inputs to files, "
            f"found {entry.name()!r}"
        )
    with entry.locate_errors():
        return stack.enter_context(arrays.open_arrays(path))


def _array(graph: Graph, name: str, source: Entry, folder: Path) -> Array:
    key = None
    if isinstance(source, Map):
        key = source["from"].name() if "from" in source.check_keys("file", "from") else None
        source = source["file"]
    path = folder / source.name()
    with source.locate_errors():
        return inputs.read_stored(graph, name, [path], key, mapped=True)


def _schedule(fields: Map, steps: int) -> schedules.Schedule | None:
    decay = fields["decay"].name() if "decay" in fields else None
    if decay and decay not in DECAYS:
        raise fields["decay"].error(f"unknown decay {brief(decay)}{suggestion(decay, DECAYS)}")
    fields.check_keys("warmup", "decay", *(DECAYS[decay] if decay else ()))
    warmup = read_count(fields.get("warmup", "0"))
    options = {k: computed(v) for k, v in fields.values_except(("warmup", "decay")).items()}
    if decay == "cosine":
        options.setdefault("steps", max(steps - warmup, 1))
    elif decay == "step":
        options["every"] = computed(fields["every"].value)  # The lookup reports a missing key.
    with fields.locate_errors():
        schedule = getattr(schedules, decay)(**options) if decay else None
        return schedules.warmup(warmup, schedule) if warmup else schedule

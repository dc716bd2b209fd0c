"""Reads the `train` section of a graph file into a `Recipe`, which checks the values."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nnc import schedules
from nnc.commands.framework.registry import registered
from nnc.commands.optimizers import Optimizer
from nnc.compiler.training.parameter_groups import Optimizers
from nnc.core.dtypes import Array
from nnc.core.errors import brief, suggestion
from nnc.formats import Weights
from nnc.formats.data import arrays, inputs
from nnc.formats.data.picture_folders import Pictures
from nnc.formats.yaml.blocks import GRAPH_KEYS
from nnc.formats.yaml.document import Entry, Map, Scalar
from nnc.formats.yaml.graph_file import open_graph_file
from nnc.formats.yaml.reader import PREVIOUS, Reader
from nnc.formats.yaml.syntax import computed, read_command, read_count
from nnc.graph import adapters
from nnc.graph.graph import Graph
from nnc.ir.preprocessing import AUGMENT_KEYS
from nnc.training.recipe import SETTINGS, Recipe

# The section has a key for each argument of a recipe that the rest of the file does not supply.
_ARGUMENTS = [field.name for field in dataclasses.fields(Recipe) if field.init]
# The last two serve sources and modules, which only a program can give.
_NOT_KEYS = ("graph", "seed", "padding", "shapes")
_KEYS = (*GRAPH_KEYS, "lora", *(name for name in _ARGUMENTS if name not in _NOT_KEYS))
DECAYS = {"cosine": ("steps", "floor"), "linear": ("steps", "floor"), "step": ("every", "factor")}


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
    if not section.get("lora").is_null:
        graph = _with_lora(graph, section["lora"], reader.seed)
    optimizer = _optimizers(section["optimizer"])
    options: dict[str, Any] = {
        key: computed(section[key].value) for key in SETTINGS if key in section
    }
    for key in ("freeze", "unfreeze"):
        if not (patterns := section.get(key)).is_null:
            options[key] = _names(patterns)
    if not section.get("monitor").is_null:
        options["monitor"] = section["monitor"].name()
    options["augment"] = section.get("augment").as_map().check_keys(*AUGMENT_KEYS).value
    metrics = section.get("metrics").named_values()
    options["metrics"] = {name: (source or key).name() for name, (key, source) in metrics.items()}
    with ExitStack() as stack:
        data = _open_data(section["data"], path.parent, graph, stack, bool(options["augment"]))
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


def _names(entry: Entry) -> list[str]:
    return [] if entry.is_null else [each.name() for each in entry.as_list()]


def _with_lora(graph: Graph, entry: Entry, seed: int) -> Graph:
    fields = entry
    if not isinstance(fields, Map):  # `lora: PATTERNS` is short for `lora: {weights: PATTERNS}`.
        fields = Map(entry.mark, [(Scalar(entry.mark, "weights"), entry)])
    fields.check_keys("weights", "train", *adapters.SETTINGS)
    options = {key: computed(fields[key].value) for key in adapters.SETTINGS if key in fields}
    weights, train = _names(fields["weights"]), _names(fields.get("train"))
    with fields.locate_errors():
        return adapters.lora(graph, weights, train=train, seed=seed, **options)


def _optimizers(entry: Entry) -> Optimizers:
    """A mapping without `cmd` has an optimiser for each pattern, unless it has numbers."""
    if not isinstance(entry, Map) or "cmd" in entry:
        return _optimizer(entry)
    if not entry.pairs or any(isinstance(value, int | float) for value in entry.value.values()):
        return _optimizer(entry)
    return {p: None if each.is_null else _optimizer(each) for p, (_, each) in entry.pairs.items()}


def _optimizer(entry: Entry) -> Optimizer:
    node = entry
    if not isinstance(node, Map):  # `optimizer: adam` is short for `optimizer: {cmd: adam}`.
        node = Map(entry.mark, [(Scalar(entry.mark, "cmd"), entry)])
    command = read_command(node, ("cmd",))
    if not isinstance(command, Optimizer):
        known = [name for name, kind in registered.items() if issubclass(kind, Optimizer)]
        raise node["cmd"].error(f"expected one of {', '.join(known)}, found {command.name!r}")
    return command


def _open_data(
    entry: Entry, folder: Path, graph: Graph, stack: ExitStack, is_augmented: bool = False
) -> object:
    """Returns each input's array: all from one npz or CSV file, or each from its own source.

    An npz file stays open until `stack` closes. A folder of classes is left to the recipe.
    """
    if isinstance(entry, Map):
        sources = entry.check_keys(*graph.inputs).pairs
        return {
            name: _array(graph, name, source, folder, is_augmented)
            for name, (_, source) in sources.items()
        }
    path = folder / entry.name()
    if os.path.isdir(path):
        return path
    if inputs.is_table(path):
        return {name: _array(graph, name, entry, folder) for name in graph.inputs}
    if not arrays.is_npz(path):
        raise entry.error(
            "expected an npz file, a CSV file, a folder of classes, or a mapping from inputs to "
            f"files, found {entry.name()!r}"
        )
    with entry.locate_errors():
        return stack.enter_context(arrays.open_arrays(path))


def _array(
    graph: Graph, name: str, source: Entry, folder: Path, is_augmented: bool = False
) -> Array | Pictures:
    key = None
    if isinstance(source, Map):
        key = source["from"].name() if "from" in source.check_keys("file", "from") else None
        source = source["file"]
    path = folder / source.name()
    with source.locate_errors():
        if is_augmented and inputs.holds_images(path):
            return Pictures.of(graph, name, [path])
        return inputs.read_stored(graph, name, [path], key, mapped=True)


def _schedule(fields: Map, steps: int) -> schedules.Schedule | None:
    decay = fields["decay"].name() if "decay" in fields else None
    if decay and decay not in DECAYS:
        raise fields["decay"].error(f"unknown decay {brief(decay)}{suggestion(decay, DECAYS)}")
    fields.check_keys("warmup", "decay", *(DECAYS[decay] if decay else ()))
    warmup = read_count(fields.get("warmup", "0"))
    options = {k: computed(v) for k, v in fields.values_except(("warmup", "decay")).items()}
    if decay in ("cosine", "linear"):
        options.setdefault("steps", max(steps - warmup, 1))
    elif decay == "step":
        options["every"] = computed(fields["every"].value)  # The lookup reports a missing key.
    with fields.locate_errors():
        schedule = getattr(schedules, decay)(**options) if decay else None
        return schedules.warmup(warmup, schedule) if warmup else schedule

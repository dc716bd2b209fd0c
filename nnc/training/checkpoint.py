"""Checkpoints: safetensors files with a JSON record among their metadata.

Weights go by their own names, so a checkpoint also serves as a graph's weights.
"""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np

from nnc.core.dtypes import Array
from nnc.core.errors import Error, FileError, brief
from nnc.formats import files
from nnc.formats.data import arrays
from nnc.ir.fingerprint import digest
from nnc.training import migration
from nnc.training.identity import (
    FROZEN,
    GRAPH,
    UNFROZEN,
    WEIGHTS,
    Imported,
    identify,
    imported_parameters,
    schedule_so_far,
)
from nnc.training.metrics import Epoch, Tally
from nnc.training.recipe import Recipe
from nnc.training.run import Run, Snapshot

VERSION = 3
_RECORD = "nnc.checkpoint"
_OPTIMIZER = "nnc.optimizer/"
_RESERVED_BY_SAFETENSORS = "__metadata__"


class Checkpoint:
    """The file in which runs of one recipe keep their state."""

    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path = path
        self._recipe = recipe
        self._identity = identify(recipe)
        self._imported = imported_parameters(recipe)

    def facts(self) -> list[str]:
        """What the ranks of a run must agree on. Their weights are rank 0's in any case."""
        frozen = [name for name, each in self._imported.items() if each.is_frozen]
        settings = {**self._identity, WEIGHTS: None, "epochs": self._recipe.epochs}
        settings[FROZEN] = digest([settings[FROZEN], *frozen])
        return [f"{what} {value}" for what, value in settings.items()]

    def save(self, run: Run) -> None:
        snapshot = run.snapshot()
        held, keys = _packed(snapshot, self._recipe.graph.symbols)
        record = {
            "version": VERSION,
            "recipe": self._identity,
            "imported": self._imported,
            "keys": keys,
            "schedule": schedule_so_far(self._recipe, snapshot.step),
            "step": snapshot.step,
            "tally": dataclasses.asdict(snapshot.tally),
            "history": [epoch._asdict() for epoch in snapshot.history],
        }
        metadata = {_RECORD: json.dumps(record | {"checksum": _checksum(record, held)})}
        files.atomic_write(self.path, lambda draft: arrays.write_safetensors(draft, held, metadata))

    def restore(self, run: Run) -> None:
        with arrays.open_arrays(self.path) as archive, files.attempt("resume from it", self.path):
            if _RECORD not in archive.metadata:
                raise FileError(f"{self.path}: this is not a checkpoint of nnc")
            record = json.loads(archive.metadata[_RECORD])
            self._check_version(record["version"])
            held = dict(archive)
            stored = self._snapshot(record, held)
            # Earlier versions have no checksum, unless it is the version that is damaged.
            expected = record.pop("checksum", None)
            is_unchecked = expected is None and record["version"] < 3
            is_whole = is_unchecked or expected == _checksum(record, held)
            if is_whole and (difference := self._difference(record, stored)):
                raise FileError(
                    f"{self.path}: this is the checkpoint of another run: {difference}\n"
                    "Train into another folder, or restart to replace it."
                )
            self._check_counts(stored)
            if not is_whole:
                raise ValueError("it is damaged, as its checksum shows: restore a copy, or restart")
            try:
                run.restore(migration.adapted(stored, run))
            except Error as error:
                raise FileError(f"{self.path}: cannot resume from it: {error}") from None

    def _check_version(self, version: int) -> None:
        if version not in range(1, VERSION + 1):
            advice = ": upgrade nnc" if version > VERSION else ""
            raise FileError(
                f"{self.path}: this nnc reads versions 1 to {VERSION}, not {version}{advice}"
            )

    def _snapshot(self, record: Any, held: Mapping[str, Array]) -> Snapshot:
        keys = record.get("keys", {"optimizer": _OPTIMIZER, "renamed": {}})
        weights, optimizer = {}, {}
        for key, array in held.items():
            # Before version 3, a weight's name could start with the optimiser's prefix too.
            if key.startswith(keys["optimizer"]) and key not in self._recipe.graph:
                optimizer[key.removeprefix(keys["optimizer"])] = array
            else:
                weights[keys["renamed"].get(key, key)] = array
        history = [Epoch(**_figures(epoch, Epoch)) for epoch in record["history"]]
        tally = Tally(**_figures(record["tally"], Tally))
        return Snapshot(weights, optimizer, record["step"], tally, history)

    def _check_counts(self, stored: Snapshot) -> None:
        batches = len(self._recipe.training_batches)
        into_epoch = stored.step - len(stored.history) * batches
        if (
            not 0 <= into_epoch <= batches
            or (into_epoch > 0) != (stored.tally.samples > 0)
            or stored.step != stored.optimizer.get("step", stored.step)
        ):
            raise ValueError("its counts of steps, samples and epochs disagree")

    def _difference(self, record: Any, stored: Snapshot) -> str | None:
        settings = dict(record["recipe"])
        if record["version"] < 3:
            other = migration.graph_difference(self._recipe, record, stored)
            settings |= {what: self._identity[what] for what in (GRAPH, WEIGHTS, FROZEN, UNFROZEN)}
        else:
            other = self._imported_difference(record["imported"])
        for what, now in self._identity.items():
            if (then := settings[what]) != now or what == other:
                if isinstance(now, str):
                    return f"it differs in its {what}"
                return f"its {what} was {then}, not {now}"
        step = record["step"]
        if step > self._recipe.steps:
            return f"it is at step {step}, but this run ends at step {self._recipe.steps}"
        # Another machine's cosine may round differently.
        if not np.allclose(record["schedule"], schedule_so_far(self._recipe, step), 1e-12, 1e-15):
            return f"its schedule gave other rates up to step {step}"
        return None

    def _imported_difference(self, stored: Mapping[str, Any]) -> str | None:
        """The model is the same, so a parameter that only one side has is the importer's doing."""
        pairs = [(Imported(*stored[n]), now) for n, now in self._imported.items() if n in stored]
        if any(then.digest != now.digest for then, now in pairs):
            return WEIGHTS
        return FROZEN if any(then != now for then, now in pairs) else None


def _packed(snapshot: Snapshot, names: Collection[str]) -> tuple[dict[str, Array], object]:
    """A snapshot's tensors under keys that cannot collide with `names`, and how to undo that.

    The one name that safetensors reserves gets the key that `Graph.save` gives it.
    """
    prefix, held, renamed = _OPTIMIZER, dict(snapshot.weights), {}
    while any(name.startswith(prefix) for name in names):
        prefix = f"{prefix[:-1]}_/"
    if (key := _RESERVED_BY_SAFETENSORS) in held:
        while key in names:
            key += "_"
        held[key], renamed[key] = held.pop(_RESERVED_BY_SAFETENSORS), _RESERVED_BY_SAFETENSORS
    held |= {prefix + name: array for name, array in snapshot.optimizer.items()}
    return held, {"optimizer": prefix, "renamed": renamed}


def _checksum(record: Mapping[str, object], held: Mapping[str, Array]) -> int:
    """A CRC is enough to notice accidents, and several times as fast as a cryptographic digest."""
    keys = sorted(held)
    specs = [(key, held[key].dtype.name, held[key].shape) for key in keys]
    checksum = zlib.crc32(json.dumps([record, specs], sort_keys=True).encode())
    for key in keys:
        checksum = zlib.crc32(held[key].ravel().view(np.uint8).data, checksum)
    return checksum


def _figures(stored: Any, kind: type) -> Any:
    """`stored`, if it has a number of the declared type for each of `kind`'s fields."""
    for name, declared in get_type_hints(kind).items():
        value = stored[name]
        is_count = type(value) is int and 0 <= value < 2**63
        if not is_count and (isinstance(value, int) or not isinstance(value, declared)):
            raise ValueError(f"its {name} is {brief(value)}")
    return stored

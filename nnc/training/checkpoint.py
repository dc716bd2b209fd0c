"""Saves and restores checkpoints, so that a resumed run ends on the same bits as an unbroken one.

A checkpoint is one safetensors file, written atomically. It holds the weights under their own
names, so it also serves as a graph's weights, and the optimiser's state under a prefix. A JSON
record in its metadata holds the format's version, the step, the metrics so far, the recipe's
digests (see `recipe_digests`) and a CRC-32 of the record and all tensors. No random state is
stored, since it follows from the seed and the step.

Restoring checks the version, that the digests are those of this recipe, that the counts agree and
that the checksum matches. `migration` covers what earlier releases wrote:

- Version 1 digests the graph with symbolic sizes as text.
- Version 2 digests their values at sample points instead.
- Version 3 identifies an imported model independently of its translation into nodes. It also adds
  the checksum, and keys for the optimiser's state that cannot collide with the names of weights.
"""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np

from nnc.compiler.training.updates import ACCUMULATED
from nnc.core.dtypes import Array
from nnc.core.errors import Error, FileError, brief
from nnc.formats import files
from nnc.formats.data.arrays import open_arrays, safetensors_key, write_safetensors
from nnc.ir.fingerprint import digest
from nnc.training import migration, recipe_digests
from nnc.training.epoch_loop import Run, Snapshot
from nnc.training.metrics import Epoch, EpochFields, MetricSums
from nnc.training.recipe import Recipe
from nnc.training.recipe_digests import FROZEN, GRAPH, LATER_SETTINGS, UNFROZEN, WEIGHTS, Imported

VERSION = 3
_RECORD = "nnc.checkpoint"
_OPTIMIZER = "nnc.optimizer/"
_BEST = "/best"


class Checkpoint:
    """The checkpoint file of one recipe."""

    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path = path
        self._recipe = recipe
        self._identity = recipe_digests.identify(recipe)
        self._imported = recipe_digests.imported_parameters(recipe)

    def shared_settings(self) -> list[str]:
        """Lists what all ranks must agree on. Weights may differ, as rank 0 broadcasts its own."""
        frozen = [name for name, each in self._imported.items() if each.is_frozen]
        settings = {**self._identity, WEIGHTS: None, "epochs": self._recipe.epochs}
        settings["patience"] = self._recipe.patience, *self._recipe.watched
        settings[FROZEN] = digest([settings[FROZEN], *frozen])
        return [f"{what} {value}" for what, value in settings.items()]

    def save(self, run: Run) -> None:
        snapshot = run.snapshot()
        tensors, keys = _flatten(snapshot, self._recipe.graph.symbols)
        record = {
            "version": VERSION,
            "recipe": self._identity,
            "imported": self._imported,
            "keys": keys,
            "schedule": recipe_digests.schedule_samples(self._recipe, snapshot.step),
            "step": snapshot.step,
            "tally": dataclasses.asdict(snapshot.tally),
            "position": snapshot.position,
            "history": [
                {**each._asdict(), "metrics": dict(each.metrics)} for each in snapshot.history
            ],
        }
        metadata = {_RECORD: json.dumps(record | {"checksum": _checksum(record, tensors)})}
        files.atomic_write(self.path, lambda path: write_safetensors(path, tensors, metadata))

    def restore(self, run: Run) -> None:
        with open_arrays(self.path) as archive, files.attempt("resume from it", self.path):
            if _RECORD not in archive.metadata:
                raise FileError(f"{self.path}: this is not a checkpoint of nnc")
            record = json.loads(archive.metadata[_RECORD])
            if (version := record["version"]) not in range(1, VERSION + 1):
                advice = ": upgrade nnc" if version > VERSION else ""
                raise FileError(
                    f"{self.path}: this nnc reads versions 1 to {VERSION}, not {version}{advice}"
                )
            tensors = dict(archive)
            stored = self._unflatten(record, tensors)
            # Versions 1 and 2 have no checksum. If one is there, the version itself is damaged.
            expected = record.pop("checksum", None)
            is_unchecked = expected is None and version < 3
            is_intact = is_unchecked or expected == _checksum(record, tensors)
            if is_intact and (difference := self._difference(record, stored)):
                raise FileError(
                    f"{self.path}: this is the checkpoint of another run: {difference}\n"
                    "Train into another folder, or restart to replace it."
                )
            self._check_counts(stored)
            if not is_intact:
                raise ValueError("it is damaged, as its checksum shows: restore a copy, or restart")
            try:
                run.restore(migration.migrate_parameters(stored, run))
            except Error as error:
                raise FileError(f"{self.path}: cannot resume from it: {error}") from None

    def _unflatten(self, record: Any, tensors: Mapping[str, Array]) -> Snapshot:
        keys = record.get("keys", {"optimizer": _OPTIMIZER, "renamed": {}})
        weights, optimizer = {}, {}
        for key, array in tensors.items():
            # Before version 3, a weight's name could start with the optimiser's prefix too.
            if key.startswith(keys["optimizer"]) and key not in self._recipe.graph:
                optimizer[key.removeprefix(keys["optimizer"])] = array
            else:
                weights[keys["renamed"].get(key, key)] = array
        best = {
            k.removesuffix(_BEST): optimizer.pop(k) for k in list(optimizer) if k.endswith(_BEST)
        }
        history = [
            Epoch(**_numbers(each, EpochFields)).with_metrics(each.get("metrics", {}))
            for each in record["history"]
        ]
        sums = record["tally"]
        tally = MetricSums(**_numbers(sums, MetricSums), metrics=sums.get("metrics", {}))
        # Before there was accumulation, a step was a batch.
        implied = record["step"] - len(history) * (self._recipe.training_batches.count or 0)
        position = record.get("position", implied)
        return Snapshot(weights, optimizer, record["step"], position, tally, history, best)

    def _check_counts(self, stored: Snapshot) -> None:
        batches, position = self._recipe.training_batches.count, stored.position
        runs = stored.step * self._recipe.accumulate + stored.optimizer.get(ACCUMULATED, 0)
        if (
            not 0 <= position <= (batches or runs)
            or (batches and runs != len(stored.history) * batches + position)
            or (position > 0) != (stored.tally.samples > 0)
            or stored.step != stored.optimizer.get("step", stored.step)
        ):
            raise ValueError("its counts of steps, samples and epochs disagree")

    def _difference(self, record: Any, stored: Snapshot) -> str | None:
        """Describes the first sign that the checkpoint is from another recipe, or returns None."""
        settings = LATER_SETTINGS | record["recipe"]
        if record["version"] < 3:
            other = migration.graph_difference(self._recipe, record, stored)
            settings |= {what: self._identity[what] for what in (GRAPH, WEIGHTS, FROZEN, UNFROZEN)}
        else:
            other = self._imported_difference(record["imported"])
        for what, now in self._identity.items():
            if (then := settings[what]) != now or what == other:
                if isinstance(now, str) or isinstance(then, str):
                    return f"it differs in its {what}"
                return f"its {what} was {then}, not {now}"
        step = record["step"]
        if (steps := self._recipe.known_steps) is not None and step > steps:
            return f"it is at step {step}, but this run ends at step {steps}"
        if (epoch := len(stored.history) + bool(stored.position)) > self._recipe.epochs:
            return f"it is at epoch {epoch}, but this run ends with epoch {self._recipe.epochs}"
        # Another machine's cosine may round differently.
        factors = recipe_digests.schedule_samples(self._recipe, step)
        if not np.allclose(record["schedule"], factors, rtol=1e-12, atol=1e-15):
            return f"its schedule gave other rates up to step {step}"
        return None

    def _imported_difference(self, stored: Mapping[str, Any]) -> str | None:
        """Compares the imported parameters that both the checkpoint and the recipe have.

        The model itself is the same, so any other parameter is due to a change in the importer.
        """
        pairs = [(Imported(*stored[n]), now) for n, now in self._imported.items() if n in stored]
        if any(then.digest != now.digest for then, now in pairs):
            return WEIGHTS
        return FROZEN if any(then != now for then, now in pairs) else None


def _flatten(snapshot: Snapshot, names: Collection[str]) -> tuple[dict[str, Array], object]:
    """Returns a snapshot's tensors under distinct keys, and the record's entry for decoding them.

    The optimiser's prefix is one that none of the graph's `names` starts with. Weights have the
    same keys as in `Graph.save`.
    """
    prefix = _OPTIMIZER
    while any(name.startswith(prefix) for name in names):
        prefix = f"{prefix[:-1]}_/"
    keys = {safetensors_key(name, names): name for name in snapshot.weights}
    tensors = {key: snapshot.weights[name] for key, name in keys.items()}
    tensors |= {prefix + name: array for name, array in snapshot.optimizer.items()}
    tensors |= {prefix + name + _BEST: array for name, array in snapshot.best.items()}
    return tensors, {"optimizer": prefix, "renamed": {k: n for k, n in keys.items() if k != n}}


def _checksum(record: Mapping[str, object], tensors: Mapping[str, Array]) -> int:
    """Returns a CRC-32, which detects corruption several times as fast as a cryptographic hash."""
    keys = sorted(tensors)
    specs = [(key, tensors[key].dtype.name, tensors[key].shape) for key in keys]
    checksum = zlib.crc32(json.dumps([record, specs], sort_keys=True).encode())
    for key in keys:
        checksum = zlib.crc32(tensors[key].ravel().view(np.uint8).data, checksum)
    return checksum


def _numbers(stored: Any, kind: type) -> dict[str, Any]:
    """Takes the numeric fields of a `kind` from JSON, checking that each has its declared type."""
    fields = {name: each for name, each in get_type_hints(kind).items() if name != "metrics"}
    for name, declared in fields.items():
        value = stored[name]
        is_count = type(value) is int and 0 <= value < 2**63
        if not is_count and (isinstance(value, int) or not isinstance(value, declared)):
            raise ValueError(f"its {name} is {brief(value)}")
    return {name: stored[name] for name in fields}

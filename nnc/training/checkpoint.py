"""Checkpoints: safetensors files with a JSON record among their metadata.

Weights go by their own names, so a checkpoint also serves as a graph's weights.
"""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np

from nnc.core.errors import Error, FileError, brief
from nnc.formats import arrays, files
from nnc.training.identity import identify, schedule_so_far, suits_version_1
from nnc.training.metrics import Epoch, Tally
from nnc.training.recipe import Recipe
from nnc.training.run import Run, Snapshot

VERSION = 2
_RECORD = "nnc.checkpoint"
_OPTIMIZER = "nnc.optimizer/"


class Checkpoint:
    """The file in which runs of one recipe keep their state."""

    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path = path
        self._recipe = recipe
        self._identity = identify(recipe)

    def facts(self) -> list[str]:
        """What the ranks of a run must agree on. Their weights are rank 0's in any case."""
        settings = {**self._identity, "starting weights": None, "epochs": self._recipe.epochs}
        return [f"{what} {value}" for what, value in settings.items()]

    def save(self, run: Run) -> None:
        snapshot = run.snapshot()
        record = {
            "version": VERSION,
            "recipe": self._identity,
            "schedule": schedule_so_far(self._recipe, snapshot.step),
            "step": snapshot.step,
            "tally": dataclasses.asdict(snapshot.tally),
            "history": [epoch._asdict() for epoch in snapshot.history],
        }
        held = {**snapshot.weights, **{_OPTIMIZER + k: v for k, v in snapshot.optimizer.items()}}
        metadata = {_RECORD: json.dumps(record)}
        files.write_whole(self.path, lambda draft: arrays.write_safetensors(draft, held, metadata))

    def restore(self, run: Run) -> None:
        metadata = arrays.read_metadata(self.path)
        if _RECORD not in metadata:
            raise FileError(f"{self.path}: this is not a checkpoint of nnc")
        with files.attempt("resume from it", self.path), arrays.open_arrays(self.path) as held:
            record = json.loads(metadata[_RECORD])
            self._check(record)
            optimizer = {
                name.removeprefix(_OPTIMIZER): held[name]
                for name in held
                if name.startswith(_OPTIMIZER)
            }
            history = [Epoch(**_figures(epoch, Epoch)) for epoch in record["history"]]
            tally = Tally(**_figures(record["tally"], Tally))
            into_epoch = record["step"] - len(history) * len(self._recipe.training_batches)
            if (
                not 0 <= into_epoch <= len(self._recipe.training_batches)
                or (into_epoch > 0) != (tally.samples > 0)
                or record["step"] != optimizer.get("step", record["step"])
            ):
                raise ValueError("its counts of steps, samples and epochs disagree")
            try:
                run.restore(Snapshot(held, optimizer, record["step"], tally, history))
            except Error as error:
                raise FileError(f"{self.path}: cannot resume from it: {error}") from None

    def _check(self, record: Any) -> None:
        if record["version"] == 1:
            if suits_version_1(self._recipe, record["recipe"]["graph"]):
                record["recipe"]["graph"] = self._identity["graph"]
        elif (version := record["version"]) != VERSION:
            advice = ": upgrade nnc" if version > VERSION else ""
            raise FileError(
                f"{self.path}: this nnc reads versions 1 and {VERSION}, not {version}{advice}"
            )
        if difference := self._difference(record):
            raise FileError(
                f"{self.path}: this is the checkpoint of another run: {difference}\n"
                "Train into another folder, or restart to replace it."
            )

    def _difference(self, record: Any) -> str | None:
        for what, now in self._identity.items():
            if (then := record["recipe"][what]) != now:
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


def _figures(stored: Any, kind: type) -> Any:
    """`stored`, if it has a number of the declared type for each of `kind`'s fields."""
    for name, declared in get_type_hints(kind).items():
        value = stored[name]
        is_count = type(value) is int and 0 <= value < 2**63
        if not is_count and (isinstance(value, int) or not isinstance(value, declared)):
            raise ValueError(f"its {name} is {brief(value)}")
    return stored

"""The output folder of a training run: the names of its files, its lock and its clean-up."""

from __future__ import annotations

import contextlib
import fcntl
from collections.abc import Iterator, Sequence
from pathlib import Path

from nnc.compiler.training.lora import adapters_of
from nnc.core.errors import FileError
from nnc.formats import files
from nnc.graph.adapters import save_lora
from nnc.graph.graph import Graph
from nnc.training.recipe import Recipe

# The safetensors library writes to such a file first, so a killed run can leave a large one behind.
_SAFETENSORS_TEMPORARIES = ".tmp" + "[0-9A-Za-z]" * 6


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint.safetensors"
        self.model = path / "model.yaml"
        self.weights = path / "model.safetensors"
        self.log = path / "log.csv"
        self.plot = path / "curves.png"
        self.adapters = path / "adapters.safetensors"
        self.classes = path / "classes.txt"
        self._results = (self.model, self.weights, self.log, self.plot)

    @contextlib.contextmanager
    def locked(self, recipe: Recipe) -> Iterator[None]:
        """Creates the folder, locks out other runs and deletes what killed ones left behind."""
        # A run writes its checkpoint first, so without one these files are someone else's.
        results = [*self._results, *[self.classes] * bool(recipe.classes)]
        results += [self.adapters] * bool(adapters_of(recipe.graph.function()))
        for path in () if self.checkpoint.exists() else results:
            if path.exists():
                raise FileError(
                    f"{path}: training would replace this file, and no checkpoint beside it says "
                    "that training wrote it: choose another folder"
                )
        with contextlib.ExitStack() as stack:
            with files.attempt("train into it", self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((self.path / ".lock").open("a"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise FileError(f"{self.path}: another run is training into it") from None
                for path in (self.checkpoint, self.log, self.plot, self.adapters, self.classes):
                    files.remove_temporaries(path)
                for path in self.path.glob(_SAFETENSORS_TEMPORARIES):
                    path.unlink()
            yield

    def save_model(self, model: Graph, classes: Sequence[str]) -> None:
        model.save(self.model)
        if adapters_of(model.function()):
            save_lora(self.adapters, model)
        if classes:
            lines = "".join(f"{name}\n" for name in classes).encode(errors="surrogateescape")
            files.atomic_write(self.classes, lambda temporary: temporary.write_bytes(lines))
        # Not earlier: after a killed save, the old model may name a temporary file as its weights.
        with files.attempt("tidy it", self.path):
            files.remove_temporaries(self.model)
            files.remove_temporaries(self.weights)

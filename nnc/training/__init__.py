"""Training runs: epochs over data, with validation, a log and checkpoints.

A `Recipe` describes a run, and `train_section` reads one from a graph file. `epoch_loop` does the
steps, while `driver` handles checkpoints, signals and output around it.
"""

from __future__ import annotations

from collections.abc import Mapping

from nnc.core.errors import FileError
from nnc.formats import PathLike, as_arguments, as_path, as_weights
from nnc.training.driver import Trained, train
from nnc.training.epoch_loop import DivergenceError
from nnc.training.recipe import Recipe

__all__ = ["DivergenceError", "Recipe", "Trained", "load_recipe", "train"]


def load_recipe(
    path: PathLike,
    *,
    weights: PathLike | Mapping[str, object] | None = None,
    arguments: Mapping[str, object] | None = None,
) -> Recipe:
    """Reads the recipe in a graph file's `train` section. The options are those of `nnc.load`."""
    from nnc.training.train_section import read_recipe

    recipe = read_recipe(as_path(path), as_weights(weights), as_arguments(arguments))
    if recipe is None:
        raise FileError(f"{as_path(path)}:1:1: there is no `train` section to say how to train it")
    return recipe

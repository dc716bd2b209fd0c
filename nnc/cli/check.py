"""Validate a graph file without running it."""

from __future__ import annotations

import argparse
from pathlib import Path

from nnc.cli import graph_file
from nnc.formats import as_weights, is_onnx

add_arguments = graph_file.add_arguments


def execute(arguments: argparse.Namespace) -> None:
    from nnc.training.batches import Batches
    from nnc.training.train_section import read_recipe

    graph = graph_file.load(arguments)
    path, weights = Path(arguments.file), as_weights(arguments.weights)
    recipe = None if is_onnx(path) else read_recipe(path, weights, dict(arguments.set))
    print(f"{arguments.file}: ok ({graph_file.summary(graph)})")
    roles = {"input": graph.inputs, "state": graph.states, "output": graph.outputs}
    for role, symbols in roles.items():
        for name, symbol in symbols.items():
            print(f"  {role:6} {name}: {symbol.spec}")
    if recipe:
        parts = recipe.training_batches, recipe.validation_batches
        samples, held = (len(each.rows) if isinstance(each, Batches) else 0 for each in parts)
        print(f"  train  {recipe.steps:,} steps on {samples:,} samples, with {held:,} held out")

"""The arguments of the subcommands that look at a compiled graph."""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple

import nnc
from nnc.cli import graph_file, input_files


class Subject(NamedTuple):
    graph: nnc.Graph
    inputs: dict[str, Any]
    sizes: dict[str, int]


def add_arguments(parser: argparse.ArgumentParser, optimize: bool) -> None:
    graph_file.add_arguments(parser)
    input_files.add_arguments(parser)
    parser.add_argument(
        "--size",
        type=_size,
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME=N",
        help="the size of a named dimension that no input gives (default: 1)",
    )
    parser.add_argument(
        "--optimize",
        action=argparse.BooleanOptionalAction,
        default=optimize,
        help="fold and fuse nodes, as a run does (default: %(default)s)",
    )
    parser.add_argument(
        "--train", action="store_true", help="take a step of the file's `train` section instead"
    )
    parser.add_argument("--device", default="cpu", help="where to compile (default: %(default)s)")


def load(arguments: argparse.Namespace) -> Subject:
    """A trainer takes its first batch, unless it is given inputs or sizes."""
    recipe = nnc.load_recipe(arguments.file, weights=arguments.weights) if arguments.train else None
    graph = recipe.prepare()[1] if recipe else graph_file.load(arguments)
    inputs, sizes = input_files.read(arguments, graph), dict(arguments.size)
    if recipe and not (inputs or sizes):
        inputs = recipe.training_batches.read(recipe.training_batches.rows_of(0))
    return Subject(graph, inputs, sizes)


def _size(text: str) -> tuple[str, int]:
    name, _, size = text.partition("=")
    if not (name and size.isdecimal()):
        raise argparse.ArgumentTypeError(f"expected NAME=N, such as batch=8, found {text!r}")
    return name, int(size)

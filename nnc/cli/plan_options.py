"""The options that `nnc show` and `nnc profile` share, and the plan that they describe."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TypeVar

import nnc
from nnc.cli import graph_file, input_files

T = TypeVar("T")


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


def inspect(tool: Callable[..., T], arguments: argparse.Namespace, **options: object) -> T:
    """Compiles the graph file, and calls a tool such as `nnc.describe` on the plan.

    A trainer runs on its first batch, unless inputs or sizes are given.
    """
    recipe = graph_file.load_recipe(arguments) if arguments.train else None
    graph = recipe.prepare()[1] if recipe else graph_file.load(arguments)
    inputs, sizes = input_files.read(arguments, graph), dict(arguments.size)
    if recipe and not (inputs or sizes):
        inputs = next(recipe.training_batches.epoch(1, is_training=False)).read(slice(None))
    try:
        plan = graph.compile(arguments.device, optimize=arguments.optimize)
        return tool(plan, inputs, sizes=sizes, **options)
    except nnc.Error as error:
        raise error.within(arguments.file) from None


def _size(text: str) -> tuple[str, int]:
    name, _, size = text.partition("=")
    if not (name and size.isdecimal()):
        raise argparse.ArgumentTypeError(f"expected NAME=N, such as batch=8, found {text!r}")
    return name, int(size)

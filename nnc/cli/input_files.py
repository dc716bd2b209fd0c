"""The `--input` option: files that hold a graph's inputs."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import nnc
from nnc.core.dtypes import Array
from nnc.formats.data import arrays, inputs


class _Source(NamedTuple):
    name: str | None
    """None where the file, or the graph, tells which inputs are meant."""
    path: Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        type=_source,
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME=FILE",
        help="an input, in an npy, npz or CSV file, a picture or a folder of pictures; "
        "without NAME=, any but an npy file gives every input that it can",
    )


def read(arguments: argparse.Namespace, graph: nnc.Graph) -> dict[str, Array]:
    sources: Sequence[_Source] = arguments.input
    named = {source.name for source in sources}
    paths: dict[str, list[Path]] = {}
    for name, path in sources:
        for each in [name] if name else _served_by(path, graph, named):
            paths.setdefault(each, []).append(path)
    return {name: inputs.read_input(graph, name, files) for name, files in paths.items()}


def _source(text: str) -> _Source:
    name, sign, rest = text.partition("=")
    if name and rest:
        return _Source(name, Path(rest))
    path = Path(text)
    if text and not sign and (inputs.holds_several(path) or inputs.holds_images(path)):
        return _Source(None, path)
    raise argparse.ArgumentTypeError(
        f"expected NAME=FILE, or an npz file, CSV file or picture alone, found {text!r}"
    )


def _served_by(path: Path, graph: nnc.Graph, named: set[str | None]) -> list[str]:
    if arrays.is_npz(path):
        with arrays.open_arrays(path) as held:
            if not (found := [name for name in graph.inputs if name in held]):
                names = " or ".join(graph.inputs)
                raise nnc.FileError(f"{path}: expected an array called {names}, found {list(held)}")
        return found
    pictured = [name for name, stated in graph.preprocessing.items() if stated.image is not None]
    if inputs.is_table(path):
        found = [name for name in graph.inputs if name not in named and name not in pictured]
    elif len(pictured or graph.inputs) == 1:
        found = list(pictured or graph.inputs)
    else:
        found = []
    if not found:
        raise nnc.GraphError(f"{path}: say which input this is, as NAME=FILE")
    return found

"""The `--input` option: files that hold a graph's inputs."""

from __future__ import annotations

import argparse
from pathlib import Path

import nnc
from nnc.core.dtypes import Array
from nnc.formats.data import arrays, inputs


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
    named = {name for name, _ in arguments.input}
    paths: dict[str, list[Path]] = {}
    for name, path in arguments.input:
        for each in [name] if name else _inputs_in(path, graph, named):
            paths.setdefault(each, []).append(path)
    return {name: inputs.read_input(graph, name, files) for name, files in paths.items()}


def _source(text: str) -> tuple[str | None, Path]:
    """Parses NAME=FILE. The name is None if the file or the graph must tell the inputs."""
    name, sign, rest = text.partition("=")
    if name and rest:
        return name, Path(rest)
    path = Path(text)
    if text and not sign and (inputs.holds_several(path) or inputs.holds_images(path)):
        return None, path
    raise argparse.ArgumentTypeError(
        f"expected NAME=FILE, or an npz file, CSV file or picture alone, found {text!r}"
    )


def _inputs_in(path: Path, graph: nnc.Graph, named: set[str | None]) -> list[str]:
    """Returns the inputs that a file without NAME= provides, given those that have been named."""
    if arrays.is_npz(path):
        with arrays.open_arrays(path) as held:
            if not (found := [name for name in graph.inputs if name in held]):
                names = " or ".join(graph.inputs)
                raise nnc.FileError(f"{path}: expected an array called {names}, found {list(held)}")
        return found
    images = [name for name, stated in graph.preprocessing.items() if stated.image is not None]
    if inputs.is_table(path):
        found = [name for name in graph.inputs if name not in named and name not in images]
    else:
        found = list(images or graph.inputs) if len(images or graph.inputs) == 1 else []
    if not found:
        raise nnc.GraphError(f"{path}: say which input this is, as NAME=FILE")
    return found

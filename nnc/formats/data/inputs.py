"""Reads the value of a graph's input from array files, CSV files or images."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from nnc.core.dtypes import Array
from nnc.core.errors import GraphError, error_context, suggestion
from nnc.formats.data import arrays
from nnc.formats.data.casting import checked_cast
from nnc.formats.data.picture_folders import Pictures, is_image
from nnc.ir.builder import Builder

_CSV_SUFFIXES = (".csv", ".tsv", ".txt")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _CSV_SUFFIXES


def holds_images(path: Path) -> bool:
    return is_image(path) or os.path.isdir(path)


def holds_several(path: Path) -> bool:
    """Returns True if one such file can hold several inputs."""
    return arrays.is_npz(path) or is_table(path)


def read_input(graph: Builder, name: str, paths: Sequence[Path]) -> Array:
    """Reads an input's value from files, and casts it to the input's dtype."""
    values = read_stored(graph, name, paths)
    with error_context(f"{paths[0]}: input {name!r}"):
        return checked_cast(values, graph.inputs[name].dtype)


def read_stored(
    graph: Builder,
    name: str,
    paths: Sequence[Path],
    key: str | None = None,
    *,
    mapped: bool = False,
) -> Array:
    """Works like `read_input`, but an array keeps the dtype that it is stored in.

    `key` is the input's name in the file, if it differs. `mapped` memory-maps an npy file.
    """
    path = paths[0]
    if name not in graph.inputs:
        raise GraphError(f"{path}: the graph has no input {name!r}{suggestion(name, graph.inputs)}")
    if all(map(holds_images, paths)):
        return Pictures.of(graph, name, paths).read()
    if len(paths) > 1:
        raise GraphError(f"{paths[1]}: input {name!r} is given twice, and only images make a batch")
    if not is_table(path):
        return arrays.read_array(path, key or name, mapped=mapped)
    from nnc.formats.data.csv_reader import read_table

    preprocessing = graph.preprocessing.get(name)
    columns = (key,) if key else preprocessing.columns if preprocessing else None
    return read_table(path, name, graph.inputs[name].spec, columns)

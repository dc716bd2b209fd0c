"""Graphs in files. A format's module, and its libraries, are imported on first use."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from nnc.core.collector import collector_paused
from nnc.core.dtypes import Array
from nnc.core.errors import FileError, GraphError, brief
from nnc.graph.graph import Graph

PathLike: TypeAlias = str | os.PathLike[str]


def load(path: PathLike, *, weights: PathLike | Mapping[str, object] | None = None) -> Graph:
    """The graph in a YAML file, or in an ONNX model if the name ends in .onnx.

    `weights` replaces the file's own: a safetensors or npz file, an index of safetensors shards,
    or arrays by name.
    """
    with collector_paused():
        if is_onnx(as_path(path)):
            from nnc.formats.onnx import read_model

            return read_model(as_path(path), as_weights(weights))
        from nnc.formats.reader import read_graph

        return read_graph(as_path(path), as_weights(weights))


def read_input(graph: Graph, name: str, *paths: PathLike) -> Array:
    """The value for an input in an npy, npz or CSV file, or in pictures and folders of them.

    It has the input's dtype, and any preprocessing that the graph states.
    """
    from nnc.formats import inputs

    if not isinstance(graph, Graph) or not isinstance(name, str) or not paths:
        raise GraphError("expected a graph, the name of an input, and at least one file")
    return inputs.read_input(graph, name, [as_path(path) for path in paths])


def save(graph: Graph, path: PathLike) -> None:
    """What `Graph.save` does, once the parameters are held still."""
    from nnc.formats.writer import write_graph

    write_graph(graph, as_path(path))


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def as_weights(value: object) -> Path | Mapping[str, object] | None:
    return value if value is None or isinstance(value, Mapping) else as_path(value)


def as_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise FileError(f"expected the path of a file, found {brief(value)}")
    return Path(os.fsdecode(value))

"""The public functions that read graphs and their inputs from files."""

from __future__ import annotations

from collections.abc import Mapping

from nnc import formats
from nnc.core.collector import collector_paused
from nnc.core.dtypes import Array
from nnc.core.errors import GraphError
from nnc.formats import PathLike
from nnc.graph.graph import Graph


def load(
    path: PathLike,
    *,
    weights: PathLike | Mapping[str, object] | None = None,
    arguments: Mapping[str, object] | None = None,
) -> Graph:
    """The graph in a YAML file, or in an ONNX model if the name ends in .onnx.

    `weights` replaces the file's own: a safetensors, npz or GGUF file, an index of safetensors
    shards, or arrays by name. `arguments` gives values to the arguments that a YAML file declares.
    """
    with collector_paused():
        return Graph.from_function(formats.read(path, weights, arguments))


def read_input(graph: Graph, name: str, *paths: PathLike) -> Array:
    """The value for an input in an npy, npz or CSV file, or in pictures and folders of them.

    It has the input's dtype, and any preprocessing that the graph states.
    """
    from nnc.formats.data import inputs

    if not isinstance(graph, Graph) or not isinstance(name, str) or not paths:
        raise GraphError("expected a graph, the name of an input, and at least one file")
    return inputs.read_input(graph, name, [formats.as_path(path) for path in paths])

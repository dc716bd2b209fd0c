"""Imports ONNX models, through the onnx package.

`nodes` inlines, prunes and sorts a model's nodes, and `initialisers` decides which variables its
stored tensors become. `importer` then hands each node to its function in `operators/`, which calls
the graph builder. `evaluation` follows the values that constants and shapes settle, so that shape
arithmetic ends up in the sizes of views and never runs.
"""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Mapping
from pathlib import Path

from nnc.core.errors import FileError
from nnc.formats.data.arrays import open_arrays
from nnc.ir.function import Function


def read_model(path: Path, weights: Path | Mapping[str, object] | None) -> Function:
    """The graph in an ONNX file. Each of `weights` replaces the initialiser of its name."""
    if not importlib.util.find_spec("onnx"):
        raise FileError(f"{path}: ONNX models need the onnx package: pip install 'nnc-graph[onnx]'")
    from nnc.formats.onnx.importer import import_model
    from nnc.formats.onnx.protos import read_file

    with contextlib.ExitStack() as stack:
        arrays = stack.enter_context(open_arrays(weights)) if isinstance(weights, Path) else weights
        return import_model(read_file(path), path, arrays or {})

"""Imports ONNX models. The package `export` writes them.

`model_file` parses the file, and reads each weight straight into its tensor. The importer then
translates the model in one pass over its nodes:

1. `inlining` inlines the model's local functions, and makes the names in sub-graphs unique.
   `node_passes` drops dead nodes and sorts the rest, and `class_loops` batches a detector's
   loop over its classes.
2. `input_specs` declares the inputs, with symbolic sizes for their named dimensions.
3. `initializers` turns the stored tensors into variables. It unties those that the exporter merged
   because they were equal, and decides which are trainable.
4. `translator` hands each node to its converter in `operators/`, which adds commands and views to
   the graph. `converter` says how to write one. The converter of an If or a Loop has its
   sub-graphs translated in the same way, into the same graph, from which `nnc.ir.bodies` then cuts
   them out. `sequences` and `forms` turn ONNX's other types into tensors.
5. `constant_propagation` evaluates each result that depends only on constants and shapes, and a
   constant takes its place. Shape arithmetic thus ends up in the sizes of views, and never runs.
   A size that depends on data becomes a computed dimension instead, in `computed_sizes`.
6. `patterns/` looks back from each new result for a decomposed command, such as a layer norm or
   attention, and adds the fused command. Dead-code elimination removes the pieces at the end.

A node that cannot be translated does not stop the pass, so `diagnostics` can report every problem
in one message.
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
    """Returns the function in an ONNX file. Each of `weights` replaces the initializer so named."""
    _require_onnx(path)
    from nnc.formats.onnx.importer import import_model
    from nnc.formats.onnx.model_file import open_model

    with contextlib.ExitStack() as stack:
        arrays = stack.enter_context(open_arrays(weights)) if isinstance(weights, Path) else weights
        return import_model(stack.enter_context(open_model(path)), arrays or {})


def write_model(function: Function, path: Path) -> None:
    _require_onnx(path)
    from nnc.formats.onnx.export.exporter import export_model

    export_model(function, path)


def _require_onnx(path: Path) -> None:
    if not importlib.util.find_spec("onnx"):
        raise FileError(f"{path}: ONNX models need the onnx package: pip install onnx")

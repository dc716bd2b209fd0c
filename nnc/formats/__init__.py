"""Reads and writes graphs and data. Each format and its libraries are imported on first use."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from nnc.core.errors import FileError, ParameterError, brief
from nnc.ir.function import Function

PathLike: TypeAlias = str | os.PathLike[str]
Weights: TypeAlias = Path | Mapping[str, object] | None


def read(
    path: PathLike,
    weights: PathLike | Mapping[str, object] | None,
    arguments: Mapping[str, object] | None = None,
) -> Function:
    if is_onnx(as_path(path)):
        from nnc.formats.onnx import read_model

        if names := list(as_arguments(arguments)):
            raise ParameterError(f"{path}: an ONNX model has no arguments, found {brief(names)}")
        return read_model(as_path(path), as_weights(weights))
    from nnc.formats.yaml.reader import read_graph

    return read_graph(as_path(path), as_weights(weights), as_arguments(arguments))


def write(function: Function, path: PathLike) -> None:
    if is_onnx(as_path(path)):
        from nnc.formats.onnx import write_model

        write_model(function, as_path(path))
        return
    from nnc.formats.yaml.writer import write_graph

    write_graph(function, as_path(path))


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def as_weights(value: object) -> Weights:
    return value if value is None or isinstance(value, Mapping) else as_path(value)


def as_arguments(value: object) -> Mapping[str, object]:
    if not isinstance(value, Mapping | None):
        raise ParameterError(f"arguments must be a mapping from names, found {brief(value)}")
    return value or {}


def as_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise FileError(f"expected the path of a file, found {brief(value)}")
    return Path(os.fsdecode(value))

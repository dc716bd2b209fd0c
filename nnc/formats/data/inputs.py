"""Reads the value of a graph's input from array files, CSV files or images."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnc.core.dtypes import Array
from nnc.core.errors import FileError, GraphError, error_context, suggestion
from nnc.formats.data import arrays
from nnc.formats.data.casting import checked_cast
from nnc.formats.files import attempt
from nnc.ir.builder import Builder
from nnc.ir.preprocessing import ImageForm

_CSV_SUFFIXES = (".csv", ".tsv", ".txt")
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".pgm", ".ppm", ".pbm", ".avif", ".heic"),
)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _CSV_SUFFIXES


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_SUFFIXES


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
        return _read_images(graph, name, paths)
    if len(paths) > 1:
        raise GraphError(f"{paths[1]}: input {name!r} is given twice, and only images make a batch")
    if not is_table(path):
        return arrays.read_array(path, key or name, mapped=mapped)
    from nnc.formats.data.csv_reader import read_table

    preprocessing = graph.preprocessing.get(name)
    columns = (key,) if key else preprocessing.columns if preprocessing else None
    return read_table(path, name, graph.inputs[name].spec, columns)


def _read_images(graph: Builder, name: str, paths: Sequence[Path]) -> Array:
    spec, preprocessing = graph.inputs[name].spec, graph.preprocessing.get(name)
    if preprocessing is None or preprocessing.image is None:
        raise GraphError(
            f"{paths[0]}: the graph does not say how images become input {name!r}: give the input "
            "a key such as `image: {resize: 256, crop: 224, range: [0, 1]}`"
        )
    files = [file for path in paths for file in _images_in(path)]
    if not importlib.util.find_spec("PIL"):
        raise FileError(f"{files[0]}: images need Pillow: pip install 'nnc-graph[images]'")
    from nnc.formats.data.images import read_images

    return read_images(files, spec, ImageForm.of(spec, preprocessing.image))


def _images_in(path: Path) -> Iterable[Path]:
    with attempt("read it", path):
        if not path.is_dir():
            return [path]
        found = [p for p in path.iterdir() if is_image(p) and not p.name.startswith(".")]
    if not found:
        raise FileError(f"{path}: there are no images in this folder")
    return sorted(found, key=_natural_sort_key)


def _natural_sort_key(path: Path) -> tuple[list[int | str], str]:
    """Sorts 2.png before 10.png."""
    parts = re.split("([0-9]+)", path.name.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name

"""The values of a graph's inputs, from files of arrays, tables or pictures."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnc.core.dtypes import Array
from nnc.core.errors import Error, FileError, GraphError, suggestion
from nnc.formats.data import arrays
from nnc.formats.data.conversion import converted
from nnc.formats.files import attempt
from nnc.ir.builder import Builder

_TABLES = (".csv", ".tsv", ".txt")
_IMAGES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".pgm", ".ppm", ".pbm", ".avif", ".heic"),
)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLES


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGES


def holds_images(path: Path) -> bool:
    return is_image(path) or os.path.isdir(path)


def holds_several(path: Path) -> bool:
    """Whether a file can hold several inputs."""
    return arrays.is_npz(path) or is_table(path)


def read_input(graph: Builder, name: str, paths: Sequence[Path]) -> Array:
    """The value that files give an input, in its dtype."""
    values = read_stored(graph, name, paths)
    try:
        return converted(values, graph.inputs[name].dtype)
    except Error as error:
        raise error.within(f"{paths[0]}: input {name!r}") from None


def read_stored(
    graph: Builder,
    name: str,
    paths: Sequence[Path],
    key: str | None = None,
    *,
    mapped: bool = False,
) -> Array:
    """As `read_input`, but an array keeps the dtype that it is stored in.

    `key` is what a file calls the input, if not `name`. A `mapped` npy file stays on disk.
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
    from nnc.formats.data.tables import read_table

    stated = graph.preprocessing.get(name)
    columns = (key,) if key else stated.columns if stated else None
    return read_table(path, name, graph.inputs[name].spec, columns)


def _read_images(graph: Builder, name: str, paths: Sequence[Path]) -> Array:
    from nnc.formats.data.images import read_images
    from nnc.ir.preprocessing import ImageForm

    spec, stated = graph.inputs[name].spec, graph.preprocessing.get(name)
    if stated is None or stated.image is None:
        raise GraphError(
            f"{paths[0]}: the graph does not say how images become input {name!r}: give the input "
            "a key such as `image: {resize: 256, crop: 224, range: [0, 1]}`"
        )
    files = [file for path in paths for file in _images_in(path)]
    return read_images(files, spec, ImageForm.of(spec, stated.image))


def _images_in(path: Path) -> Iterable[Path]:
    with attempt("read it", path):
        if not path.is_dir():
            return [path]
        found = [p for p in path.iterdir() if is_image(p) and not p.name.startswith(".")]
    if not found:
        raise FileError(f"{path}: there are no images in this folder")
    return sorted(found, key=_as_people_count)


def _as_people_count(path: Path) -> tuple[list[int | str], str]:
    """2.png before 10.png."""
    parts = re.split("([0-9]+)", path.name.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name

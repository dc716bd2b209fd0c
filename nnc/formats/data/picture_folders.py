"""Folders of pictures as training data. A picture is decoded only when a batch needs it."""

from __future__ import annotations

import dataclasses
import importlib.util
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnc.core.dtypes import Array
from nnc.core.errors import FileError, GraphError, suggestion
from nnc.core.shapes import Spec
from nnc.formats.files import attempt
from nnc.ir.builder import Builder
from nnc.ir.preprocessing import Augmentation, ImageForm

if TYPE_CHECKING:
    from numpy.random import RandomState

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".pgm", ".ppm", ".pbm", ".avif", ".heic"),
)
# Archivers, file servers and version control leave folders with such names.
_HIDDEN = (".", "__MACOSX", "@eaDir")


@dataclasses.dataclass(frozen=True)
class Pictures:
    """The files for one input, and how they become its arrays."""

    files: Sequence[Path]
    spec: Spec
    form: ImageForm
    classes: Sequence[str] = ()
    """The names of the folders that gave the labels, if any did."""

    @staticmethod
    def of(graph: Builder, name: str, paths: Sequence[Path]) -> Pictures:
        spec, preprocessing = graph.inputs[name].spec, graph.preprocessing.get(name)
        if preprocessing is None or preprocessing.image is None:
            raise GraphError(
                f"{paths[0]}: the graph does not say how images become input {name!r}: give "
                "the input a key such as `image: {resize: 256, crop: 224, range: [0, 1]}`"
            )
        files = [file for path in paths for file in _images_in(path)]
        if not importlib.util.find_spec("PIL"):
            raise FileError(f"{files[0]}: images need Pillow: pip install pillow")
        return Pictures(files, spec, ImageForm.of(spec, preprocessing.image))

    def __len__(self) -> int:
        return len(self.files)

    def read(
        self,
        rows: Array | None = None,
        augmentation: Augmentation | None = None,
        streams: Sequence[RandomState] = (),
    ) -> Array:
        from nnc.formats.data.images import read_images

        files = self.files if rows is None else [self.files[row] for row in rows]
        return read_images(files, self.spec, self.form, augmentation, streams)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def labelled_pictures(
    folder: Path, graph: Builder, inputs: Sequence[str], classes: Sequence[str] = ()
) -> dict[str, Pictures | Array]:
    """The pictures in the subfolders of `folder`, and as each one's label its subfolder's number.

    The subfolders are numbered in their order, or as in `classes`.
    """
    stated = [
        name for name in inputs if getattr(graph.preprocessing.get(name), "image", None) is not None
    ]
    if len(inputs) != 2 or len(stated) != 1:
        raise GraphError(
            f"{folder}: a folder of classes feeds one input that has an `image` key and one for "
            f"the labels, but the inputs are {list(inputs)}, of which {len(stated)} have that key"
        )
    (image,), (label,) = stated, set(inputs) - set(stated)
    with attempt("read it", folder):
        entries = sorted(
            (p for p in folder.iterdir() if not p.name.startswith(_HIDDEN)), key=_order
        )
        subfolders = [path for path in entries if path.is_dir()]
    if stray := next((p for p in entries if is_image(p) and p not in subfolders), None):
        raise FileError(f"{stray}: this picture has no class: put it in a subfolder named for one")
    # macOS decomposes the accents in names, and other systems do not.
    names = [unicodedata.normalize("NFC", path.name) for path in subfolders]
    if len(names) < (1 if classes else 2):
        raise FileError(
            f"{folder}: expected a subfolder of pictures for each of two or more classes"
        )
    classes = classes or names
    for name, path in zip(names, subfolders, strict=True):
        if name not in classes:
            raise FileError(
                f"{path}: the training data has no such class{suggestion(name, classes)}"
            )
    pictures = Pictures.of(graph, image, subfolders)
    numbers = {path: classes.index(name) for name, path in zip(names, subfolders, strict=True)}
    labels = np.array([numbers[file.parent] for file in pictures.files])
    shape = (-1, *[1] * (graph.inputs[label].ndim - 1))
    return {image: dataclasses.replace(pictures, classes=classes), label: labels.reshape(shape)}


def _images_in(path: Path) -> list[Path]:
    with attempt("read it", path):
        if not path.is_dir():
            return [path]
        found = [p for p in path.iterdir() if is_image(p) and not p.name.startswith(".")]
    if not found:
        raise FileError(f"{path}: there are no images in this folder")
    return sorted(found, key=_order)


def _order(path: Path) -> tuple[list[int | str], str]:
    """A key for natural sorting, which puts 2.png before 10.png."""
    parts = re.split("([0-9]+)", path.name.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name

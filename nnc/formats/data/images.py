"""Pictures as arrays. Pillow decodes and resizes them."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnc.core import shapes
from nnc.core.dtypes import Array
from nnc.core.errors import Error, FileError, ShapeError
from nnc.core.shapes import Spec, spell
from nnc.formats.data.conversion import converted
from nnc.formats.files import attempt, check_readable
from nnc.formats.yaml import limits
from nnc.ir.preprocessing import ImageForm

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
# What undoes each EXIF orientation.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_LEVELS = {"white": 1.0, "black": 0.0}
_CHANNELS = {"gray": [0], "rgb": [0, 1, 2], "bgr": [2, 1, 0], "rgba": [0, 1, 2, 3]}


def read_images(paths: Sequence[Path], spec: Spec, form: ImageForm) -> Array:
    """The pictures along the input's batch axis, or the only one if it has none."""
    is_batch = form.layout.startswith("n")
    if len(paths) > 1 and not is_batch:
        raise ShapeError(f"{paths[1]}: shape {spell(spec.shape)} takes one image, not several")
    batch = np.empty(0)
    for index, path in enumerate(paths):
        check_readable(path)
        with attempt("read it as an image", path):
            try:
                sample = _sample(_open(path), spec, form)
            except Error as error:
                raise error.within(path) from None
            if index == 0:
                batch = np.empty((len(paths), *sample.shape), sample.dtype)
        if sample.shape != batch.shape[1:]:
            raise ShapeError(
                f"{path}: it comes to {spell(sample.shape)}, but {paths[0]} to "
                f"{spell(batch.shape[1:])}: state a resize or crop that gives all one size"
            )
        batch[index] = sample
    return batch if is_batch else batch[0]


def _open(path: Path) -> Image:
    """A picture the way up that a viewer shows it."""
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError:
        raise FileError("images need Pillow: pip install 'nnc-graph[images]'") from None
    from nnc.formats.data import tiff

    try:
        with (
            # Pillow warns of damaged metadata, and of sizes at half of what it refuses.
            warnings.catch_warnings(action="ignore"),
            # Given a name, Pillow maps the file, and then scrambles a TIFF that lies on its side.
            path.open("rb") as stream,
            Image.open(stream, formats=_FORMATS) as file,
        ):
            # A camera's MPO is a JPEG with a preview or a depth map behind it.
            if file.format != "MPO" and getattr(file, "is_animated", False):
                raise FileError("it has several frames or pages: save each as a file")
            if file.mode == "F" or (file.mode in ("I", "I;16S") and file.format != "PPM"):
                raise FileError("its pixels have no fixed white: save them as npy")
            return tiff.decoded(file) if isinstance(file, tiff.TiffImageFile) else _upright(file)
    except UnidentifiedImageError:
        raise FileError(
            f"expected an image in one of {', '.join(_FORMATS)}, with pixels of a kind that "
            "Pillow reads"
        ) from None


def _upright(file: Image) -> Image:
    """Pillow's `exif_transpose` also rewrites the EXIF block, which fails if any tag is odd."""
    from PIL import ExifTags, Image

    file.load()
    try:
        orientation = file.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # Viewers too pass over a damaged EXIF block.
        orientation = 1
    turn = _TURNS.get(orientation)
    return file.transpose(Image.Transpose[turn]) if turn else file.copy()


def _sample(picture: Image, spec: Spec, form: ImageForm) -> Array:
    axes, size = form.layout.removeprefix("n"), _resized(picture, form)
    sizes = dict(zip("hwc", (*(form.crop or size), len(_CHANNELS[form.color])), strict=True))
    if shapes.differ(shape := tuple(sizes[axis] for axis in axes), spec.shape[-len(axes) :]):
        raise ShapeError(
            f"it comes to {spell(shape)}, which does not suit shape {spell(spec.shape)}: "
            "state a resize or crop for the input"
        )
    if picture.mode.startswith(("I", "F")):
        levels = _deep_gray(picture, size, form)
    else:
        pixels = np.atleast_3d(np.asarray(_fitted(_in_color(picture, form), size, form)))
        levels = pixels[..., _CHANNELS[form.color]] / 255
    black, white = form.range
    values = (black + levels * (white - black) - form.mean) / form.std
    values = values.transpose([*map("hwc".index, axes)]) if "c" in axes else values[..., 0]
    return converted(values if spec.dtype.is_float else values.round(), spec.dtype)


def _in_color(picture: Image, form: ImageForm) -> Image:
    from PIL import Image

    if form.color == "rgba":
        return picture.convert("RGBA")
    if picture.has_transparency_data:
        background = Image.new("RGBA", picture.size, form.background)
        picture = Image.alpha_composite(background, picture.convert("RGBA"))
    return picture.convert("L" if form.color == "gray" else "RGB")


def _deep_gray(picture: Image, size: tuple[int, int], form: ImageForm) -> Array:
    """Levels from 0 to 1. They go through floats, since Pillow's conversions clip at 255."""
    from PIL import Image

    def fitted(plane: Array) -> Array:
        resized = np.asarray(_fitted(Image.fromarray(plane.astype(np.float32)), size, form))
        return np.asarray(np.clip(resized, 0, 65535), np.float64) / 65535

    gray = np.array(picture, np.float32)
    is_clear = gray == picture.info.get("transparency", -1)
    if form.color == "rgba":
        return np.dstack([fitted(gray)] * 3 + [fitted(np.where(is_clear, 0, 65535))])
    gray[is_clear] = 65535 * _LEVELS[form.background]
    return np.dstack([fitted(gray)] * len(_CHANNELS[form.color]))


def _resized(picture: Image, form: ImageForm) -> tuple[int, int]:
    """The height and width before the crop, rounded down as torchvision rounds them."""
    sides = (picture.height, picture.width)
    if isinstance(form.resize, int):
        height, width = (form.resize * side // min(sides) for side in sides)
    else:
        height, width = form.resize or sides
    if height * width > limits.PIXELS:
        raise ShapeError(f"{spell((height, width))} is over the limit of {limits.PIXELS:,} pixels")
    if form.crop and (form.crop[0] > height or form.crop[1] > width):
        raise ShapeError(f"cannot crop {spell(form.crop)} from {spell((height, width))}")
    return height, width


def _fitted(picture: Image, size: tuple[int, int], form: ImageForm) -> Image:
    from PIL import Image

    (height, width), (rows, columns) = size, form.crop or size
    top, left = round((height - rows) / 2), round((width - columns) / 2)
    picture = picture.resize((width, height), Image.Resampling[form.filter.upper()])
    return picture.crop((left, top, left + columns, top + rows)) if form.crop else picture

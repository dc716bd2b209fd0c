"""Decodes, resizes, crops and normalises images into arrays, with Pillow."""

from __future__ import annotations

import math
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from nnc.core import shapes
from nnc.core.dtypes import Array
from nnc.core.errors import FileError, ShapeError, error_context
from nnc.core.shapes import Spec, format_shape
from nnc.formats.data import tiff
from nnc.formats.data.casting import checked_cast
from nnc.formats.files import attempt, check_readable
from nnc.formats.yaml import limits
from nnc.ir.preprocessing import Augmentation, ImageForm

if TYPE_CHECKING:
    from numpy.random import RandomState

# Pillow knows more formats, but runs external programs to decode some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_BACKGROUND_LEVELS = {"white": 1.0, "black": 0.0}
_CHANNELS = {"gray": [0], "rgb": [0, 1, 2], "bgr": [2, 1, 0], "rgba": [0, 1, 2, 3]}


_MOST_STRETCH = 4 / 3  # of a random crop's aspect ratio, as in torchvision


class _Framing(NamedTuple):
    """Which part of an image is resized to which height and width, and where it is then cropped."""

    size: tuple[int, int]
    corner: tuple[int, int]
    box: tuple[float, float, float, float] | None = None
    is_flipped: bool = False


def read_images(
    paths: Sequence[Path],
    spec: Spec,
    form: ImageForm,
    augmentation: Augmentation | None = None,
    streams: Sequence[RandomState] = (),
) -> Array:
    """Stacks the images along the input's batch axis. Without that axis, there must be just one.

    An `augmentation` needs a stream of random numbers for each image.
    """
    is_batch = form.layout.startswith("n")
    if len(paths) > 1 and not is_batch:
        raise ShapeError(
            f"{paths[1]}: shape {format_shape(spec.shape)} takes one image, not several"
        )
    batch = np.empty(0)
    for index, path in enumerate(paths):
        check_readable(path)
        with attempt("read it as an image", path):
            with error_context(path):
                image = _open(path)
                framing = _centred(image, form)
                if augmentation:
                    framing = _augmented(image, framing, form, augmentation, streams[index])
                sample = _preprocess(image, framing, spec, form)
            if index == 0:
                batch = np.empty((len(paths), *sample.shape), sample.dtype)
        if sample.shape != batch.shape[1:]:
            raise ShapeError(
                f"{path}: it comes to {format_shape(sample.shape)}, but {paths[0]} to "
                f"{format_shape(batch.shape[1:])}: state a resize or crop that gives all one size"
            )
        batch[index] = sample
    return batch if is_batch else batch[0]


def _open(path: Path) -> Image.Image:
    """Decodes an image, and rotates it as a viewer would."""
    try:
        with (
            # Pillow warns about damaged metadata, and about images over half its size limit.
            warnings.catch_warnings(action="ignore"),
            # Given a path, Pillow memory-maps the file, and then scrambles a rotated TIFF.
            path.open("rb") as stream,
            Image.open(stream, formats=_FORMATS) as file,
        ):
            # A camera's MPO is a JPEG followed by a preview or a depth map.
            if file.format != "MPO" and getattr(file, "is_animated", False):
                raise FileError("it has several frames or pages: save each as a file")
            if file.mode == "F" or (file.mode in ("I", "I;16S") and file.format != "PPM"):
                raise FileError("its pixels have no fixed white: save them as npy")
            return tiff.decode(file) if isinstance(file, tiff.TiffImageFile) else _upright(file)
    except UnidentifiedImageError:
        raise FileError(
            f"expected an image in one of {', '.join(_FORMATS)}, with pixels of a kind that "
            "Pillow reads"
        ) from None


def _upright(file: Image.Image) -> Image.Image:
    """Applies the EXIF orientation.

    `exif_transpose` also rewrites the EXIF block, which fails if any tag is odd. It therefore gets
    a copy of the image whose only tag is the orientation.
    """
    file.load()
    try:
        orientation = file.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # Viewers also ignore a damaged EXIF block.
        orientation = 1
    image = file.copy()
    image.info = {key: value for key, value in file.info.items() if key == "transparency"}
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _preprocess(image: Image.Image, framing: _Framing, spec: Spec, form: ImageForm) -> Array:
    axes, size = form.layout.removeprefix("n"), framing.size
    sizes = dict(zip("hwc", (*(form.crop or size), len(_CHANNELS[form.color])), strict=True))
    if shapes.differ(shape := tuple(sizes[axis] for axis in axes), spec.shape[-len(axes) :]):
        raise ShapeError(
            f"it comes to {format_shape(shape)}, "
            f"which does not suit shape {format_shape(spec.shape)}: "
            "state a resize or crop for the input"
        )
    if image.mode.startswith(("I", "F")):
        levels = _gray16_levels(image, framing, form)
    else:
        pixels = _resize_and_crop(_convert_color(image, form), framing, form)
        levels = np.atleast_3d(pixels)[..., _CHANNELS[form.color]] / 255
    black, white = form.range
    values = (black + levels * (white - black) - form.mean) / form.std
    values = values.transpose([*map("hwc".index, axes)]) if "c" in axes else values[..., 0]
    return checked_cast(values if spec.dtype.is_float else values.round(), spec.dtype)


def _convert_color(image: Image.Image, form: ImageForm) -> Image.Image:
    if form.color == "rgba":
        return image.convert("RGBA")
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, form.background)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("L" if form.color == "gray" else "RGB")


def _gray16_levels(image: Image.Image, framing: _Framing, form: ImageForm) -> Array:
    """Returns 16-bit gray as levels from 0 to 1. It uses floats, as Pillow's modes clip at 255."""

    def resize(plane: Array) -> Array:
        resized = _resize_and_crop(Image.fromarray(plane.astype(np.float32)), framing, form)
        return np.asarray(np.clip(resized, 0, 65535), np.float64) / 65535

    gray = np.array(image, np.float32)
    is_transparent = gray == image.info.get("transparency", -1)
    if form.color == "rgba":
        return np.dstack([resize(gray)] * 3 + [resize(np.where(is_transparent, 0, 65535))])
    gray[is_transparent] = 65535 * _BACKGROUND_LEVELS[form.background]
    return np.dstack([resize(gray)] * len(_CHANNELS[form.color]))


def _resized_size(image: Image.Image, form: ImageForm) -> tuple[int, int]:
    """Returns the height and width before the crop, rounded down as in torchvision."""
    sides = (image.height, image.width)
    if isinstance(form.resize, int):
        height, width = (form.resize * side // min(sides) for side in sides)
    else:
        height, width = form.resize or sides
    if height * width > limits.PIXELS:
        raise ShapeError(
            f"{format_shape((height, width))} is over the limit of {limits.PIXELS:,} pixels"
        )
    if form.crop and (form.crop[0] > height or form.crop[1] > width):
        raise ShapeError(
            f"cannot crop {format_shape(form.crop)} from {format_shape((height, width))}"
        )
    return height, width


def _centred(image: Image.Image, form: ImageForm) -> _Framing:
    height, width = size = _resized_size(image, form)
    rows, columns = form.crop or size
    return _Framing(size, (round((height - rows) / 2), round((width - columns) / 2)))


def _augmented(
    image: Image.Image, usual: _Framing, form: ImageForm, how: Augmentation, random: RandomState
) -> _Framing:
    flip, down, across, area, stretch = map(float, random.random_sample(5))
    framing = usual._replace(is_flipped=how.flip and flip < 0.5)
    (height, width), (rows, columns) = usual.size, form.crop or usual.size
    if how.crop is False:
        return framing
    if how.crop is True:
        corner = int(down * (height - rows + 1)), int(across * (width - columns + 1))
        return framing._replace(corner=corner)
    # The box has about the proportions that the usual crop has in the original picture.
    area = (how.crop + area * (1 - how.crop)) * image.width * image.height
    ratio = (columns * image.width / width) / (rows * image.height / height)
    ratio *= _MOST_STRETCH ** (2 * stretch - 1)
    wide, high = (
        min(math.sqrt(area * ratio), image.width),
        min(math.sqrt(area / ratio), image.height),
    )
    left, top = across * (image.width - wide), down * (image.height - high)
    box = left, top, min(left + wide, image.width), min(top + high, image.height)
    return framing._replace(size=(rows, columns), corner=(0, 0), box=box)


def _resize_and_crop(image: Image.Image, framing: _Framing, form: ImageForm) -> Array:
    (height, width), (top, left), box, is_flipped = framing
    rows, columns = form.crop or (height, width)
    image = image.resize((width, height), Image.Resampling[form.filter.upper()], box)
    pixels = np.asarray(image.crop((left, top, left + columns, top + rows)) if form.crop else image)
    return pixels[:, ::-1] if is_flipped else pixels

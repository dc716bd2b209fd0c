"""Handles the TIFF tags that Pillow ignores, and rejects the files that it would misread."""

from __future__ import annotations

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile as TiffImageFile

from nnc.core.errors import FileError

_WHITE_IS_ZERO = 0
_UNSIGNED = _UNCOMPRESSED = _HIGH_BIT_FIRST = 1
_SEPARATE_PLANES = 2


def decode(file: TiffImageFile) -> Image.Image:
    """Returns the upright image. Gray of over 8 bits becomes floats from 0 (black) to 65535."""
    tags = file.tag_v2
    bits = tags.get(Tag.BitsPerSample, (1,))[0]
    is_inverted = tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
    if tags.get(Tag.SampleFormat, (_UNSIGNED,))[0] != _UNSIGNED:
        raise FileError("its pixels have no fixed white: save them as npy")
    if tags.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES:
        # Pillow copies uncompressed planes without converting them, and drops a gray image's alpha.
        is_plain = (
            bits == (1 if file.mode == "1" else 8)
            and not is_inverted
            and tags.get(Tag.FillOrder, _HIGH_BIT_FIRST) == _HIGH_BIT_FIRST
        )
        is_raw = tags.get(Tag.Compression, _UNCOMPRESSED) == _UNCOMPRESSED
        if (is_raw and not is_plain) or len(file.getbands()) == 2:
            raise FileError(
                "Pillow misreads this kind of TIFF with separate planes: save it with interleaved "
                "samples (PlanarConfiguration 1), or as PNG"
            )
    file.load()  # This also applies the orientation.
    if file.mode == "La":  # Pillow can convert premultiplied gray only to LA.
        return file.convert("LA")
    if not file.mode.startswith("I"):
        return file.copy()
    levels = np.asarray(file) * (65535 / (2**bits - 1))
    return Image.fromarray((65535 - levels if is_inverted else levels).astype(np.float32))

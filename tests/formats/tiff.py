"""Writes the kinds of TIFF file that scanners and microscopes do, and that Pillow cannot."""

import struct
import zlib

import numpy as np

WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2


def tiff(samples, bits, photometric, *, order="<", deflate=False, planar=False, tags=None):
    """`samples` has the shape [height, width] or [height, width, channels]."""
    samples = np.atleast_3d(samples)
    height, width, channels = samples.shape
    planes = samples.transpose(2, 0, 1) if planar else [samples.reshape(height, -1)]
    strips = [_packed(plane, bits, order) for plane in planes]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    lengths = [len(strip) for strip in strips]
    fields = {
        256: [width],
        257: [height],
        258: [bits] * channels,
        259: [8 if deflate else 1],
        262: [photometric],
        273: np.cumsum([8, *lengths[:-1]]).tolist(),
        277: [channels],
        278: [height],
        279: lengths,
        284: [2 if planar else 1],
        **(tags or {}),
    }
    body, entries = b"".join(strips) + bytes(sum(lengths) % 2), b""
    for tag, values in sorted(fields.items()):
        data = struct.pack(f"{order}{len(values)}H", *values)
        if len(data) > 4:  # An entry holds only the position of so long a value.
            data, body = struct.pack(f"{order}I", 8 + len(body)), body + data
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(values), data)
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(fields)) + entries + bytes(4)


def _packed(rows, bits, order):
    if bits % 8 == 0:
        return rows.astype(f"{order}u{bits // 8}").tobytes()
    digits = (rows.astype(int)[..., None] >> np.arange(bits)[::-1]) & 1
    return np.packbits(digits.reshape(len(rows), -1), axis=1).tobytes()

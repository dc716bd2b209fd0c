"""Rounds a weight to codes, with a search for the scales that leave the least squared error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnc import cmd
from nnc.core.dtypes import Array
from nnc.core.errors import GraphError
from nnc.ir.quantized import Quantized, pack_nibbles

# The search tries these many steps across a group's range. With more steps than the codes have, the
# extremes are clipped and the rest is finer. At 8 bits that never pays, but among several grids one
# happens to fit 32 numbers about a fifth better than the average.
_STEPS = {4: (15, 14.4, 15.5, 16, 16.6, 17.4), 8: (127, 126.3, 125.6, 124.9, 124.2)}
# In longer groups all grids of 8 bits fit equally well.
_LONGEST_SEARCHED = 128
# So many numbers at a time stay in the cache through all passes of the search.
_CHUNK = 2**16


def quantize_groups(w: Array, bits: int, axis: int, group: int, dtype: str) -> Quantized:
    """Gives each `group` numbers along `axis` a scale, which is float16 where that can hold it."""
    rows = np.moveaxis(w, axis, -1)
    *outer, length = rows.shape
    parts = _quantize_rows(rows.reshape(math.prod(outer), length), bits, group, compact=True)
    codes, scale, offset = (np.moveaxis(each.reshape(*outer, -1), -1, axis) for each in parts)
    return _assembled(codes, scale, offset, bits, axis, group, dtype)


def quantize_channels(
    w: Array, bits: int, channels: Sequence[int], axis: int, dtype: str
) -> Quantized:
    """Gives each position on the axes `channels` a scale. 4-bit codes are packed along `axis`."""
    first = range(len(channels))
    rows = np.moveaxis(w, channels, first)
    flat = rows.reshape(math.prod(rows.shape[: len(channels)]), -1)
    codes, scale, offset = _quantize_rows(flat, bits, flat.shape[1], compact=False)
    shape = [size if each in channels else 1 for each, size in enumerate(w.shape)]
    codes = np.moveaxis(codes.reshape(rows.shape), first, channels)
    return _assembled(codes, scale.reshape(shape), offset.reshape(shape), bits, axis, None, dtype)


def _assembled(
    codes: Array, scale: Array, offset: Array, bits: int, axis: int, group: int | None, dtype: str
) -> Quantized:
    length = codes.shape[axis]
    command = cmd.dequantize(
        bits,
        -1 if axis == codes.ndim - 1 or (bits == 8 and group is None) else axis,
        group,
        length if bits == 4 and length % 2 else None,
        dtype,
    )
    if bits == 8:
        return Quantized(command, codes, scale)
    return Quantized(command, pack_nibbles(codes, axis), scale, offset)


def _quantize_rows(rows: Array, bits: int, group: int, compact: bool) -> tuple[Array, Array, Array]:
    """Returns the codes of a matrix, and a scale and a zero point for each group of each row."""
    (count, length), group = rows.shape, min(group, rows.shape[1])
    groups, step = -(-length // group), max(_CHUNK // length, 1)
    chunks = [slice(start, start + step) for start in range(0, count, step)]
    with np.errstate(over="ignore"):
        peaks = np.concatenate([abs(rows[chunk].astype(np.float32)).max(1) for chunk in chunks])
    if not np.isfinite(peaks).all():
        raise GraphError("it holds NaN, an infinity or a number beyond float32: exclude it")
    # Below this range, a float16 scale would be subnormal by so much that codes go unused.
    coarsest = peaks[peaks > 0] / _STEPS[bits][0]
    fits = compact and np.all((coarsest > 2**-17) & (coarsest < 2**14))
    codes = np.empty((count, length), np.int8 if bits == 8 else np.uint8)
    scale = np.empty((count, groups), np.float16 if fits else np.float32)
    offset = np.empty(scale.shape, codes.dtype)
    for chunk in chunks:
        # Zeros fill a short group. They change neither its range nor its error.
        padded = np.pad(rows[chunk].astype(np.float32), ((0, 0), (0, groups * group - length)))
        # NumPy reduces fastest across a long contiguous axis, so each group becomes a column.
        x = padded.reshape(-1, group).T
        found = _quantize_columns(x.copy() if group <= _LONGEST_SEARCHED else x, bits, scale.dtype)
        codes[chunk] = found[0].astype(codes.dtype).T.reshape(len(padded), -1)[:, :length]
        scale[chunk], offset[chunk] = (each.reshape(-1, groups) for each in found[1:])
    return codes, scale, offset


def _quantize_columns(x: Array, bits: int, stored: np.dtype[Any]) -> tuple[Array, ...]:
    low, high = x.min(0, initial=0), x.max(0, initial=0)
    peak = np.maximum(high, -low)
    peak[peak == 0] = 1
    # The search runs on numbers of at most 1, whose squares neither overflow nor vanish.
    unit, low, high = x / peak, low / peak, high / peak
    span = np.maximum(high - low, 1) if bits == 4 else np.ones_like(peak)
    best, scale, zero = np.full_like(peak, np.inf), np.zeros_like(peak), np.zeros_like(peak)
    codes = np.empty_like(x)
    for steps in _STEPS[bits][: 1 if bits == 8 and len(x) > _LONGEST_SEARCHED else None]:
        inverse, centre = steps / span, zero
        scaled = unit * inverse
        np.rint(scaled, out=codes)
        if bits == 4:
            centre = np.rint(7.5 - (low + high) / 2 * inverse).clip(0, 15)
            np.minimum(np.maximum(codes, -centre, out=codes), 15 - centre, out=codes)
        # Least squares gives the best scale for these codes, and the error that remains with it.
        scaled -= codes
        drift, norm = _dot(scaled, codes), np.maximum(_dot(codes, codes), 1)
        error = (_dot(scaled, scaled) - drift * drift / norm) / (inverse * inverse)
        wins = error < best
        best, zero = np.where(wins, error, best), np.where(wins, centre, zero)
        scale = np.where(wins, (1 + drift / norm) / inverse, scale)
    scale = np.maximum((scale * peak).astype(stored), np.finfo(stored).smallest_subnormal)
    np.rint(x / scale.astype(np.float32), out=codes)
    codes += zero
    return codes.clip(*((0, 15) if bits == 4 else (-127, 127))), scale, zero


def _dot(a: Array, b: Array) -> Array:
    sums: Array = np.einsum("ij,ij->j", a, b)
    return sums

"""Rearranges the blocks of ggml's quantised types into codes, scales and offsets.

No value changes. The K types store a scale as the product of a float16 and a small integer, which
float32 holds exactly. Codes of 5 and 6 bits take a byte each.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from nnc import cmd
from nnc.core.dtypes import Array
from nnc.core.errors import ShapeError
from nnc.core.shapes import format_shape
from nnc.ir.quantized import Quantized, pack_nibbles

# The bits of a code, and then the codes, scales and minimums, each with one row for each block.
_Fields: TypeAlias = tuple[int, Array, Array, Array | None]


def _half(blocks: Array, start: int) -> Array:
    return blocks[:, start : start + 2].copy().view(np.float16)


def _planes(data: Array, bits: int, run: int) -> Array:
    """Splits bytes into fields of `bits`.

    Of each `run` bytes, all the lowest fields come first, and then all the next higher ones.
    """
    runs = data.reshape(len(data), data.shape[1] // run, 1, run)
    fields = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields &= 2**bits - 1
    return fields.reshape(len(data), data.shape[1] * 8 // bits)


def _five_bits(data: Array) -> Array:
    """Joins the top bits of 32 codes, which come first, with their low four."""
    codes: Array = _planes(data[:, 4:], 4, 16) | _planes(data[:, :4], 1, 1) << 4
    return codes


def _with_k_scales(blocks: Array, bits: int, codes: Array) -> _Fields:
    """Twelve bytes hold the 6-bit factors of eight scales and eight minimums.

    The last four of each have their top two bits in the bytes of the first four.
    """
    scales, minimums, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scale, minimum = (
        _half(blocks, start).astype(np.float32) * np.hstack([own & 63, low | own >> 6 << 4])
        for start, own, low in ((0, scales, shared & 15), (2, minimums, shared >> 4))
    )
    return bits, codes, scale, -minimum


def _q4_0(blocks: Array) -> _Fields:
    return 4, _planes(blocks[:, 2:], 4, 16).view(np.int8) - 8, _half(blocks, 0), None


def _q5_0(blocks: Array) -> _Fields:
    return 8, _five_bits(blocks[:, 2:]).view(np.int8) - 16, _half(blocks, 0), None


def _q5_k(blocks: Array) -> _Fields:
    codes = _planes(blocks[:, 48:], 4, 32) | _planes(blocks[:, 16:48], 1, 32) << 4
    return _with_k_scales(blocks, 8, codes)


def _q6_k(blocks: Array) -> _Fields:
    codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
    scale = _half(blocks, 208).astype(np.float32) * blocks[:, 192:208].view(np.int8)
    return 8, codes.view(np.int8) - 32, scale, None


class BlockType(NamedTuple):
    numbers: int
    nbytes: int
    split: Callable[[Array], _Fields]


TYPES: Mapping[str, BlockType] = {
    "Q8_0": BlockType(32, 34, lambda b: (8, b[:, 2:].view(np.int8), _half(b, 0), None)),
    "Q4_0": BlockType(32, 18, _q4_0),
    "Q4_1": BlockType(32, 20, lambda b: (4, _planes(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))),
    "Q4_K": BlockType(256, 144, lambda b: _with_k_scales(b, 4, _planes(b[:, 16:], 4, 32))),
    "Q5_0": BlockType(32, 22, _q5_0),
    "Q5_1": BlockType(32, 24, lambda b: (8, _five_bits(b[:, 4:]), _half(b, 0), _half(b, 2))),
    "Q5_K": BlockType(256, 176, _q5_k),
    "Q6_K": BlockType(256, 210, _q6_k),
}


def from_blocks(kind: str, data: Array, shape: tuple[int, ...]) -> Quantized:
    """Converts the bytes of a tensor of `shape`."""
    numbers, nbytes, split = TYPES[kind]
    if not shape or shape[-1] % numbers or data.size != math.prod(shape) // numbers * nbytes:
        raise ShapeError(
            f"{data.size} bytes of {kind}, which takes {nbytes} for each {numbers} numbers of a "
            f"row, do not make the shape {format_shape(shape)}"
        )
    with np.errstate(invalid="ignore"):
        bits, codes, scale, minimum = split(data.reshape(-1, nbytes))
    group = codes.shape[1] // scale.shape[1]
    codes, groups = np.ascontiguousarray(codes).reshape(shape), (*shape[:-1], shape[-1] // group)
    return Quantized(
        cmd.dequantize(bits, group=group, dtype="float32"),
        pack_nibbles(codes) if bits == 4 else codes,
        scale.reshape(groups),
        None if minimum is None else minimum.reshape(groups),
    )

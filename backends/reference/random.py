"""Random numbers. The native backends draw the same ones."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnc import cmd
from nnc.backends.builder import Builder
from nnc.backends.callbacks import emit_python
from nnc.backends.generator import next_key
from nnc.backends.reference.adapter import backward, implementations
from nnc.backends.region import Region
from nnc.commands.framework.base import Forward
from nnc.commands.random import keyed
from nnc.core.dtypes import Array, DType
from nnc.core.layout import Layout
from nnc.core.storage import host_array

_WORD = 2**32
# Words come in groups of this many Philox blocks: the first word of each block, then the second of
# each, and so on.
_GROUP_BLOCKS = 16


def philox(counter: Sequence[Any], key: Sequence[int]) -> list[Array]:
    """Philox 4x32-10 (Salmon et al., 2011): four 32-bit words from four, under a key of two."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    first, second = map(int, key)
    for _ in range(10):
        a_high, a_low = np.divmod(a * np.uint64(0xD2511F53), np.uint64(_WORD))
        c_high, c_low = np.divmod(c * np.uint64(0xCD9E8D57), np.uint64(_WORD))
        a, b, c, d = c_high ^ b ^ np.uint64(first), c_low, a_high ^ d ^ np.uint64(second), a_low
        first, second = (first + 0x9E3779B9) % _WORD, (second + 0xBB67AE85) % _WORD
    return [a, b, c, d]


def _halves(*numbers: int) -> list[int]:
    return [(number >> shift) % _WORD for number in numbers for shift in (0, 32)]


def _groups(state: Sequence[Any], count: int) -> Array:
    """Generates at least `count` words, with one group in each row."""
    blocks = np.arange(-(-count // (4 * _GROUP_BLOCKS)) * _GROUP_BLOCKS).reshape(-1, _GROUP_BLOCKS)
    return np.hstack(philox([blocks % _WORD, blocks // _WORD, *state[2:]], state[:2]))


def _centred_uniform(state: Sequence[Any], count: int) -> Array:
    """Generates uniform numbers in (-1/2, 1/2), from 55 bits each. They are never 0."""
    high, low = (half.ravel()[:count] for half in np.hsplit(_groups(state, 2 * count), 2))
    offsets: Array = (high.astype(np.int32) + (low // 2**9 + 0.5) / 2**23) / _WORD
    return offsets


def _values(command: Forward, state: Sequence[Any], layout: Layout) -> Array:
    """Returns a random command's numbers, flattened. For dropout, these are the mask."""
    if isinstance(command, cmd.dropout):
        words = _groups(state, layout.size).ravel()[: layout.size]
        kept = words >= math.ceil(command.p * _WORD) if command.is_random else words >= 0
        return np.full_like(kept, kept[0]) if command.entirety else kept
    offsets = _centred_uniform(state, layout.size)
    if isinstance(command, cmd.random_uniform):
        low, high = command.low / 2, command.high / 2
        values: Array = (low + high) + (high - low) * (2 * offsets)
        return values.clip(*command.extremes(layout.dtype))
    assert isinstance(command, cmd.random_normal)
    # Inverse transform sampling: an offset's magnitude is the probability of a tail, and its sign
    # chooses the tail.
    sizes = np.array(list(map(statistics.NormalDist().inv_cdf, abs(offsets))))
    normal: Array = np.copysign(sizes, offsets)
    return command.mean + command.std * normal


@implementations.forward(cmd.random_uniform, cmd.random_normal)
def _draw(
    builder: Builder, command: Forward, y: Region, key: Region | None = None, stream: int = 0
) -> None:
    """Emits the draw without the adapter, since it must know the dtype that it rounds to."""
    seed = command.params["seed"]

    def fill(addresses: list[int]) -> None:
        if key:
            numbers = host_array(addresses[1], key.layout, writable=False).tolist()
        else:
            numbers = next_key() if seed is None else [0, 0]
        state = philox(philox(_halves(*numbers), _halves(seed or 0)), _halves(stream))
        with np.errstate(over="ignore"):
            values = _values(command, state, y.layout).reshape(y.shape)
            host_array(addresses[0], y.layout, writable=True)[...] = values

    emit_python(builder, fill, [y, key] if key else [y])


@implementations.forward(cmd.dropout)
def _dropout(
    builder: Builder,
    command: cmd.dropout,
    x: Region,
    y: Region,
    mask: Region | None,
    **seeding: Any,
) -> None:
    mask = mask or builder.scratch(x.shape, DType.UINT8)
    _draw(builder, command, mask, **seeding)
    implementations[cmd.dropout, True](builder, command, dy=x, mask=mask, dx=y)


@backward(cmd.dropout)
def _apply_mask(command: cmd.dropout, dy: Array, mask: Array, dx: Array) -> None:
    dx[...] = dy * mask * command.gain if command.is_random else dy


@implementations.forward(keyed)
def _keyed(builder: Builder, command: keyed, **operands: Region | None) -> None:
    draw = implementations[type(command.command), False]
    draw(builder, command.command, stream=command.stream, **operands)

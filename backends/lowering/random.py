"""Random numbers. A Philox kernel fills dense memory, and a formula shapes the distribution."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from nnc import cmd
from nnc.backends.axes import ceil_div
from nnc.backends.lowering.primitives import Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.framework.base import Forward
from nnc.commands.random import keyed
from nnc.core.dtypes import DType
from nnc.native import lib


def _state(
    builder: Primitives, command: Forward, key: Region | None = None, stream: int = 0
) -> Region:
    """Derives the generator's 128-bit state from the seed, the key and the stream."""
    seed = command.params["seed"]
    if seed is None and key is None:
        key = builder.random_key()
    fields = {
        "seed": (seed or 0) % 2**64,
        "stream": stream % 2**64,
        "key_stride": key.strides[0] if key else 0,
    }
    state = builder.scratch((4,), DType.INT32)
    builder.for_each(
        "derive_random_state", DType.FLOAT32, "nnc_random_seed", fields, 1, 1, state, key
    )
    return state


@contextlib.contextmanager
def _centred_uniform(
    builder: Primitives, command: Forward, y: Region, **seeding: Any
) -> Iterator[Region]:
    """Yields uniform numbers in (-1/2, 1/2). The caller transforms them in place to give `y`."""
    real, per_item = compute_dtype(y.dtype), lib.NNC_RANDOM_WORDS // 2
    state = _state(builder, command, **seeding)
    fields, items = {"count": y.size}, ceil_div(y.size, per_item)
    with builder.dense_output(y, real) as offsets:
        builder.for_each(
            "draw_offsets", real, "nnc_random_draw", fields, items, per_item, offsets, state
        )
        yield offsets


@lowerings.forward(cmd.random_uniform)
def _uniform(builder: Primitives, command: cmd.random_uniform, y: Region, **seeding: Any) -> None:
    # The bounds are halved, since the width of the range may overflow.
    low, high = command.low / 2, command.high / 2
    with _centred_uniform(builder, command, y, **seeding) as offsets:
        extremes = command.extremes(y.dtype)
        builder.map("uniform_of_offset", offsets, [offsets], low + high, high - low, *extremes)


@lowerings.forward(cmd.random_normal)
def _normal(builder: Primitives, command: cmd.random_normal, y: Region, **seeding: Any) -> None:
    with _centred_uniform(builder, command, y, **seeding) as offsets:
        builder.map("normal_of_offset", offsets, [offsets], command.mean, command.std)


@lowerings.forward(cmd.dropout)
def _dropout(
    builder: Primitives,
    command: cmd.dropout,
    x: Region,
    y: Region,
    mask: Region | None,
    **seeding: Any,
) -> None:
    is_one_draw = command.entirety or not command.is_random
    target = (
        mask
        if mask and not is_one_draw
        else builder.scratch(() if is_one_draw else x.shape, DType.UINT8)
    )
    with builder.dense_output(target, DType.UINT8) as kept:
        if command.is_random:
            fields = {"count": kept.size, "threshold": math.ceil(command.p * 2**32)}
            per_item, state = lib.NNC_RANDOM_WORDS, _state(builder, command, **seeding)
            items = ceil_div(kept.size, per_item)
            builder.for_each(
                "draw_mask", DType.FLOAT32, "nnc_random_draw", fields, items, per_item, kept, state
            )
        else:
            builder.fill(kept, 1)
        _apply_mask(builder, command, x, kept, y)
    if mask:
        builder.copy(mask, target)


@lowerings.backward(cmd.dropout)
def _apply_mask(
    builder: Primitives, command: cmd.dropout, dy: Region, mask: Region, dx: Region
) -> None:
    if command.is_random:
        # The mask is multiplied by the gain first, so that a dropped value cannot overflow.
        builder.map("mul", dx, [mask, dy], command.gain)
    else:
        builder.copy(dx, dy)


@lowerings.forward(keyed)
def _keyed(builder: Primitives, command: keyed, **operands: Region | None) -> None:
    draw = lowerings[type(command.command), False]
    draw(builder, command.command, stream=command.stream, **operands)

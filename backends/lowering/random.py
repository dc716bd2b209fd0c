"""Random numbers. Kernels draw them into dense memory, and formulas shape their distribution."""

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
    """The 128 bits that all of a call's numbers follow from."""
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
def _offsets(builder: Primitives, command: Forward, y: Region, **source: Any) -> Iterator[Region]:
    """Numbers spread evenly over (-1/2, 1/2), which become `y` once they have been shaped."""
    real, each = compute_dtype(y.dtype), lib.NNC_RANDOM_WORDS // 2
    state = _state(builder, command, **source)
    fields, items = {"count": y.size}, ceil_div(y.size, each)
    with builder.dense_output(y, real) as offsets:
        builder.for_each(
            "draw_offsets", real, "nnc_random_draw", fields, items, each, offsets, state
        )
        yield offsets


@lowerings.forward(cmd.random_uniform)
def _uniform(builder: Primitives, command: cmd.random_uniform, y: Region, **source: Any) -> None:
    # In halves, since the width of the range may overflow.
    low, high = command.low / 2, command.high / 2
    with _offsets(builder, command, y, **source) as offsets:
        extremes = command.extremes(y.dtype)
        builder.map("uniform_of_offset", offsets, [offsets], low + high, high - low, *extremes)


@lowerings.forward(cmd.random_normal)
def _normal(builder: Primitives, command: cmd.random_normal, y: Region, **source: Any) -> None:
    with _offsets(builder, command, y, **source) as offsets:
        builder.map("normal_of_offset", offsets, [offsets], command.mean, command.std)


@lowerings.forward(cmd.dropout)
def _dropout(
    builder: Primitives,
    command: cmd.dropout,
    x: Region,
    y: Region,
    mask: Region | None,
    **source: Any,
) -> None:
    is_alike = command.entirety or not command.is_random
    target = (
        mask if mask and not is_alike else builder.scratch(() if is_alike else x.shape, DType.UINT8)
    )
    with builder.dense_output(target, DType.UINT8) as kept:
        if command.is_random:
            fields = {"count": kept.size, "threshold": math.ceil(command.p * 2**32)}
            each, state = lib.NNC_RANDOM_WORDS, _state(builder, command, **source)
            items = ceil_div(kept.size, each)
            builder.for_each(
                "draw_mask", DType.FLOAT32, "nnc_random_draw", fields, items, each, kept, state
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
        # The mask meets the gain first, so that a dropped value cannot overflow.
        builder.map("mul", dx, [mask, dy], command.gain)
    else:
        builder.copy(dx, dy)


@lowerings.forward(keyed)
def _keyed(builder: Primitives, command: keyed, **operands: Region | None) -> None:
    draw = lowerings[type(command.command), False]
    draw(builder, command.command, stream=command.stream, **operands)

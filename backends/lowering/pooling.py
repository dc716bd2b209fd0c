"""Pooling. Its kernels need channels-last operands, so other layouts go through a copy."""

from __future__ import annotations

import math
from typing import Any

from nnc import cmd
from nnc.backends.axes import ceil_div
from nnc.backends.lowering.common.images import as_image
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.framework.base import Forward
from nnc.commands.geometry.windows import Slide, channels_last
from nnc.commands.pooling import Pool
from nnc.core.dtypes import DType
from nnc.core.layout import Layout

_WHOLE = Slide(kernel=1, stride=1, dilation=1, before=0, after=0)
# The gradient adds up an input's windows one by one. With more windows than this, it accumulates in
# float64.
_MOST_PLAIN_TERMS = 256


def _staging(builder: Primitives, real: DType, *operands: Region | None) -> list[Region]:
    """Returns channels-last regions with equal strides for `operands`: themselves, or scratch."""
    first, *others = regions = list(filter(None, operands))
    fits = first.shape[1] == 1 or first.strides[1] == 1
    order = channels_last(first.rank)
    if first.dtype is real and fits and all(first.layout.same_places(r.layout) for r in others):
        return regions
    dense = Layout.dense(first.shape, real, order)
    return [
        r if dense.same_places(r.layout) else builder.scratch(r.shape, real, order) for r in regions
    ]


def pool_arguments(command: Forward, slides: list[Slide], x: Region, y: Region) -> dict[str, Any]:
    """Returns the fields of an `nnc_pool`."""
    return {
        **pool_fields(slides, x, y),
        "is_max": isinstance(command, cmd.max_pool),
        "counts_padding": command.params.get("count_include_pad", False),
    }


def pool_fields(slides: list[Slide], x: Region, y: Region) -> dict[str, Any]:
    """Returns the fields of an `nnc_pool` that give its geometry."""
    missing = (slice(None), slice(None), *[None] * (3 - len(slides)))
    x, y = x[missing], y[missing]
    fields: dict[str, Any] = {"channels": x.shape[1]}
    axes = zip(
        ("batch", "depth", "height", "width"),
        (0, 2, 3, 4),
        ([_WHOLE] * 3 + slides)[-4:],
        strict=True,
    )
    for name, axis, slide in axes:
        strides = (region.strides[axis] * region.dtype.itemsize for region in (x, y))
        fields[name] = (x.shape[axis], y.shape[axis], *slide, *strides)
    return fields


@lowerings.forward(cmd.max_pool, cmd.average_pool)
def _pool(builder: Primitives, command: Pool, x: Region, y: Region) -> None:
    slides, x, y = command.slides(x.shape), as_image(command, x), as_image(command, y)
    real = compute_dtype(x.dtype)
    (source,), (target,) = _staging(builder, real, x), _staging(builder, real, y)
    builder.copy(source, x)
    arguments = pool_arguments(command, slides, source, target)
    builder.launch("pool", target.dtype, "nnc_pool", arguments, target, source)
    builder.copy(y, target)


@lowerings.forward(cmd.argmax_pool)
def _argmax_pool(builder: Primitives, command: Pool, x: Region, y: Region) -> None:
    slides, x, y = command.slides(x.shape), as_image(command, x), as_image(command, y)
    (source,) = _staging(builder, compute_dtype(x.dtype), x)
    cost = math.prod(slide.kernel for slide in slides)
    builder.copy(source, x)
    with builder.dense_output(y, y.dtype, channels_last(y.rank)) as target:
        fields, operands = (
            {"pool": pool_arguments(command, slides, source, target)},
            (target, source),
        )
        builder.for_each(
            "locate_maxima", source.dtype, "nnc_pool_positions", fields, y.size, cost, *operands
        )


def _most_readers(slides: list[Slide], y: Region) -> int:
    """Returns the most windows that can contain one input element."""
    return math.prod(
        min(ceil_div(slide.kernel * math.gcd(slide.stride, slide.dilation), slide.stride), outputs)
        for slide, outputs in zip(slides, y.shape[2:], strict=True)
    )


@lowerings.backward(cmd.max_pool, cmd.average_pool)
def _pool_backward(builder: Primitives, command: Pool, **operands: Region) -> None:
    slides = command.slides(operands["dx"].shape)
    images = {name: as_image(command, region) for name, region in operands.items()}
    is_long = _most_readers(slides, images["dy"]) > _MOST_PLAIN_TERMS
    real = WIDE if is_long else compute_dtype(images["dx"].dtype)
    staged: dict[str, Region] = {}
    for names in (("dx", "x"), ("dy", "y")):
        staged |= zip(names, _staging(builder, real, *map(images.get, names)), strict=False)
    for name in ("dy", "x", "y"):
        if name in images:
            builder.copy(staged[name], images[name])
    builder.fill(staged["dx"], 0)
    arguments = pool_arguments(command, slides, staged["dx"], staged["dy"])
    regions = map(staged.get, ("dx", "dy", "x", "y"))
    builder.launch("pool_gradient", staged["dx"].dtype, "nnc_pool", arguments, *regions)
    builder.copy(images["dx"], staged["dx"])

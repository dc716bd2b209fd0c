"""Pools. Their kernels want adjacent channels, so other layouts go through a copy."""

from __future__ import annotations

import math
from typing import Any

from nnc import cmd
from nnc.backends.lowering.backend import as_image, channels_last, lowerings
from nnc.backends.lowering.primitives import Primitives, compute_dtype
from nnc.backends.region import Region
from nnc.commands.pooling import Pool
from nnc.commands.windows import Slide
from nnc.core.layout import Layout

_WHOLE = Slide(kernel=1, stride=1, dilation=1, before=0, after=0)


def _stages(builder: Primitives, *twins: Region | None) -> list[Region]:
    """Where the kernel finds `twins`, which must share their strides: in place, or in scratch."""
    first, *others = regions = list(filter(None, twins))
    fits = first.shape[1] == 1 or first.strides[1] == 1
    real, order = compute_dtype(first.dtype), channels_last(first.rank)
    if first.dtype is real and fits and all(first.layout.same_places(r.layout) for r in others):
        return regions
    dense = Layout.dense(first.shape, real, order)
    return [
        r if dense.same_places(r.layout) else builder.scratch(r.shape, real, order) for r in regions
    ]


def _move(builder: Primitives, target: Region, source: Region) -> None:
    if target is not source:
        builder.copy(target, source)


def _arguments(command: Pool, slides: list[Slide], x: Region, y: Region) -> dict[str, Any]:
    """The fields of an `nnc_pool`."""
    missing = (slice(None), slice(None), *[None] * (3 - len(slides)))
    x, y = x[missing], y[missing]
    fields: dict[str, Any] = {
        "channels": x.shape[1],
        "is_max": isinstance(command, cmd.max_pool),
        "counts_padding": command.params.get("count_include_pad", False),
    }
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
    (source,), (target,) = _stages(builder, x), _stages(builder, y)
    _move(builder, source, x)
    arguments = _arguments(command, slides, source, target)
    builder.launch("pool", target.dtype, "nnc_pool", arguments, target, source)
    _move(builder, y, target)


@lowerings.forward(cmd.argmax_pool)
def _argmax_pool(builder: Primitives, command: Pool, x: Region, y: Region) -> None:
    slides, x, y = command.slides(x.shape), as_image(command, x), as_image(command, y)
    (source,), cost = _stages(builder, x), math.prod(slide.kernel for slide in slides)
    _move(builder, source, x)
    with builder.dense_output(y, y.dtype, channels_last(y.rank)) as target:
        fields, operands = {"pool": _arguments(command, slides, source, target)}, (target, source)
        builder.each(
            "locate_maxima", source.dtype, "nnc_pool_positions", fields, y.size, cost, *operands
        )


@lowerings.backward(cmd.max_pool, cmd.average_pool)
def _pool_backward(builder: Primitives, command: Pool, **operands: Region) -> None:
    slides = command.slides(operands["dx"].shape)
    images = {name: as_image(command, region) for name, region in operands.items()}
    staged = dict(zip(("dx", "x"), _stages(builder, images["dx"], images.get("x")), strict=False))
    staged |= zip(("dy", "y"), _stages(builder, images["dy"], images.get("y")), strict=False)
    for name in ("dy", "x", "y"):
        if name in images:
            _move(builder, staged[name], images[name])
    builder.fill(staged["dx"], 0)
    arguments = _arguments(command, slides, staged["dx"], staged["dy"])
    regions = map(staged.get, ("dx", "dy", "x", "y"))
    builder.launch("pool_gradient", staged["dx"].dtype, "nnc_pool", arguments, *regions)
    _move(builder, images["dx"], staged["dx"])

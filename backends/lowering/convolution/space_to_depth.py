"""Rewrites a strided convolution to stride 1 by space-to-depth, so that Winograd applies.

Each block of `stride` positions becomes one position with that many times the channels. The
filter's taps are rearranged likewise, after zeros have filled their last block. The public
functions work on one slab, and return False if the rewrite would not be faster.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from nnc.backends.axes import ceil_div
from nnc.backends.lowering.convolution.phases import (
    Phase,
    Slab,
    direct_phases,
    padded,
    padded_input,
    part,
)
from nnc.backends.lowering.primitives import (
    NO_EPILOGUE,
    Epilogue,
    Primitives,
    UnitStrideConv,
    compute_dtype,
)
from nnc.backends.region import Region
from nnc.commands.geometry.windows import Slide, channels_last
from nnc.core.layout import Layout
from nnc.core.traced import length_of, range_of

# The least share of the rewritten taps that must be real, and not zero fill. With less, as for
# three taps at stride 2, the copies cost more than Winograd gains.
LEAST_SHARE = 0.6
# The filters' gradient is rearranged as well as the input, so Winograd must win by more.
GRADIENT_WORTH = 0.7


def convolve(builder: Primitives, slab: Slab, epilogue: Epilogue) -> bool:
    if not _is_faster(builder, slab, gradient=False):
        return False
    y, _, w, slides, _ = slab
    filters, present = _blocked_filters(builder, w[0], slides)
    x = _space_to_depth(builder, slab)
    builder.emit_winograd(UnitStrideConv(y, x, filters, (0,) * len(slides), present), epilogue)
    return True


def filter_gradient(builder: Primitives, slab: Slab, accumulates: bool) -> bool:
    """Takes `dy` as the slab's `y`, and writes `dw` to its `w`, or adds to that."""
    if not _is_faster(builder, slab, gradient=True):
        return False
    dy, x, dw, slides = slab.y, _space_to_depth(builder, slab), slab.w[0], slab.slides
    sums = builder.scratch((dw.shape[0], x.shape[1], *_taps(slides)), x.dtype, x.layout.order)
    builder.emit_winograd_gradient(
        UnitStrideConv(dy, x, sums, (0,) * len(slides)), accumulates=False
    )
    sums = part(_depth_to_space(builder, sums, slides), *map(range, dw.shape))
    builder.apply_epilogue(dw, sums, NO_EPILOGUE.plus(dw if accumulates else None))
    return True


def convolve_transposed(builder: Primitives, slab: Slab, epilogue: Epilogue) -> bool:
    y, x, w, slides, _ = slab
    phases, kept = [], []
    for slide, taps, outputs in zip(slides, _taps(slides), slab.outputs, strict=True):
        block, offset = divmod(outputs.start + slide.before, slide.stride)
        kept.append(range_of(offset, offset + length_of(outputs)))
        blocks = range_of(0, ceil_div(kept[-1].stop, slide.stride))
        phases.append(Phase(blocks, range(taps), block - (taps - 1), 1, 1))
    shape = (
        y.shape[0],
        y.shape[1] * _cells(slides),
        *(length_of(phase.outputs) for phase in phases),
    )
    rewritten = slab._replace(y=_placeholder(y, shape))
    if not _is_faster(builder, rewritten, gradient=False, transposed=True):
        return False

    swap = (1, 0, *range(2, y.rank))

    def transposed(filters: Region) -> Region:
        return filters.permute(swap).flipped(*swap[2:])

    filters, present = _blocked_filters(builder, w[0].permute(swap), slides)
    filters, present = transposed(filters), present and transposed(present)
    x, starts = padded_input(builder, x, [[phase] for phase in phases], zeros=False)
    firsts = tuple(phase.first - origin for phase, origin in zip(phases, starts, strict=True))
    product = builder.scratch(shape, x.dtype, channels_last(y.rank))
    builder.emit_winograd(UnitStrideConv(product, x, filters, firsts, present), NO_EPILOGUE)
    product = part(_depth_to_space(builder, product, slides), *kept, first_axis=2)
    builder.apply_epilogue(y, product, epilogue)
    return True


def _is_faster(builder: Primitives, slab: Slab, gradient: bool, transposed: bool = False) -> bool:
    y, x, w, slides, _ = slab
    cells, taps = _cells(slides), _taps(slides)
    is_plain = w.shape[0] == 1 and all(slide.dilation == 1 for slide in slides)
    if not (is_plain and cells > 1 and x.size and w.size):
        return False
    filters = _placeholder(w, (y.shape[1], x.shape[1] * (1 if transposed else cells), *taps))
    share = w.size / filters.size
    worth = share * (GRADIENT_WORTH if gradient else 1)
    job = UnitStrideConv(y, x, filters, (0,) * len(slides))
    return share >= LEAST_SHARE and builder.prefers_winograd(job, gradient, worth)


def _placeholder(region: Region, shape: Sequence[int]) -> Region:
    """Returns a region for cost estimates only. It is never read or written."""
    return region.viewed(Layout.dense(shape, region.dtype, channels_last(len(shape))))


def _taps(slides: list[Slide]) -> list[int]:
    return [ceil_div(slide.kernel, slide.stride) for slide in slides]


def _cells(slides: list[Slide]) -> int:
    return math.prod(slide.stride for slide in slides)


def _space_to_depth(builder: Primitives, slab: Slab) -> Region:
    x, slides = slab.x, slab.slides
    spans, read = [], []
    for slide, taps, outputs in zip(slides, _taps(slides), slab.outputs, strict=True):
        (phase,) = direct_phases(slide, outputs)
        spans.append(range(phase.first, phase.first + (len(outputs) + taps - 1) * slide.stride))
        read.append(slice(max(phase.end, 0)))
    shape = (x.shape[0], *(slide.stride for slide in slides), x.shape[1])
    shape += tuple(len(span) // slide.stride for span, slide in zip(spans, slides, strict=True))
    target = builder.scratch(shape, compute_dtype(x.dtype), _block_order(len(slides)))
    with builder.scope():
        _copy_blocks(builder, padded(builder, x[:, :, *read], spans), target)
    return _as_channels(target)


def _blocked_filters(
    builder: Primitives, w: Region, slides: list[Slide]
) -> tuple[Region, Region | None]:
    """Returns the rearranged filters, and a mask of the real taps if zeros had to be added."""
    real, order = compute_dtype(w.dtype), _block_order(len(slides))

    def blocked(w: Region) -> Region:
        shape = (w.shape[0], *(slide.stride for slide in slides), w.shape[1], *_taps(slides))
        return _as_channels(builder.packed(w, Layout.dense(shape, real, order), _copy_blocks))

    filters = blocked(w)
    if filters.size == w.size:
        return filters, None
    return filters, blocked(builder.filled((1, *w.shape[1:]), real, 1)).broadcast_to(filters.shape)


def _copy_blocks(builder: Primitives, image: Region, target: Region) -> None:
    """Copies an image, padded to whole blocks, to `target` [image, *cell, channel, *block]."""
    rank = image.rank - 2
    cells, counts = target.shape[1 : 1 + rank], target.shape[-rank:]
    with builder.scope():
        whole = padded(builder, image, [range(n * c) for n, c in zip(counts, cells, strict=True)])
        builder.copy(target, _in_blocks(whole, cells))


def _depth_to_space(builder: Primitives, blocked: Region, slides: list[Slide]) -> Region:
    cells, (images, channels, *counts) = [slide.stride for slide in slides], blocked.shape
    sizes = (count * cell for count, cell in zip(counts, cells, strict=True))
    image = builder.scratch(
        (images, channels // _cells(slides), *sizes), blocked.dtype, channels_last(blocked.rank)
    )
    target = _in_blocks(image, cells)
    builder.copy(target, blocked.reshape(target.shape))
    return image


def _in_blocks(image: Region, cells: Sequence[int]) -> Region:
    """Views an image as [image, *cell, channel, *block]. A cell is a position within a block."""
    pairs = ((size // cell, cell) for size, cell in zip(image.shape[2:], cells, strict=True))
    split = image.reshape((*image.shape[:2], *itertools.chain(*pairs)))
    return split.permute((0, *range(3, split.rank, 2), 1, *range(2, split.rank, 2)))


def _block_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2 + rank, 2 + 2 * rank), *range(1, 2 + rank))


def _as_channels(blocked: Region) -> Region:
    rank = blocked.rank // 2 - 1
    channels = math.prod(blocked.shape[1:-rank])
    return blocked.reshape((blocked.shape[0], channels, *blocked.shape[-rank:]))

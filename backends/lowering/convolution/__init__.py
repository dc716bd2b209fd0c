"""Convolutions and their gradients, as implicit GEMM.

A strided view of the padded input has overlapping windows, so it acts as the im2col matrix without
a copy. It is contracted with the filters over the axes [image, group, output channel, *position,
*tap, input channel].

Large inputs are cut into slabs, which bounds the padded copy. A backend's depthwise or Winograd
kernel replaces the contraction where it is faster. The modules of this package reduce harder cases
to these: `phases` and `phase_groups` for transposed convolutions, `space_to_depth` for Winograd
with a stride, `folding` for Winograd in one dimension, and `im2col` for windows that skip most of
the input.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from nnc import cmd
from nnc.backends.axes import ceil_div, even_step
from nnc.backends.lowering.common.images import as_image
from nnc.backends.lowering.convolution import folding, im2col, phase_groups, space_to_depth
from nnc.backends.lowering.convolution.phases import (
    Phase,
    Slab,
    direct_phases,
    padded_input,
    part,
    transposed_phases,
)
from nnc.backends.lowering.primitives import (
    NO_EPILOGUE,
    Depthwise,
    Epilogue,
    Primitives,
    UnitStrideConv,
    compute_dtype,
)
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.convolution import ConvolutionBase
from nnc.commands.geometry.windows import Slide, channels_last
from nnc.core.traced import larger, length_of, range_of, smaller

# A padded copy with this many times an image's elements is mostly padding. Slabs are then sized by
# that copy, and not by the image.
_MOSTLY_PADDING = 16
# From this many elements on, copying a signal takes longer than convolving its two ends separately.
# The ends have enough outputs to be planned like the rest, and so to share its packed filters.
_LONG_SIGNAL, _SHORTEST_EDGE = 1 << 18, 96


def _slabs(
    builder: Primitives, x: Region, y: Region, w: Region, slides: list[Slide], transposed: bool
) -> Iterator[tuple[range, range]]:
    """Returns each slab as a range of images and a range of `y`'s first spatial axis."""
    images, lines, slab_bytes = y.shape[0], y.shape[2], builder.slab_bytes
    is_pointwise = all(slide.kernel == slide.stride == 1 for slide in slides)
    if 1 not in (x.strides[1], y.strides[1]) and not is_pointwise:
        # Both `x` and `y` get transposed to channels-last, which is faster for a slab that fits the
        # cache. But each slab packs `w` again, so it must not be too small.
        slab_bytes = smaller(larger(slab_bytes // 4, 16 * w.layout.nbytes), slab_bytes)
    itemsize = compute_dtype(x.dtype).itemsize
    image_bytes = larger(x.size, y.size) // images * itemsize
    image_step = even_step(images, slab_bytes // larger(image_bytes, 1))
    # A slab is never thinner than the window, or its neighbours would copy most of it again.
    window = slides[0].kernel * slides[0].dilation
    if transposed and phase_groups.is_sparse(slides[0], x.shape[2]):
        window = slides[0].kernel
    line_step = even_step(lines, larger(lines * slab_bytes // larger(image_bytes, 1), window))

    def padded_bytes(lines: int) -> int:
        axes = zip(slides, x.shape[2:], (lines, *y.shape[3:]), strict=True)
        return math.prod(_padded_length(*axis, transposed) for axis in axes) * x.shape[1] * itemsize

    if padded_bytes(line_step) > _MOSTLY_PADDING * x.size // images * itemsize:
        while not transposed and line_step > 1 and padded_bytes(line_step) > builder.slab_bytes:
            line_step = ceil_div(line_step, 2)
        image_step = smaller(image_step, larger(builder.slab_bytes // padded_bytes(line_step), 1))
    if not transposed and (edge := _edge_length(x, y, slides)):
        parts = range_of(0, edge), range_of(edge, lines - edge), range_of(lines - edge, lines)
        return itertools.product([range_of(0, images)], parts)
    return itertools.product(_cut(images, image_step), _cut(lines, line_step))


def _edge_length(x: Region, y: Region, slides: list[Slide]) -> int:
    """Returns how many outputs to cut off each end of a long signal, or 0 for none.

    The windows of the rest then need no padding, and so read the signal in place.
    """
    slide, real = slides[0], compute_dtype(x.dtype)
    needs_copy = any(r.dtype is not real or 1 not in (r.strides[1], r.shape[1]) for r in (x, y))
    if len(slides) > 1 or needs_copy or slide.kernel >= folding.LEAST_TAPS:
        return 0
    padding = ceil_div(max(slide.before, slide.after), slide.stride)
    edge = max(padding, _SHORTEST_EDGE)
    return edge if padding > 0 and x.size >= _LONG_SIGNAL and y.shape[2] >= 8 * edge else 0


def _cut(size: int, step: int) -> list[range]:
    return [range_of(start, smaller(start + step, size)) for start in range_of(0, size, step)]


def _padded_length(slide: Slide, inputs: int, outputs: int, transposed: bool) -> int:
    """Estimates the length of an axis of the padded copy of `x`, for so many outputs."""
    if not transposed:
        return im2col.copied_length(*direct_phases(slide, range_of(0, outputs)))
    if phase_groups.is_sparse(slide, inputs):
        return inputs
    return ceil_div(outputs + (slide.kernel - 1) * slide.dilation, slide.stride)


def windows_of(padded: Region, starts: list[int], phases: Sequence[Phase], groups: int) -> Region:
    """Views a padded image as overlapping windows, on the contraction's axes."""
    (images, channels), (image, channel, *spatial) = padded.shape[:2], padded.strides
    axes = list(zip(phases, spatial, starts, strict=True))
    positions = [(length_of(phase.outputs), phase.stride * stride) for phase, stride, _ in axes]
    taps = [(len(phase.taps), phase.dilation * stride) for phase, stride, _ in axes]
    width = channels // groups
    shape, strides = zip(
        (images, image),
        (groups, width * channel),
        (1, 0),
        *positions,
        *taps,
        (width, channel),
        strict=True,
    )
    start = sum((phase.first - origin) * stride for phase, stride, origin in axes)
    return padded.strided(shape, strides, start)


def _outputs(y: Region, phases: Sequence[Phase]) -> Region:
    return part(y, *(phase.outputs for phase in phases), first_axis=2)


def results_of(y: Region, phases: Sequence[Phase], groups: int) -> Region:
    """Views the outputs of one phase on the contraction's axes."""
    y = _outputs(y, phases)
    return y.reshape((y.shape[0], groups, y.shape[1] // groups, *y.shape[2:], *[1] * (y.rank - 1)))


def filters_of(w: Region, phases: Sequence[Phase]) -> Region:
    """Views one phase's taps on the contraction's axes.

    `w` has the axes [group, output channel, input channel, *kernel].
    """
    w = part(w, *(phase.taps for phase in phases), first_axis=3)
    w = w.permute((0, 1, *range(3, w.rank), 2))
    return w.reshape((1, *w.shape[:2], *[1] * len(phases), *w.shape[2:]))


def _unit_stride_job(
    y: Region, x: Region, w: Region, phases: Sequence[Phase], starts: list[int]
) -> UnitStrideConv:
    return UnitStrideConv(
        _outputs(y, phases),
        x,
        part(w[0], *(phase.taps for phase in phases), first_axis=2),
        tuple(phase.first - start for phase, start in zip(phases, starts, strict=True)),
    )


def _prefers_winograd(
    builder: Primitives, y: Region, x: Region, w: Region, phases: list[list[Phase]], gradient: bool
) -> bool:
    """Returns True if the device prefers Winograd to a contraction for every phase."""
    plain = all(p.stride == p.dilation == 1 for axis in phases for p in axis)
    return (plain and w.shape[0] == 1) and all(
        builder.prefers_winograd(_unit_stride_job(y, x, w, phase, [0] * len(phase)), gradient)
        for phase in itertools.product(*phases)
    )


def is_depthwise(w: Region) -> bool:
    """Requires 4 channels, since the kernel's vectors run along them and would be mostly empty."""
    return w.shape[0] >= 4 and w.shape[1:3] == (1, 1)


def _slab(region: Region, images: range, lines: range) -> Region:
    return part(region, images, range(region.shape[1]), lines)


def _convolve(
    builder: Primitives,
    y: Region,
    x: Region,
    w: Region,
    slides: list[Slide],
    transposed: bool,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    """Emits a convolution or its transpose, one slab at a time, by the best method for each."""
    if is_depthwise(w) and x.size and y.size:
        job = _as_plain(Depthwise(y, x, w[:, 0, 0], slides, transposed))
        if builder.emit_depthwise(job, epilogue):
            return
    if w.shape[0] > 1 and w.shape[1] == w.shape[2] > 1 and x.size and y.size:
        job = _as_plain(Depthwise(y, x, w, slides, transposed))
        if not job.transposed and builder.emit_grouped(job, epilogue):
            return
    without_stride = space_to_depth.convolve_transposed if transposed else space_to_depth.convolve
    in_groups = transposed and phase_groups.are_faster(builder, y, x, w, slides)
    for images, lines in _slabs(builder, x, y, w, slides, transposed) if y.size else ():
        cut = functools.partial(_slab, images=images, lines=lines)
        slab = Slab(cut(y), part(x, images), w, slides, lines.start)
        slab_epilogue = epilogue.viewed(y.shape, cut)
        with builder.scope():
            if in_groups:
                if not without_stride(builder, slab, slab_epilogue):
                    _convolve_groups(builder, slab, slab_epilogue)
                continue
            phases = list(
                map(transposed_phases if transposed else direct_phases, slides, slab.outputs)
            )
            winograd = _prefers_winograd(builder, slab.y, x, w, phases, gradient=False)
            if not winograd and without_stride(builder, slab, slab_epilogue):
                continue
            if not transposed and folding.convolve(builder, slab, slab_epilogue):
                continue
            if not transposed:
                image, phase = im2col.expand(builder, slab.x, [only for (only,) in phases])
                slab, phases = slab._replace(x=image), [[only] for only in phase]
            _convolve_phases(builder, slab, phases, slab_epilogue, winograd)


def _as_plain(job: Depthwise) -> Depthwise:
    """A transposed convolution without a stride is a plain one with the flipped filters."""
    if not job.transposed or any(slide.stride > 1 for slide in job.slides):
        return job
    w = job.w.flipped(*range(job.w.rank - len(job.slides), job.w.rank))
    slides = [s._replace(before=(s.kernel - 1) * s.dilation - s.before) for s in job.slides]
    return Depthwise(job.y, job.x, w, slides)


def _convolve_phases(
    builder: Primitives, slab: Slab, phases: list[list[Phase]], epilogue: Epilogue, winograd: bool
) -> None:
    """Emits one Winograd convolution or one contraction for each combination of phases."""
    y, w, groups = slab.y, slab.w, slab.w.shape[0]
    x, starts = padded_input(builder, slab.x, phases, zeros=not winograd)
    # The phases' outputs interleave. Unless `y` is channels-last, they are collected in
    # channels-last scratch memory and then copied in one pass.
    direct = all(len(axis) == 1 for axis in phases) or y.strides[1] == 1
    real = compute_dtype(y.dtype)
    product = y if direct else builder.scratch(y.shape, real, channels_last(y.rank))
    fused = epilogue if direct else NO_EPILOGUE
    for phase in itertools.product(*phases):
        if winograd:
            outputs = functools.partial(_outputs, phases=phase)
            with builder.scope():
                job = _unit_stride_job(product, x, w, phase, starts)
                builder.emit_winograd(job, fused.viewed(y.shape, outputs))
        else:
            results = functools.partial(results_of, phases=phase, groups=groups)
            windows, filters = windows_of(x, starts, phase, groups), filters_of(w, phase)
            builder.contract(results(product), windows, filters, fused.viewed(y.shape, results))
    if not direct:
        builder.apply_epilogue(y, product, epilogue)


def _convolve_groups(builder: Primitives, slab: Slab, epilogue: Epilogue) -> None:
    """Emits a transposed convolution, with a leading contraction axis for each group of phases."""
    y, x, w, slides, _ = slab
    axes = list(map(phase_groups.groups_of, slides, x.shape[2:], slab.outputs))
    lows = [min([0, *(group.span.start for group in axis)]) for axis in axes]
    sizes = [
        max([size, *(group.span.stop for group in axis)]) - low
        for axis, size, low in zip(axes, y.shape[2:], lows, strict=True)
    ]
    is_covered = all(map(phase_groups.covers, axes, y.shape[2:]))
    direct = is_covered and sizes == list(y.shape[2:]) and y.strides[1] == 1
    product, real = y, compute_dtype(y.dtype)
    if not direct:
        whole = builder.scratch((*y.shape[:2], *sizes), real, channels_last(y.rank))
        if not is_covered:
            builder.fill(whole, 0)
        kept = (range_of(-low, size - low) for low, size in zip(lows, y.shape[2:], strict=True))
        product = part(whole, *kept, first_axis=2)
    phases = [[group.phase for group in axis] for axis in axes]
    x, starts = padded_input(builder, x, phases, zeros=True, is_reread=True)
    for groups in itertools.product(*axes):
        results = functools.partial(_results_of_groups, groups=groups, channel_groups=w.shape[0])
        phase, counts = [group.phase for group in groups], [group.size for group in groups]
        builder.contract(
            results(product),
            windows_of(x, starts, phase, w.shape[0])[(None,) * len(axes)],
            _with_leading_axes(filters_of(w, phase), counts, w.strides[3:]),
            epilogue.viewed(y.shape, results) if direct else NO_EPILOGUE,
        )
    if not direct:
        builder.apply_epilogue(y, product, epilogue)


def _results_of_groups(
    y: Region, groups: Sequence[phase_groups.Group], channel_groups: int
) -> Region:
    spacings = [group.spacing * step for group, step in zip(groups, y.strides[2:], strict=True)]
    results = results_of(y, [group.phase for group in groups], channel_groups)
    return _with_leading_axes(results, [group.size for group in groups], spacings)


def _with_leading_axes(region: Region, counts: Sequence[int], strides: Sequence[int]) -> Region:
    return region.strided((*counts, *region.shape), (*strides, *region.strides))


def _filter_gradient(
    builder: Primitives, dw: Region, x: Region, dy: Region, slides: list[Slide]
) -> None:
    """Emits the gradient of the filters with which an ordinary convolution turned `x` into `y`."""
    if not (dy.size and x.size):
        builder.fill(dw, 0)
        return
    if is_depthwise(dw) and builder.emit_depthwise_gradient(Depthwise(dy, x, dw[:, 0, 0], slides)):
        return
    slabs = list(_slabs(builder, x, dy, dw, slides, transposed=False))
    groups, real = dw.shape[0], compute_dtype(dw.dtype)
    total = dw if len(slabs) == 1 or dw.dtype is real else builder.like(dw, real)
    for index, (images, lines) in enumerate(slabs):
        slab = Slab(_slab(dy, images, lines), part(x, images), total, slides, lines.start)
        phases = list(map(direct_phases, slides, slab.outputs))
        with builder.scope():
            winograd = _prefers_winograd(builder, slab.y, x, total, phases, gradient=True)
            if not winograd and space_to_depth.filter_gradient(builder, slab, index > 0):
                continue
            image, phase = im2col.expand(builder, slab.x, [only for (only,) in phases])
            padded, starts = padded_input(builder, image, [[p] for p in phase], zeros=not winograd)
            if winograd:
                job = _unit_stride_job(slab.y, padded, total, phase, starts)
                builder.emit_winograd_gradient(job, accumulates=index > 0)
                continue
            builder.contract(
                filters_of(total, phase),
                windows_of(padded, starts, phase, groups),
                results_of(slab.y, phase, groups),
                NO_EPILOGUE.plus(filters_of(total, phase) if index else None),
            )
    builder.copy(dw, total)


def grouped(command: ConvolutionBase, w: Region, swapped: bool = False) -> Region:
    """Views filters as [group, output channel, input channel, *kernel]."""
    w, groups = as_image(command, w), command.params["groups"]
    w = w.reshape((groups, w.shape[0] // groups, *w.shape[1:]))
    return w.permute((0, 2, 1, *range(3, w.rank))) if swapped else w


def _per_channel(bias: Region, rank: int) -> Region:
    return bias.reshape((1, *bias.shape, *[1] * (rank - 2)))


@lowerings.forward(cmd.convolution, cmd.convolution_transpose)
def _forward(
    builder: Primitives,
    command: ConvolutionBase,
    x: Region,
    w: Region,
    bias: Region | None,
    y: Region,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    image, slides = functools.partial(as_image, command), command.slides(x.shape, w.shape)
    transposed = isinstance(command, cmd.convolution_transpose)
    epilogue = epilogue.viewed(y.shape, image).plus(bias and _per_channel(bias, y.rank))
    filters = grouped(command, w, transposed)
    _convolve(builder, image(y), image(x), filters, slides, transposed, epilogue)


@lowerings.backward(cmd.convolution, cmd.convolution_transpose)
def _backward(
    builder: Primitives,
    command: ConvolutionBase,
    dy: Region,
    x: Region,
    w: Region,
    dx: Region | None,
    dw: Region | None,
    dbias: Region | None,
) -> None:
    slides = command.slides(x.shape, w.shape)
    transposed = isinstance(command, cmd.convolution_transpose)
    dy, x = as_image(command, dy), as_image(command, x)
    if dx:
        filters = grouped(command, w, not transposed)
        _convolve(builder, as_image(command, dx), dy, filters, slides, not transposed)
    if dw:
        wide, narrow = (dy, x) if transposed else (x, dy)
        _filter_gradient(builder, grouped(command, dw, False), wide, narrow, slides)
    if dbias:
        builder.reduce("sum", _per_channel(dbias, dy.rank), dy)

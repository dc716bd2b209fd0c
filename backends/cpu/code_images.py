"""Plans the padding, pooling and depthwise convolution of images of 8-bit codes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnc import cmd
from nnc.backends.axes import DTYPE_CODES
from nnc.backends.cpu import depthwise
from nnc.backends.cpu.activations import activation_fields
from nnc.backends.cpu.code_contraction import CodeEpilogue, Coding
from nnc.backends.cpu.code_matrices import REAL
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.lowering.backend import lower
from nnc.backends.lowering.common.images import as_image
from nnc.backends.lowering.pooling import pool_arguments, pool_fields
from nnc.backends.lowering.primitives import Depthwise
from nnc.backends.region import Region
from nnc.commands.fusion import quantized_pool
from nnc.commands.geometry.windows import Slide, channels_last
from nnc.commands.pooling import Pool

# The pool's kernel sums in float32, which is exact for this many differences of two codes.
_EXACT_CELLS = 2**24 // 255


def _has_adjacent_channels(x: Region) -> bool:
    return x.shape[1] == 1 or x.strides[1] == 1


def padded_codes(
    builder: CpuPrimitives, x: Region, zero: Region | None = None, spans: Sequence[range] = ()
) -> Region:
    """Returns `spans` of the spatial axes as channels-last, with `zero` outside `x`.

    No span starts inside `x`. By default they are the whole axes.
    """
    sizes = [len(span) for span in spans] or x.shape[2:]
    befores = [-span.start for span in spans] or [0] * len(sizes)
    fits = all(size <= own for size, own in zip(sizes, x.shape[2:], strict=True))
    if fits and not any(befores) and _has_adjacent_channels(x):
        return x
    y = builder.scratch((*x.shape[:2], *sizes), x.dtype, channels_last(x.rank))
    slides = [Slide(1, 1, 1, before, 0) for before in befores]
    fields = (pool_fields(slides, x, y), x.strides[1])
    builder.launch("pad_codes", REAL, "nnc_code_padding", fields, y, x, zero)
    return y


def _target(builder: CpuPrimitives, y: Region) -> Region:
    fits = _has_adjacent_channels(y)
    return y if fits else builder.scratch(y.shape, y.dtype, channels_last(y.rank))


def pool(
    builder: CpuPrimitives,
    command: quantized_pool,
    x: Region,
    x_scale: Region | None,
    x_offset: Region | None,
    y_scale: Region | None,
    y_offset: Region | None,
    y: Region,
) -> None:
    pooling = command.pool
    whole = [Slide(size, 1, 1, 0, 0) for size in x.shape[2:]]
    slides = pooling.slides(x.shape) if isinstance(pooling, Pool) else whole
    cells = math.prod(slide.kernel for slide in slides)
    if x_scale and not 0 < cells <= _EXACT_CELLS:
        numbers, pooled = builder.like(x, REAL), builder.like(y, REAL) if y_scale else y
        lower(builder, cmd.dequantize(), x, x_scale, x_offset, numbers)
        lower(builder, pooling, numbers, pooled)
        if y_scale:
            lower(builder, cmd.quantize(dtype=y.dtype.value), pooled, y_scale, y_offset, y)
        return
    if isinstance(pooling, Pool):
        x, y = as_image(pooling, x), as_image(pooling, y)
    y = y[(..., *[None] * (x.rank - y.rank))]
    x, target = padded_codes(builder, x), _target(builder, y)
    geometry = pool_arguments(pooling, slides, x, target)
    codings = Coding(x.dtype, x_scale, x_offset), Coding(y.dtype, y_scale, y_offset)
    entries = [each for coding in codings for each in coding.operands(builder)]
    fields = (geometry, DTYPE_CODES[y.dtype], DTYPE_CODES[x.dtype])
    builder.launch("pool_codes", REAL, "nnc_code_pool", fields, target, x, *entries)
    builder.copy(y, target)


def emit_depthwise(
    builder: CpuPrimitives,
    job: Depthwise,
    source: Coding | None,
    filters: Coding,
    bias: Region | None,
    epilogue: CodeEpilogue,
) -> bool:
    """Emits a depthwise convolution with 8-bit filters, or returns False if the kernel cannot.

    `filters` has a scale and a zero point for each channel. `epilogue` adds nothing.
    """
    if not depthwise.kernel_fields(job):
        return False
    y = _target(builder, job.y) if epilogue.result else job.y
    x = padded_codes(builder, job.x) if source else job.x
    fields = {**depthwise.kernel_fields(job._replace(y=y, x=x)), **epilogue.clamp_fields}
    fields["w_dtype"] = DTYPE_CODES[job.w.dtype]
    fields["activation"] = activation_fields(builder, epilogue.activation, REAL)
    w = builder.converted(job.w, job.w.dtype, (*range(1, job.w.rank), 0))
    operands = [y, x, w, bias and builder.dense_input(bias, REAL)]
    for coding in (epilogue.result, source):
        operands += coding.operands(builder) if coding else [None, None]
    operands += [each and builder.converted(each, REAL, (0,)) for each in filters[1:]]
    builder.launch("depthwise", REAL, "nnc_depthwise", fields, *operands)
    builder.copy(job.y, y)
    if epilogue.limits and not epilogue.result:
        builder.map("clamp", job.y, [job.y], *epilogue.limits)
    return True

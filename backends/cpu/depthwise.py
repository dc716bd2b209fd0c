"""Plans convolutions of one and two dimensions that are depthwise, or in small groups."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from nnc.backends.axes import DTYPE_CODES, ceil_div, even_step
from nnc.backends.cpu.activations import activation_fields
from nnc.backends.cpu.panels import packed_panels
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.lowering.primitives import (
    Depthwise,
    Epilogue,
    Expansion,
    Primitives,
    compute_dtype,
)
from nnc.backends.region import Region
from nnc.commands.geometry.windows import Slide, channels_last
from nnc.core.dtypes import DType
from nnc.core.traced import larger, smaller
from nnc.native import lib

# A block of this many input and output cells just fits the L2 cache.
BLOCK_CELLS = 2048
# Blocks overlap, so an expansion is computed more than once. It is fused up to this many times.
MOST_REPETITION = 1.3
# With fewer pixels, an expansion is bound by reading its filters, which the GEMM driver does best.
LEAST_PIXELS = 24
_NO_SLIDE = Slide(kernel=1, stride=1, dilation=1, before=0, after=0)


class _Axis(NamedTuple):
    """The first fields of an `nnc_depthwise_axis`."""

    inputs: int
    outputs: int
    taps: int
    first: int
    stride: int
    dilation: int
    input_dilation: int

    def staged(self, outputs: int) -> int:
        """The most inputs that a run of `outputs` consecutive outputs reads."""
        span = (outputs - 1) * self.stride + (self.taps - 1) * abs(self.dilation)
        return 1 + ceil_div(span, self.input_dilation)

    def block(self, cells: int) -> int:
        """Return a block length that needs about `cells` cells, and is long beside its halo."""
        most = max(
            cells * self.input_dilation // (self.stride + self.input_dilation), 2 * self.halo
        )
        return even_step(self.outputs, most, self.input_dilation)

    def longest_block(self, cells: int) -> int:
        """Return an even block length that reads at most `cells` inputs, if any does."""
        return even_step(self.outputs, larger((cells - self.staged(1)) // self.stride + 1, 1))

    def repetition(self, block: int) -> float:
        """About how often an input is staged, on average."""
        return (
            1 + (ceil_div(self.outputs, block) - 1) * (self.staged(1) - self.stride) / self.inputs
        )

    @property
    def halo(self) -> int:
        return self.staged(1) * self.input_dilation // self.stride


def emit(builder: Primitives, job: Depthwise, epilogue: Epilogue) -> bool:
    if not (fields := kernel_fields(job)):
        return False
    w = builder.converted(job.w, compute_dtype(job.y.dtype), (*range(1, job.w.rank), 0))
    _launch(builder, job, w, fields, epilogue)
    return True


def emit_grouped(builder: Primitives, job: Depthwise, epilogue: Epilogue) -> bool:
    (groups, group, _, *kernel), across = job.w.shape, job.slides[-1]
    real, cell = compute_dtype(job.y.dtype), lib.NNC_CELL_CHANNELS
    has_row_kernel = across.kernel == 3 and across.dilation == 1 and across.stride <= 2
    fills_cells = cell % group == 0 and groups * group % cell == 0
    if not (has_row_kernel and fills_cells and real is DType.FLOAT32):
        return False
    filters, job = job.w, job._replace(w=job.w[:, 0])  # an output channel has so many taps
    if not (fields := kernel_fields(job)):
        return False
    # The axes are [cell, group of the cell, output, input, row, column].
    cells = filters.reshape(
        (groups * group // cell, cell // group, group, group, *(1, *kernel)[-2:])
    )
    w = builder.converted(cells, real, (0, 4, 3, 5, 1, 2))
    _launch(builder, job, w, {**fields, "group": group}, epilogue)
    return True


def _launch(
    builder: Primitives, job: Depthwise, w: Region, fields: dict[str, Any], epilogue: Epilogue
) -> None:
    real, y = w.dtype, job.y
    addends, bias = [addend.broadcast_to(y.shape) for addend in epilogue.addends], None
    if addends and _is_per_channel(addends[0]):
        first = addends.pop(0)
        bias = builder.dense_input(first.strided(y.shape[1:2], first.strides[1:2]), real)
    if addends:
        job = job._replace(y=builder.like(y, real))
        fields |= kernel_fields(job)
    else:
        fields["activation"] = activation_fields(builder, epilogue.activation, real)
    builder.launch("depthwise", real, "nnc_depthwise", fields, job.y, job.x, w, bias)
    if addends:
        builder.apply_epilogue(y, job.y, epilogue._replace(addends=tuple(addends)))


def emit_expanded(
    builder: CpuPrimitives, job: Depthwise, expansion: Expansion, epilogue: Epilogue
) -> bool:
    x, real, channels = job.x, DType.FLOAT32, lib.NNC_EXPANDED_CHANNELS
    if not (x.size and job.y.size and kernel_fields(job)):
        return False
    height, width = _axes(job)
    cells = min(
        builder.library.cache_bytes // 3 // (channels * real.itemsize), lib.NNC_MAX_STAGED_CELLS
    )
    columns = width.longest_block(
        cells // smaller(height.staged(height.outputs), math.isqrt(cells) // 2)
    )
    rows = height.longest_block(cells // width.staged(columns))
    # Few and unequal tasks would leave a core idle.
    if job.y.shape[0] * ceil_div(job.y.shape[1], channels) < 6 and rows > 2 * height.halo:
        rows = smaller(rows, ceil_div(height.outputs, 2))
    if (
        height.staged(rows) * width.staged(columns) > cells
        or rows * columns > cells
        or height.repetition(rows) * width.repetition(columns) > MOST_REPETITION
        or height.inputs * width.inputs < LEAST_PIXELS
        or not builder.is_constant(expansion.w)
    ):
        return False
    if x.strides[1] != 1:
        x = builder.copied(x, real, channels_last(x.rank))
    fields = kernel_fields(job._replace(x=x), (rows, columns))
    panel = min(builder.library.panel_columns(real), channels)
    fields |= {
        "channels": (job.y.shape[1], [job.y.strides[1] * real.itemsize, 0]),
        "activation": activation_fields(builder, epilogue.activation, real),
        "expansion": (x.shape[1], panel, activation_fields(builder, expansion.activation, real)),
    }
    w = builder.converted(job.w, real, (*range(1, job.w.rank), 0))
    filters = packed_panels(builder, expansion.w.permute((1, 0)), 0, real, panel)
    bias = epilogue.addends[0][0, :, *[0] * (x.rank - 2)] if epilogue.addends else None
    bias, first_bias = (each and builder.dense_input(each, real) for each in (bias, expansion.bias))
    operands = job.y, x, w, bias, *[None] * 6, filters, first_bias
    builder.launch("depthwise", real, "nnc_depthwise", fields, *operands)
    return True


def emit_gradient(builder: Primitives, job: Depthwise) -> bool:
    if not (fields := kernel_fields(job)):
        return False
    real, dw = compute_dtype(job.y.dtype), job.w.permute((*range(1, job.w.rank), 0))
    blocks = math.prod(ceil_div(fields[axis][1], fields[axis][7]) for axis in ("height", "width"))
    partial = builder.scratch((job.y.shape[0] * blocks, *dw.shape), real)
    builder.launch("depthwise_gradient", real, "nnc_depthwise", fields, job.y, job.x, partial)
    builder.reduce("sum", dw[None], partial)
    return True


def _is_per_channel(image: Region) -> bool:
    axes = zip(image.shape, image.strides, strict=True)
    return all(axis == 1 or size == 1 or not step for axis, (size, step) in enumerate(axes))


def _axes(job: Depthwise) -> list[_Axis]:
    """Return the height and the width. A signal has a height of 1."""
    inputs, outputs = ((1, *image.shape[2:])[-2:] for image in (job.x, job.y))
    return [
        _Axis(*sizes, kernel, before, 1, -dilation, stride)
        if job.transposed
        else _Axis(*sizes, kernel, -before, stride, dilation, 1)
        for sizes, (kernel, stride, dilation, before, _) in zip(
            zip(inputs, outputs, strict=True), [_NO_SLIDE, *job.slides][-2:], strict=True
        )
    ]


def kernel_fields(job: Depthwise, block: tuple[int, int] | None = None) -> dict[str, Any]:
    """Return the fields of an `nnc_depthwise`, or none if the kernels cannot do the job."""
    if len(job.slides) > 2 or job.w[0].size > lib.NNC_MAX_DEPTHWISE_TAPS:
        return {}
    y, x = (image if image.rank == 4 else image[:, :, None] for image in (job.y, job.x))
    height, width = _axes(job)
    columns = width.block(BLOCK_CELLS // min(height.outputs, 4))
    rows = height.block(BLOCK_CELLS // max(columns, width.staged(columns)))
    rows, columns = block or (rows, columns)
    if max(height.staged(rows) * width.staged(columns), rows * columns) > lib.NNC_MAX_STAGED_CELLS:
        return {}
    strides = [[r.strides[axis] * r.dtype.itemsize for r in (y, x)] for axis in range(4)]
    return {
        "images": (y.shape[0], strides[0]),
        "channels": (y.shape[1], strides[1]),
        "height": (*height, rows, *strides[2]),
        "width": (*width, columns, *strides[3]),
        "y_dtype": DTYPE_CODES[y.dtype],
        "x_dtype": DTYPE_CODES[x.dtype],
        "w_dtype": DTYPE_CODES[compute_dtype(y.dtype)],
    }

"""Plans depthwise convolutions of one and two dimensions."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from nnc.backends.axes import DTYPE_CODES, ceil_div, even_step
from nnc.backends.lowering.primitives import Depthwise, Epilogue, Primitives, compute_dtype
from nnc.backends.region import Region
from nnc.commands.geometry.windows import Slide
from nnc.native import lib

# A block of this many input and output cells just fits the L2 cache.
BLOCK_CELLS = 2048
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

    @property
    def halo(self) -> int:
        return self.staged(1) * self.input_dilation // self.stride


def emit(builder: Primitives, job: Depthwise, epilogue: Epilogue) -> bool:
    if not (fields := kernel_fields(job)):
        return False
    real, y = compute_dtype(job.y.dtype), job.y
    addends, bias = [addend.broadcast_to(y.shape) for addend in epilogue.addends], None
    if addends and _is_per_channel(addends[0]):
        first = addends.pop(0)
        bias = builder.dense_input(first.strided(y.shape[1:2], first.strides[1:2]), real)
    if addends:
        job = job._replace(y=builder.like(y, real))
        fields |= kernel_fields(job)
    elif epilogue.activation:
        fields["activation"] = builder.library.symbol(f"formula_{epilogue.activation}", real)
    w = builder.converted(job.w, real, (*range(1, job.w.rank), 0))
    builder.launch("depthwise", real, "nnc_depthwise", fields, job.y, job.x, w, bias)
    if addends:
        builder.apply_epilogue(y, job.y, epilogue._replace(addends=tuple(addends)))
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


def kernel_fields(job: Depthwise) -> dict[str, Any]:
    """Return the fields of an `nnc_depthwise`, or none if the kernels cannot do the job."""
    if len(job.slides) > 2 or job.w[0].size > lib.NNC_MAX_DEPTHWISE_TAPS:
        return {}
    y, x = (image if image.rank == 4 else image[:, :, None] for image in (job.y, job.x))
    height, width = (
        _Axis(inputs, outputs, kernel, before, 1, -dilation, stride)
        if job.transposed
        else _Axis(inputs, outputs, kernel, -before, stride, dilation, 1)
        for inputs, outputs, (kernel, stride, dilation, before, _) in zip(
            x.shape[2:], y.shape[2:], [_NO_SLIDE, *job.slides][-2:], strict=True
        )
    )
    columns = width.block(BLOCK_CELLS // min(height.outputs, 4))
    rows = height.block(BLOCK_CELLS // max(columns, width.staged(columns)))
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

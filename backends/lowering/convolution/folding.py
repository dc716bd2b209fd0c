"""Folds a 1-D convolution with a long filter into a 2-D one, so that Winograd applies.

The signal is cut into rows of three samples, and so is the filter, after zeros have filled its last
row. Output 3i + j is then the sum over a and b of w[3a + b]·x[3(i + a) + j + b]. That is a 2-D
convolution of an image whose rows overlap. Winograd's 2-D transforms need 3 multiplications for an
output of nine taps and 4 for one of eleven, which is fewer than its 1-D transforms would. Under a
dilation, each set of interleaved samples is a plane of its own.
"""

from __future__ import annotations

from nnc.backends.axes import ceil_div
from nnc.backends.lowering.convolution.phases import Slab, direct_phases, padded
from nnc.backends.lowering.primitives import (
    NO_EPILOGUE,
    Epilogue,
    Primitives,
    UnitStrideConv,
    compute_dtype,
)
from nnc.backends.region import Region
from nnc.commands.geometry.windows import channels_last
from nnc.core.layout import Layout
from nnc.core.traced import range_of

# The outputs of a row, and the inputs of a row, which fill one of Winograd's patches.
WIDTH, INPUT_WIDTH = 3, 6
# The last, partial row transforms the filters again, so there must be many rows before it.
LEAST_ROWS = 64
# With five or seven taps, this measured no faster than a direct convolution.
LEAST_TAPS = 9


def convolve(builder: Primitives, slab: Slab, epilogue: Epilogue) -> bool:
    """Returns False if the rewrite does not apply to the slab, or would not be faster."""
    y, x, w, (slide, *others), _ = slab
    dilation, tap_rows = slide.dilation, ceil_div(slide.kernel, WIDTH)
    rows, rest = divmod(y.shape[2], WIDTH * dilation)
    is_plain = not others and slide.stride == w.shape[0] == 1 and x.size and w.size
    if not is_plain or slide.kernel < LEAST_TAPS or rows < LEAST_ROWS:
        return False
    real = compute_dtype(y.dtype)

    def folded(signal: Region, first: int, count: int, width: int = WIDTH) -> Region:
        """Views `count` rows as [image, channel, plane, row, column]."""
        step = signal.strides[2]
        strides = (*signal.strides[:2], step, WIDTH * dilation * step, dilation * step)
        shape = (*signal.shape[:2], dilation, count, width)
        return signal.strided(shape, strides, first * strides[3])

    layout = Layout.dense((*w.shape[1:3], 1, tap_rows, WIDTH), real)
    planned = UnitStrideConv(folded(y, 0, rows), x, w.viewed(layout), (0, 0, 0))
    if not builder.prefers_winograd(planned, False, slide.kernel / (tap_rows * WIDTH)):
        return False

    filters, present = builder.packed(w[0], layout, _fill_rows, _unfill_rows), None
    if slide.kernel % WIDTH:
        present = builder.scratch((1, 1, *layout.shape[2:]), real)
        _fill_rows(builder, builder.filled((1, 1, slide.kernel), real, 1), present)
        present = present.broadcast_to(filters.shape)
    ((_, _, start, _, _),) = direct_phases(slide, slab.outputs[0])
    length = ((rows + tap_rows - 1) * WIDTH + INPUT_WIDTH) * dilation
    x = padded(builder, x, [range_of(start, start + length)])

    def emit(target: Region, first: int, epilogue: Epilogue) -> None:
        image = folded(x, first, target.shape[3] + tap_rows - 1, INPUT_WIDTH)
        with builder.scope():
            job = UnitStrideConv(target, image, filters, (0, 0, 0), present)
            builder.emit_winograd(job, epilogue)

    emit(planned.y, 0, epilogue.viewed(y.shape, lambda addend: folded(addend, 0, rows)))
    if rest:
        last = builder.scratch((*y.shape[:2], WIDTH * dilation), real, channels_last(y.rank))
        emit(folded(last, 0, 1), rows, NO_EPILOGUE)
        ending = epilogue.viewed(y.shape, lambda addend: addend[..., -rest:])
        builder.apply_epilogue(y[..., -rest:], last[..., :rest], ending)
    return True


def _taps(rows: Region) -> Region:
    return rows.reshape((*rows.shape[:2], rows.shape[3] * WIDTH))


def _fill_rows(builder: Primitives, w: Region, rows: Region) -> None:
    builder.copy(_taps(rows)[..., : w.shape[2]], w)
    builder.fill(_taps(rows)[..., w.shape[2] :], 0)


def _unfill_rows(builder: Primitives, w: Region, rows: Region) -> None:
    builder.copy(w, _taps(rows)[..., : w.shape[2]])

"""Lowers the products and convolutions of quantised operands.

The first method that suits is taken: integer sums if both operands are codes, then decoding the
weights inside the kernel, and else decoding the operands into scratch memory for a plain product.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from nnc import cmd
from nnc.backends.cpu import code_images
from nnc.backends.cpu.code_contraction import (
    CodeEpilogue,
    Coding,
    Roles,
    Rows,
    emit_decoding,
    emit_dots,
    fits_dots,
)
from nnc.backends.cpu.code_matrices import REAL, Coded, CodeMatrix, bfloat16_matrix, code_matrix
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.lowering import convolution
from nnc.backends.lowering.backend import lower
from nnc.backends.lowering.common.images import as_image
from nnc.backends.lowering.common.maps import activation_of
from nnc.backends.lowering.convolution.phases import direct_phases, padded
from nnc.backends.lowering.matrix import ProductAxes
from nnc.backends.lowering.primitives import Depthwise, Epilogue
from nnc.backends.region import Region
from nnc.commands.framework.base import Forward
from nnc.commands.fusion import (
    QuantizedWeight,
    fused,
    quantized_embedding,
    quantized_gradient,
    quantized_product,
)
from nnc.commands.quantization import IntegerProduct
from nnc.core.dtypes import DType
from nnc.native import lib

# A padded copy may have this many times the elements of its image and of the result. Beyond that,
# the plain convolution does better, since it skips what no window reads.
_MOST_PADDING = 4
# The depthwise kernel sums in float32, which is exact for this many products of 9-bit differences.
_EXACT_TAPS = 2**24 // 255**2


class _Job(NamedTuple):
    product: Forward
    y: Region
    x: Region | Coded
    weight: Coded
    w: Region
    """The view of `weight.numbers` that the product reads."""
    bias: Region | None = None
    epilogue: CodeEpilogue = CodeEpilogue()


def _weight(how: QuantizedWeight, *operands: Region | None) -> tuple[Coded, Region]:
    codes, scale, offset = operands
    assert codes is not None
    weight = Coded(how.decoder, codes, scale, offset)
    return weight, weight.numbers.viewed(*how.view) if how.view else weight.numbers


def _decoded(builder: CpuPrimitives, x: Coded, view: Region | None = None) -> Region:
    """Decodes all of `x` into scratch memory, and returns a view of that."""
    y = builder.scratch(x.shape, REAL, None if view else x.codes.layout.order)
    with builder.scope():
        lower(builder, *x, y)
    return y.viewed(view.layout, view.offset // REAL.itemsize) if view else y


def product(
    builder: CpuPrimitives, command: quantized_product, y: Region, **inputs: Region | None
) -> None:
    def entries(name: str) -> tuple[Region | None, Region | None]:
        return inputs[f"{name}_scale"], inputs[f"{name}_offset"]

    def coding(name: str, dtype: DType) -> Coding:
        return Coding(dtype, *(each and each.reshape(()) for each in entries(name)))

    x, first, second = inputs["x"], inputs["first"], inputs["second"]
    assert x is not None
    residual = (second, coding("second", second.dtype)) if second and entries("second")[0] else None
    activation, limits = command.activation, None
    if isinstance(activation, cmd.clamp):
        limits, activation = activation.bounds(REAL), None
    elif isinstance(activation, cmd.relu) and (command.source or command.result):
        activation, limits = None, (0, math.inf)
    epilogue = CodeEpilogue(
        tuple(filter(None, (first, None if residual else second))),
        coding("rounding", command.rounding) if command.rounding else None,
        residual,
        activation_of(activation, REAL),
        limits,
        coding("y", command.result) if command.result else None,
    )
    source = Coded(command.source, x, *entries("x")) if command.source else x
    weight, w = _weight(command.weight, inputs["w"], *entries("w"))
    job = _Job(command.product, y, source, weight, w, inputs["bias"], epilogue)
    if not _emit_from_codes(builder, job):
        _emit_from_floats(builder, job)


def integer_product(
    builder: CpuPrimitives, command: IntegerProduct, y: Region, **inputs: Region | None
) -> object:
    x, w, x_offset, w_offset = inputs.values()
    assert x is not None
    assert w is not None
    source, weight = (
        Coded(cmd.dequantize(), codes, None, offset)
        for codes, offset in ((x, x_offset), (w, w_offset))
    )
    job = _Job(command.product, y, source, weight, weight.numbers)
    return None if _emit_from_codes(builder, job) else NotImplemented


def bfloat16_product(
    builder: CpuPrimitives, command: fused, y: Region, **inputs: Region | None
) -> object:
    x, w, *addends = inputs.values()
    if not (command.widens and isinstance(command.product, cmd.gemm) and x and w and x.size):
        return NotImplemented
    axes = ProductAxes(command.product, x, w)
    c, a, b = axes.result(y), axes.left(x), axes.right(w)
    roles = Roles.of(c, b, c.rank - 2, [c.rank - 1])
    matrix = bfloat16_matrix(roles.matrix(b), len(roles.batch))
    if a.shape[-1] > lib.NNC_MAX_DOT_DEPTH // a.dtype.itemsize:
        return NotImplemented
    epilogue = CodeEpilogue(
        tuple(axes.result(each.broadcast_to(y.shape)) for each in addends if each),
        activation=activation_of(command.activation, REAL),
    )
    emit_dots(builder, c, Rows(_with_adjacent_depth(builder, a)), matrix, roles, epilogue)
    return None


def _with_adjacent_depth(builder: CpuPrimitives, a: Region) -> Region:
    return a if a.shape[-1] == 1 or a.strides[-1] == 1 else builder.copied(a, a.dtype)


def _emit_from_codes(builder: CpuPrimitives, job: _Job) -> bool:
    """Emits a kernel that reads `job.x` as it is, or returns False if there is none for the job."""
    x = job.x.codes if isinstance(job.x, Coded) else job.x
    if not (x.size and job.w.size):
        return False
    emit = _emit_gemm if isinstance(job.product, cmd.gemm) else _emit_convolution
    return emit(builder, job)


def _emit_from_floats(builder: CpuPrimitives, job: _Job) -> None:
    """Runs the parts of a job that no kernel has taken on as steps of their own."""
    addends, rounding, residual, activation, limits, result = job.epilogue
    x = _decoded(builder, job.x) if isinstance(job.x, Coded) else job.x
    y = builder.like(job.y, REAL) if result or residual else job.y
    fused = Epilogue(addends, None if residual else activation)
    plain = job._replace(y=y, x=x, epilogue=CodeEpilogue(addends, activation=fused.activation))
    if not (_emit_from_codes(builder, plain) or _emit_from_transpose(builder, plain)):
        lower(builder, job.product, x, _decoded(builder, job.weight, job.w), job.bias, y, fused)
    if rounding:
        codes = builder.like(y, rounding.dtype)
        lower(builder, cmd.quantize(dtype=rounding.dtype.value), y, *rounding[1:], codes)
        lower(builder, cmd.dequantize(), codes, *rounding[1:], y)
    if residual:
        addend = _decoded(builder, Coded(cmd.dequantize(), residual[0], *residual[1][1:]))
        builder.apply_epilogue(y, y, Epilogue((addend,), activation))
    if limits:
        builder.map("clamp", y, [y], *limits)
    if result:
        lower(builder, cmd.quantize(dtype=result.dtype.value), y, *result[1:], job.y)
    else:
        builder.copy(job.y, y)


def _contract(
    builder: CpuPrimitives,
    job: _Job,
    results: Callable[[Region], Region],
    a: Region | Rows,
    b: CodeMatrix,
    roles: Roles,
) -> bool:
    """Emits a job's contraction. `results` views what has the shape of `y` on its axes."""

    def viewed(x: Region) -> Region:
        return results(x.broadcast_to(job.y.shape))

    epilogue = job.epilogue
    addends = tuple(map(viewed, filter(None, (job.bias, *epilogue.addends))))
    if isinstance(a, Region):
        emit_decoding(builder, viewed(job.y), a, b, roles, Epilogue(addends, epilogue.activation))
    elif fits_dots(a, b, roles):
        residual = epilogue.residual and (viewed(epilogue.residual[0]), epilogue.residual[1])
        epilogue = epilogue._replace(addends=addends, residual=residual)
        emit_dots(builder, viewed(job.y), a, b, roles, epilogue)
    else:
        return False
    return True


def _needs_dots(job: _Job) -> bool:
    """Returns True if the epilogue is more than the kernels for a float `x` apply."""
    return bool(job.epilogue.limits or job.epilogue.result or job.epilogue.residual)


def _emit_gemm(builder: CpuPrimitives, job: _Job) -> bool:
    assert isinstance(job.product, cmd.gemm)
    x = job.x.codes if isinstance(job.x, Coded) else job.x
    axes = ProductAxes(job.product, x, job.w)
    c, a, b = axes.result(job.y), axes.left(x), axes.right(job.w)
    roles = Roles.of(c, b, c.rank - 2, [c.rank - 1])
    matrix = code_matrix(job.weight, roles.matrix(b), len(roles.batch))
    if not matrix:
        return False
    if isinstance(job.x, Region):
        return not _needs_dots(job) and _contract(builder, job, axes.result, a, matrix, roles)

    decoder, depth_axis = job.x.decoder, x.rank - 1 - (job.product.transpose_a and x.rank > 1)
    group = decoder.group if decoder.axis % x.rank == depth_axis else None
    scale = job.x.scale and builder.converted(job.x.scale, REAL)
    entries = [each and axes.left(job.x.spread(each)) for each in (scale, job.x.offset)]
    varies = any(each and each.shape[-1] > 1 and each.strides[-1] for each in entries)
    if group != decoder.group or (varies and not group):
        return False
    a = _with_adjacent_depth(builder, a)
    return _contract(
        builder, job, axes.result, Rows(a, entries[0], entries[1], group), matrix, roles
    )


def _emit_convolution(builder: CpuPrimitives, job: _Job) -> bool:
    command, source = job.product, job.x if isinstance(job.x, Coded) else None
    assert isinstance(command, cmd.convolution)
    x = job.x.codes if isinstance(job.x, Coded) else job.x
    if source and any(each and each.size > 1 for each in (source.scale, source.offset)):
        return False
    coding = source and Coding(x.dtype, *(each and each.reshape(()) for each in source[2:]))
    slides, filters = command.slides(x.shape, job.w.shape), convolution.grouped(command, job.w)
    x, y = as_image(command, x), as_image(command, job.y)
    if convolution.is_depthwise(filters):
        return _emit_depthwise(builder, job, Depthwise(y, x, filters[:, 0, 0], slides), coding)

    phases = [direct_phases(s, range(size))[0] for s, size in zip(slides, y.shape[2:], strict=True)]
    spans = [range(phase.first, phase.end) for phase in phases]
    b = convolution.filters_of(filters, phases)
    roles = Roles.of(
        convolution.results_of(y, phases, command.groups), b, 2, range(y.rank + 1, b.rank)
    )
    matrix = code_matrix(job.weight, roles.matrix(b), len(roles.batch))
    copied = math.prod([*x.shape[:2], *map(len, spans)])
    if (
        not matrix
        or copied > _MOST_PADDING * (x.size + y.size)
        or (_needs_dots(job) and not coding)
    ):
        return False

    def results(region: Region) -> Region:
        return convolution.results_of(as_image(command, region), phases, command.groups)

    x = (
        code_images.padded_codes(builder, x, coding.zero, spans)
        if coding
        else padded(builder, x, spans)
    )
    windows = convolution.windows_of(x, [span.start for span in spans], phases, command.groups)
    a: Region | Rows = windows
    if coding:
        scale, zero = (each and each.reshape([1] * b.rank) for each in coding.operands(builder))
        a = Rows(windows, scale, zero)
    if job.bias:
        spatial = [1] * (y.rank - 2) if command.layout == "nchw" else []
        job = job._replace(bias=job.bias.reshape((job.bias.size, *spatial)))
    return _contract(builder, job, results, a, matrix, roles)


def _emit_depthwise(
    builder: CpuPrimitives, job: _Job, images: Depthwise, source: Coding | None
) -> bool:
    weight, command = job.weight, job.product
    assert isinstance(command, cmd.convolution)
    entries = [each and weight.spread(each) for each in (weight.scale, weight.offset)]
    if (
        job.w != weight.numbers
        or (weight.decoder.bits, weight.decoder.group) != (8, None)
        or any(each and any(each.strides[1:]) for each in entries)
        or (weight.offset and weight.offset.dtype.is_float)
        or job.epilogue.addends
        or job.epilogue.residual
        or (job.y.dtype is DType.INT32 and images.w[0].size > _EXACT_TAPS)
    ):
        return False
    vectors = (each and each.strided(each.shape[:1], each.strides[:1]) for each in entries)
    filters = Coding(weight.codes.dtype, *vectors)
    images = images._replace(w=convolution.grouped(command, weight.codes)[:, 0, 0])
    return code_images.emit_depthwise(builder, images, source, filters, job.bias, job.epilogue)


def _emit_from_transpose(builder: CpuPrimitives, job: _Job) -> bool:
    """Multiplies by the transpose of a packed matrix, which is decoded a slab at a time."""
    if not isinstance(job.product, cmd.gemm) or job.w.rank != 2 or not isinstance(job.x, Region):
        return False
    axes = ProductAxes(job.product, job.x, job.w)
    view = job.w if job.product.transpose_b else job.w.permute((1, 0))
    if not (matrix := code_matrix(job.weight, view, 0)):
        return False
    c, a = axes.result(job.y), axes.left(job.x)
    (columns, depth), panel = view.shape, builder.library.panel_columns(REAL)
    step = max(builder.slab_bytes // (columns * REAL.itemsize * panel), 1) * panel
    epilogue = Epilogue(job.epilogue.addends, job.epilogue.activation).plus(job.bias)
    epilogue = epilogue.viewed(job.y.shape, axes.result)
    for first in range(0, depth, step):
        slab = range(depth)[first : first + step]
        addends = (c,) if first else epilogue.addends
        with builder.scope():
            b = matrix.decode(builder, slab)[(None,) * (c.rank - 2)]
            last = Epilogue(addends, epilogue.activation if slab.stop == depth else None)
            builder.contract(c, a[..., first : slab.stop], b, last)
    return True


def gradient(
    builder: CpuPrimitives,
    command: quantized_gradient,
    dy: Region,
    w: Region,
    w_scale: Region,
    w_offset: Region | None,
    dx: Region,
    dbias: Region | None,
) -> None:
    """Takes the weights from the forward's pack, so that the plain codes need not be resident."""
    (weight, view), forward = _weight(command.weight, w, w_scale, w_offset), command.product
    if isinstance(forward, cmd.gemm) and not forward.transpose_a:
        flipped = cmd.gemm(transpose_b=not forward.transpose_b)
        if (
            dx.size
            and dy.size
            and _emit_from_transpose(builder, _Job(flipped, dx, dy, weight, view))
        ):
            lower(builder, forward.backward, dy, dx, view, None, None, dbias)
            return
    floats = None
    if isinstance(forward, cmd.convolution) and forward.groups == 1:
        order = (
            (*range(2, view.rank), 1, 0) if forward.layout == "nchw" else (*range(1, view.rank), 0)
        )
        if matrix := code_matrix(weight, view.permute(order), 0):
            floats = matrix.decode(builder, range(view.shape[0])).reshape(view.permute(order).shape)
            floats = floats.permute([order.index(axis) for axis in range(view.rank)])
    # Only the shape of the forward's input matters, and `dx` has that too.
    floats = floats or _decoded(builder, weight, view)
    lower(builder, forward.backward, dy, dx, floats, dx, None, dbias)


def embedding(
    builder: CpuPrimitives,
    command: quantized_embedding,
    indices: Region,
    w: Region,
    w_scale: Region,
    w_offset: Region | None,
    y: Region,
) -> None:
    """Takes each row from a column of the pack, which a tied output layer reads too."""
    weight, table = _weight(command.weight, w, w_scale, w_offset)
    if not (y.size and (matrix := code_matrix(weight, table.permute((1, 0)), 0))):
        lower(builder, cmd.index_select(), _decoded(builder, weight, table), indices, y)
        return
    rows, width = table.shape
    builder.require_range("indices", indices, -rows, rows)
    indices = builder.dense_input(indices, DType.INT64)
    with builder.dense_output(y, REAL) as dense:
        fields = (matrix.fields, 0, indices.size, width * REAL.itemsize)
        operands = (dense, *matrix.packs(builder), indices)
        builder.launch("gather_codes", REAL, "nnc_code_decoding", fields, *operands)

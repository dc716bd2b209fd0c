"""Batch norm in training, in three launches each way, and a norm that follows a product."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nnc import cmd
from nnc.backends.axes import DTYPE_CODES
from nnc.backends.cuda import maps
from nnc.backends.cuda.maps import REAL
from nnc.backends.cuda.reduction import partial_moments
from nnc.backends.lowering.backend import find_lowering, lower
from nnc.backends.lowering.common.maps import activation_of
from nnc.backends.lowering.common.rows import Rows
from nnc.backends.lowering.normalization import row_fields
from nnc.backends.lowering.primitives import WIDE, Map, compute_dtype
from nnc.backends.region import Region
from nnc.commands.fusion import fused, fused_batch_norm, fused_norm
from nnc.commands.normalization import NormOverAxes
from nnc.native import lib

if TYPE_CHECKING:
    from nnc.backends.cuda.builder import CudaBuilder


def _channel_terms(
    builder: CudaBuilder,
    command: cmd.batch_norm,
    x: Region,
    dy: Region | None,
    inputs: tuple[Region | None, ...],
    outputs: tuple[Region | None, ...],
) -> list[Region]:
    """Returns the centre and the factor of each channel, and the mean and the slope of `dy`."""
    axis = command.axis % x.rank
    channels = x.shape[axis]
    shape = [channels if index == axis else 1 for index in range(x.rank)]
    sums = partial_moments(builder, x, x.strided(shape, x.strides), dy)
    terms = [builder.scratch((channels,), REAL) for _ in range(4)]
    first = x.strided((channels,), (x.strides[axis],))
    vectors = [first, *inputs, *terms, *outputs]
    fields = {
        "channels": (
            channels,
            [
                WIDE.itemsize,
                *(each.strides[0] * each.dtype.itemsize if each else 0 for each in vectors),
            ],
        ),
        "dtypes": [DTYPE_CODES[(each or x).dtype] for each in (sums, *vectors)],
        "part_count": sums.shape[0],
        "part_stride": sums.strides[0] * WIDE.itemsize,
        "result_stride": channels * WIDE.itemsize,
        "count": x.size // channels,
        "epsilon": command.epsilon,
        "momentum": command.momentum,
        "has_gradient": bool(dy),
    }
    builder.launch("batch_statistics", WIDE, "nnc_cuda_batch_norm", fields, sums, *vectors)
    return [each.reshape(shape) for each in terms]


def _suits(command: cmd.batch_norm, x: Region) -> bool:
    """float64 needs a further pass for its mean, which the shared lowering has."""
    return bool(command.training and x.size and compute_dtype(x.dtype) is REAL)


def batch_norm(
    builder: CudaBuilder, command: cmd.batch_norm, x: Region, y: Region, **others: Region | None
) -> object:
    if not _suits(command, x):
        return NotImplemented
    builder.emit_map(_normalising_map(builder, command, x, y, others))
    return None


def batch_norm_and_epilogue(
    builder: CudaBuilder,
    command: fused_batch_norm,
    x: Region,
    residual: Region | None,
    y: Region,
    **others: Region | None,
) -> None:
    # The result may overwrite the residual, so the values in between need a place of their own.
    between, real = builder.like(y), compute_dtype(y.dtype)
    chain = []
    if _suits(command.norm, x):
        chain.append(_normalising_map(builder, command.norm, x, between, others))
    else:
        scale, bias, mean, var, new_mean, new_var = others.values()
        lower(builder, command.norm, x, scale, bias, mean, var, between, new_mean, new_var)
    if residual:
        chain.append(Map("ewsum", real, [between], [between, residual], ()))
    if activation := activation_of(command.activation, y.dtype):
        chain.append(Map(activation.formula, real, [between], [between], activation.scalars))
    if y.size:
        maps.emit_chain(builder, [*chain[:-1], chain[-1]._replace(outputs=[y])])


def _normalising_map(
    builder: CudaBuilder,
    command: cmd.batch_norm,
    x: Region,
    y: Region,
    others: Mapping[str, Region | None],
) -> Map:
    """Emits the statistics, and returns the map that remains."""
    inputs = others["scale"], others["mean"], others["var"]
    outputs = others["new_mean"], others["new_var"]
    centre, factor, _, _ = _channel_terms(builder, command, x, None, inputs, outputs)
    bias = others["bias"]
    shift = bias.reshape(centre.shape) if bias else builder.filled((), REAL, 0)
    return Map("normalize", REAL, [y], [x, centre, factor, shift], ())


def batch_norm_backward(
    builder: CudaBuilder, command: cmd.batch_norm, dy: Region, x: Region, **others: Region | None
) -> object:
    if not _suits(command, x):
        return NotImplemented
    outputs = others["dscale"], others["dbias"]
    terms = _channel_terms(builder, command, x, dy, (others["scale"], None, None), outputs)
    if dx := others["dx"]:
        builder.map("normalize_gradient", dx, [dy, x, *terms])
    return None


def product_and_norm(
    builder: CudaBuilder,
    command: fused_norm,
    y: Region,
    total: Region | None,
    scale: Region | None,
    shift: Region | None,
    **inputs: Any,
) -> None:
    """cuBLAS leaves the bare product in float32, and the norm adds the rest as it reads a row."""
    norm = command.norm
    assert isinstance(norm, NormOverAxes)
    lower_product = find_lowering(fused)
    assert lower_product is not None
    x, w, *addends = inputs.values()
    product = builder.scratch(y.shape, compute_dtype(y.dtype))
    rows = Rows(builder, product, [y.rank - 1])
    # A GEMV adds the bias and the residual itself.
    is_gemv = y.size <= lib.NNC_CUDA_GEMV_ROWS * y.shape[-1]
    if is_gemv or not (rows.are_faster and rows.are_staged()):
        total = total or product.viewed(product.layout._replace(dtype=y.dtype))
        lower_product(builder, command.product, total, **inputs)
        lower(builder, norm, total, scale, y, shift)
        return
    lower_product(builder, command.product, product, x=x, w=w, bias=None)
    affine = [each and each[(None,) * (y.rank - 1)] for each in (scale, shift)]
    terms = [each.broadcast_to(y.shape) for each in addends if each]
    rows.run("norm_rows", y, affine=affine, addends=terms, total=total, **row_fields(norm))

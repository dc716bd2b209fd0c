"""The CPU's own implementations of the commands on quantised numbers and on bfloat16."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.axes import ceil_div
from nnc.backends.base import Implementation
from nnc.backends.cpu import code_images, code_products
from nnc.backends.cpu.code_matrices import REAL
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.region import Region
from nnc.commands import fusion
from nnc.commands.framework.base import Forward

# A tensor with a single range is cut into parts of this many elements, for threads to share.
_PART = 8192


def _dynamic_quantize(
    builder: CpuPrimitives,
    command: cmd.dynamic_quantize,
    x: Region,
    codes: Region,
    scale: Region,
    offset: Region,
) -> object:
    if scale.dtype is not REAL or not x.size:
        return NotImplemented
    entry_order: tuple[int, ...] = ()
    if command.axis is None:
        order, length, group = codes.layout.order, x.size, _PART
    else:
        axis = command.axis % x.rank
        order = entry_order = (*(each for each in codes.layout.order if each != axis), axis)
        length, group = x.shape[axis], command.group or x.shape[axis]
    fields = (x.size // length, length, group, command.dtype == "int8", command.axis is None)
    ranges = builder.scratch((ceil_div(length, group), 2), REAL)
    x = builder.dense_input(x, REAL, order)
    with (
        builder.dense_output(codes, codes.dtype, order) as dense_codes,
        builder.dense_output(scale, REAL, entry_order) as scales,
        builder.dense_output(offset, offset.dtype, entry_order) as zeros,
    ):
        operands = (dense_codes, scales, zeros, x, ranges)
        builder.launch("dynamic_quantize", REAL, "nnc_dynamic_quantization", fields, *operands)
    return None


# One that returns NotImplemented leaves the call to the lowering that all devices share.
IMPLEMENTATIONS: dict[type[Forward], Implementation] = {
    cmd.dynamic_quantize: _dynamic_quantize,
    cmd.gemm_integer: code_products.integer_product,
    cmd.convolution_integer: code_products.integer_product,
    fusion.fused: code_products.bfloat16_product,
    fusion.quantized_product: code_products.product,
    fusion.quantized_gradient: code_products.gradient,
    fusion.quantized_embedding: code_products.embedding,
    fusion.quantized_pool: code_images.pool,
}

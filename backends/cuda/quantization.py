"""Lowers the commands that read a quantised weight.

A product of a few rows decodes the weight in registers, and a lookup decodes only the rows that it
takes. Anything else decodes the weight into scratch memory first.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from nnc import cmd
from nnc.backends.base import Implementation
from nnc.backends.cuda import gemv
from nnc.backends.cuda.maps import REAL
from nnc.backends.lowering.backend import lower
from nnc.backends.lowering.common.maps import activation_of
from nnc.backends.lowering.matrix import ProductAxes
from nnc.backends.lowering.primitives import Epilogue
from nnc.backends.region import Region
from nnc.commands.framework.base import Forward
from nnc.commands.fusion import (
    QuantizedWeight,
    quantized_embedding,
    quantized_gradient,
    quantized_product,
)
from nnc.commands.quantization import grouped_shape
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.core.shapes import concrete

if TYPE_CHECKING:
    from nnc.backends.cuda.builder import CudaBuilder


class _Weight(NamedTuple):
    how: QuantizedWeight
    codes: Region
    scale: Region
    offset: Region | None

    @property
    def whole(self) -> Layout:
        """The row-major layout of all the decoded numbers."""
        specs: list[Any] = [each and each.layout.spec for each in self[1:]]
        return Layout.dense(concrete(self.how.decoder.infer(*specs).shape), REAL)

    def view_of(self, numbers: Region) -> Region:
        return numbers.viewed(*self.how.view) if self.how.view else numbers

    def decoded(self, builder: CudaBuilder) -> Region:
        numbers = builder.scratch(self.whole.shape, REAL)
        with builder.scope():
            lower(builder, self.how.decoder, *self[1:], numbers)
        return self.view_of(numbers)

    def entries(self) -> list[Region | None]:
        """The scale and the offset, broadcast to one for each number or group."""
        decoder, shape = self.how.decoder, self.whole.shape
        if decoder.group:
            shape = concrete(grouped_shape(shape, decoder.axis, decoder.group))
        return [each and each.broadcast_to(shape) for each in (self.scale, self.offset)]


def _for_gemv(builder: CudaBuilder, weight: _Weight, shape: gemv.Shape) -> gemv.Weight | None:
    """Arranges a whole matrix of codes for the kernel, or returns None if that cannot decode it."""
    decoder, whole = weight.how.decoder, weight.whole
    sides = [(axis.size, axis.strides[gemv.W] // REAL.itemsize) for axis in shape[1:]]
    own = list(zip(whole.shape, whole.strides, strict=True))
    if sides not in (own, own[::-1]) or weight.scale.dtype is DType.FLOAT64:
        return None
    order = (0, 1) if sides == own else (1, 0)
    along_depth = decoder.axis % 2 == order[1]
    scale, offset = (each and each.permute(order) for each in weight.entries())
    has_groups = decoder.group or decoder.bits == 4
    if (has_groups and not along_depth) or (decoder.group or 0) % gemv.GROUP:
        return None
    if not decoder.group and any(each and each.strides[1] for each in (scale, offset)):
        return None
    codes = weight.codes.permute(order)
    if codes.strides[1] != 1:
        codes = builder.converted(codes, codes.dtype, (0, 1))
    depth = shape.depth.size
    return gemv.Weight(decoder.bits, codes, scale, offset, min(decoder.group or depth, depth))


def _emit_gemv(
    builder: CudaBuilder, gemm: cmd.gemm, y: Region, x: Region, weight: _Weight, epilogue: Epilogue
) -> bool:
    w = weight.view_of(Region(weight.codes.buffer, 0, weight.whole))
    axes = ProductAxes(gemm, x, w)
    c, a, epilogue = axes.result(y), axes.left(x), epilogue.viewed(y.shape, axes.result)
    shape = gemv.Shape.of(c, a, axes.right(w), epilogue) if x.size and w.size else None
    if not (shape and not w.offset and (arranged := _for_gemv(builder, weight, shape))):
        return False
    gemv.emit(builder, shape, c, a, arranged, epilogue)
    return True


def _product(builder: CudaBuilder, command: quantized_product, y: Region, **inputs: Any) -> None:
    weight = _Weight(command.weight, inputs["w"], inputs["w_scale"], inputs["w_offset"])
    x, bias, product = inputs["x"], inputs["bias"], command.product
    addends = tuple(filter(None, (inputs["first"], inputs["second"])))
    epilogue = Epilogue(addends, activation_of(command.activation, REAL))
    numbers = builder.like(y, REAL) if command.result else y
    if not (
        isinstance(product, cmd.gemm)
        and _emit_gemv(builder, product, numbers, x, weight, epilogue.plus(bias))
    ):
        lower(builder, product, x, weight.decoded(builder), bias, numbers, epilogue)
    if command.result:
        entries = (each and each.reshape(()) for each in (inputs["y_scale"], inputs["y_offset"]))
        lower(builder, cmd.quantize(dtype=y.dtype.value), numbers, *entries, y)


def _gradient(
    builder: CudaBuilder,
    command: quantized_gradient,
    dy: Region,
    dx: Region,
    dbias: Region | None,
    **inputs: Any,
) -> None:
    w = _Weight(command.weight, *inputs.values()).decoded(builder)
    # Only the shape of the first operand is read, so its gradient stands in for it.
    lower(builder, command.product.backward, dy, dx, w, dx, None, dbias)


def _embedding(
    builder: CudaBuilder, command: quantized_embedding, indices: Region, y: Region, **inputs: Any
) -> None:
    weight = _Weight(command.weight, *inputs.values())
    decoder, whole, select = command.weight.decoder, weight.whole, cmd.index_select()
    splits_rows = (decoder.group or decoder.bits == 4) and decoder.axis % 2 == 0
    if splits_rows or command.weight.view not in (None, (whole, 0)) or not y.size:
        lower(builder, select, weight.decoded(builder), indices, y)
        return
    rows, wide = whole.shape[0], builder.converted(indices, DType.INT64)
    builder.require_range(
        "indices", indices, -rows, rows, kernel=builder.row_check if rows else "require_range"
    )

    def gathered(table: Region | None) -> Region | None:
        if table is None or not table.strides[0]:
            return table and table[0]
        table = table if table.strides[1] else table[:, :1]
        picked = builder.scratch((*indices.shape, table.shape[1]), table.dtype)
        builder.emit_gather(picked, table[0], wide[..., None], rows, table.strides[0])
        return picked

    codes, *entries = map(gathered, (weight.codes, *weight.entries()))
    assert codes is not None
    codes = codes.broadcast_to((*indices.shape, codes.shape[-1]))
    lower(builder, decoder.replace(axis=-1), codes, *entries, y)


IMPLEMENTATIONS: dict[type[Forward], Implementation] = {
    quantized_product: _product,
    quantized_gradient: _gradient,
    quantized_embedding: _embedding,
}

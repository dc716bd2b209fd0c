"""The fused commands that every native backend has: products with epilogues, and masks."""

from __future__ import annotations

import functools

from nnc.backends.lowering.backend import find_lowering
from nnc.backends.lowering.common.images import as_image
from nnc.backends.lowering.common.maps import activation_of
from nnc.backends.lowering.primitives import Depthwise, Epilogue, Expansion, Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.convolution import ConvolutionBase
from nnc.commands.fusion import expanded_depthwise, fused, fused_mask
from nnc.commands.geometry.windows import channels_last
from nnc.core.dtypes import DType
from nnc.core.shapes import concrete

# float32 counts exactly up to here.
_EXACT_COUNT = 2**24


@lowerings.forward(fused)
def _fused(builder: Primitives, command: fused, y: Region, **inputs: Region | None) -> None:
    x, w, bias, *addends = inputs.values()
    activation = activation_of(command.activation, y.dtype)
    epilogue = Epilogue(tuple(filter(None, addends)), activation)
    product = find_lowering(type(command.product))
    assert product is not None
    product(builder, command.product, x, w, bias, y, epilogue)


@lowerings.forward(expanded_depthwise)
def _expanded_depthwise(
    builder: Primitives,
    command: expanded_depthwise,
    x: Region,
    expansion_w: Region,
    expansion_bias: Region | None,
    w: Region,
    bias: Region | None,
    y: Region,
) -> None:
    first, second = command.expansion, command.depthwise
    convolution = second.product
    assert isinstance(convolution, ConvolutionBase)
    image = functools.partial(as_image, convolution)
    shape = concrete(command.expanded(x.layout.spec, expansion_w.layout.spec).shape)
    job = Depthwise(image(y), image(x), image(w)[:, 0], convolution.slides(shape, w.shape))
    filters = image(expansion_w)[:, :, *[0] * (x.rank - 2)]
    expansion = Expansion(filters, expansion_bias, activation_of(first.activation, y.dtype))
    per_channel = bias and bias[None, :, *[None] * (x.rank - 2)]
    epilogue = Epilogue((), activation_of(second.activation, y.dtype)).plus(per_channel)
    if not builder.emit_expanded_depthwise(job, expansion, epilogue):
        order = channels_last(x.rank) if convolution.params["layout"] == "nchw" else None
        expanded = builder.scratch(shape, y.dtype, order)
        _fused(builder, first, expanded, x=x, w=expansion_w, bias=expansion_bias)
        _fused(builder, second, y, x=expanded, w=w, bias=bias)


@lowerings.forward(fused_mask)
def _fused_mask(
    builder: Primitives, command: fused_mask, x: Region, keep: Region | None, y: Region
) -> None:
    if keep:
        builder.map("kept_score", y, [x, keep], command.fill)
        x = y
    if command.offset is None or command.offset >= y.shape[-1] - 1:  # as for a decoder's one query
        builder.copy(y, x)
        return
    rows, columns = y.shape[-2:]
    is_short = rows + columns + abs(command.offset) <= _EXACT_COUNT
    counts = builder.arange(max(rows, columns), DType.FLOAT32 if is_short else DType.FLOAT64)
    inputs = [x, counts[:rows, None], counts[:columns]]
    builder.map("causal_score", y, inputs, command.offset, command.fill)

"""Operators that move elements to computed positions, by a gather or a scatter."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core import dims, shapes
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError, ShapeError
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators.reshaping import reshaped
from nnc.ir.symbols import Symbol


def _along(vector: Symbol, axis: int, like: Symbol) -> Symbol:
    """Views a vector so that it broadcasts along one axis of `like`."""
    return vector[(slice(None), *[None] * (like.ndim - 1 - axis))]


def _positions(op: Op, x: Symbol, axis: int) -> Symbol:
    return _along(op.make(cmd.arange(), (x.shape[axis],), DType.INT64), axis, x)


@operator("ReverseSequence")
def _reverse_sequence(op: Op, x: Symbol, lengths: Symbol) -> Symbol:
    time = op.choice("time_axis", 0, 1)
    batch = op.choice("batch_axis", 1 - time)
    if x.ndim < 2:
        raise ShapeError(f"the input must have a batch axis and a time axis, found {x.spec}")
    rules.require_shape("sequence_lens", lengths.spec, (x.shape[batch],))
    steps = _positions(op, x, time)
    last = op.apply(cmd.sub(), _along(lengths, batch, x), op.constant(1, DType.INT64))
    is_mirrored = op.apply(cmd.less_equal(), steps, last)
    sources = op.apply(cmd.where(), is_mirrored, op.apply(cmd.sub(), last, steps), steps)
    return op.apply(cmd.gather_elements(time), x, sources.expand(x.shape))


@operator("TensorScatter")
def _tensor_scatter(op: Op, cache: Symbol, update: Symbol, starts: Symbol | None = None) -> Symbol:
    if (axis := shapes.axis_of(op.attribute("axis"), cache.ndim)) == 0:
        raise ParameterError("axis must not be the batch axis")
    if update.ndim != cache.ndim:
        raise ShapeError(f"the update {update.spec} must have the rank of the cache {cache.spec}")
    expected = (*cache.shape[:axis], update.shape[axis], *cache.shape[axis + 1 :])
    rules.require_shape("update", update.spec, expected)
    places, capacity = _positions(op, update, axis), op.constant(cache.shape[axis], DType.INT64)
    if starts:
        rules.require_shape("write_indices", starts.spec, cache.shape[:1])
        places = op.apply(cmd.add(), places, _along(starts, 0, update))
    if op.choice("mode", "linear", "circular") == "circular":
        places = op.apply(cmd.mod(), places, capacity)
    else:  # a negative place must fail the scatter's check, and not count from the end
        is_negative = op.apply(cmd.less(), places, op.constant(0, DType.INT64))
        places = op.apply(cmd.where(), is_negative, capacity, places)
    return op.apply(cmd.scatter_elements(axis), cache, places.expand(update.shape), update)


def _grid(op: Op, counts: Sequence[Size], steps: Sequence[Size]) -> Symbol:
    """Returns the vector of `Σ index·step`, over all indices below `counts` in row-major order."""
    total = op.constant([0], DType.INT64)
    for count, step in zip(counts, steps, strict=True):
        offsets = op.make(cmd.arange(0, step), (count,), DType.INT64)
        total = reshaped(op.apply(cmd.add(), total[:, None], offsets), (total.shape[0] * count,))
    return total


@operator("Col2Im")
def _col2im(op: Op, x: Symbol, image_shape: Symbol, block_shape: Symbol) -> Symbol:
    image, block = op.sizes(image_shape, "image_shape"), op.integers(block_shape, "block_shape")
    rank = len(image)
    strides, dilations = (op.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = op.attribute("pads") or [0] * 2 * rank
    if {len(block), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ParameterError(f"block_shape, strides, dilations and pads must describe {rank} axes")
    if min(*block, *strides, *dilations) < 1 or min(pads) < 0:
        raise ParameterError("block_shape, strides and dilations must be above 0, and no pad below")
    padded = [size + sum(pads[axis::rank]) for axis, size in enumerate(image)]
    counts = [
        (padded[a] - (block[a] - 1) * dilations[a] - 1) // strides[a] + 1 for a in range(rank)
    ]
    if x.ndim != 3:
        raise ShapeError(f"the input must be [batch, channels · cells, blocks], found {x.spec}")
    batch, channels = x.shape[0], x.shape[1] // math.prod(block)
    rules.require_shape("input", x.spec, (batch, channels * math.prod(block), dims.product(counts)))

    spacing = [dims.product(padded[axis + 1 :]) for axis in range(rank)] * 2
    steps = [step * space for step, space in zip((*dilations, *strides), spacing, strict=True)]
    places = _grid(op, (*block, *counts), steps)
    terms = reshaped(x, (batch, channels, places.shape[0]))
    zeros = op.constant(0, x.dtype).expand(batch, channels, dims.product(padded))
    y = op.apply(cmd.scatter_elements(2, "add"), zeros, places.expand(terms.shape), terms)
    inside = (slice(before, before + size) for before, size in zip(pads, image, strict=False))
    return reshaped(y, (batch, channels, *padded))[(..., *inside)]

"""Commands that fill a tensor with values that they generate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.parameters import Axis, Extent, NumberOrSize, finite, or_size
from nnc.commands.framework.registry import register
from nnc.core import shapes
from nnc.core.dtypes import EVERY_DTYPE, INDICES, NUMBERS, DType
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, format_shape

__all__ = ["arange", "one_hot", "set"]


@register
class set(Forward):  # noqa: A001
    """Fills every output with `value`, which in a graph may use named dimensions."""

    value: NumberOrSize = 0
    inputs = ""
    outputs = "y..."
    flops_per_element = 0
    accepted_dtypes = EVERY_DTYPE

    def infer(self) -> Specs:
        return ()

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        for y in () if self.names_sizes else known["y"]:
            rules.require_representable(y.dtype, "value", self.value)


@register
class arange(Forward):
    """Fills a vector with `y[i] = start + i·step`. Integer data needs whole numbers."""

    start: Annotated[Any, or_size(finite, floats=True)] = 0
    step: Annotated[Any, or_size(finite, floats=True)] = 1
    inputs = ""
    flops_per_element = 0
    accepted_dtypes = NUMBERS

    def infer(self) -> Specs:
        return [None]

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        y: Spec = known["y"]
        if y.rank != 1:
            raise ShapeError(f"y must be a vector, found shape {format_shape(y.shape)}")
        dtype = rules.common_dtype(self.accepted_dtypes, y=y)
        rules.require_whole(dtype, **({} if self.names_sizes else self.params))


@register
class one_hot(Forward):
    """One-hot encodes `indices` along a new `axis` of size `depth`.

    The output is `values[1]` at each index and `values[0]` elsewhere, or float32 1 and 0 without
    `values`. A negative index counts from the end. An index outside [-depth, depth) marks nothing.
    """

    depth: Extent
    axis: Axis = -1
    inputs = "indices, values?"
    no_gradient = "indices"
    flops_per_element = 0
    accepted_dtypes = EVERY_DTYPE

    def infer(self, indices: Spec, values: Spec | None) -> Spec:
        rules.common_dtype(INDICES, indices=indices)
        rules.require_shape("values", values, (2,))
        axis = shapes.axis_of(self.axis, indices.rank + 1)
        shape = (*indices.shape[:axis], self.depth, *indices.shape[axis:])
        return Spec(shape, values.dtype if values else DType.FLOAT32)

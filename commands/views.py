"""Copies through strided views. Autodiff uses these for the gradients of slices and other views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, TypeAlias

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import integer, list_of, or_size
from nnc.commands.framework.registry import register
from nnc.core import dims, shapes
from nnc.core.dims import Dim
from nnc.core.dtypes import EVERY_DTYPE, DType
from nnc.core.errors import OperandError, ParameterError
from nnc.core.layout import Layout
from nnc.core.shapes import Spec, format_shape

__all__ = ["strided_copy", "strided_sum"]


_sizes = list_of(or_size(integer))
Sizes: TypeAlias = Annotated[Sequence[int | Dim], _sizes]


@register
class strided_copy(Forward):
    """A copy of `x.view(shape, offset, strides)`, over the elements of `x` in row-major order.

    The backward adds each gradient to the element it came from, so the view may overlap itself.
    In a graph, the parameters may use named dimensions.
    """

    shape: Sizes
    strides: Sizes
    offset: Annotated[int | Dim, or_size(integer)] = 0
    backward_reads = "dy"
    flops_per_element = 0
    accepted_dtypes = EVERY_DTYPE

    def check_parameters(self) -> None:
        shapes.checked(tuple(self.shape))
        if len(self.strides) != len(self.shape):
            message = (
                f"strides {format_shape(self.strides)} do "
                f"not match shape {format_shape(self.shape)}"
            )
            raise ParameterError(message, "strides")

    def window(self, dtype: DType) -> tuple[Layout, int]:
        """Returns the view's layout and offset in a row-major `x`."""
        return Layout.dense((), dtype).view(self.shape, self.offset, self.strides)

    def infer(self, x: Spec) -> Spec:
        count = dims.product(x.shape)
        if isinstance(count, int) and not self.names_sizes and 0 not in self.shape:
            layout, start = self.window(x.dtype)
            layout.require_within(start, count)
        return Spec(tuple(self.shape), x.dtype)


@register
class strided_sum(Forward):
    """Adds each `x` to zeros of `shape`, through a view with that term's `offsets` and `strides`.

    This computes the backward of several `strided_copy` of one tensor in a single pass over it.
    """

    shape: Sizes
    strides: Annotated[Sequence[Sizes], list_of(_sizes)]
    offsets: Sizes
    inputs = "x..."

    def check_parameters(self) -> None:
        shapes.checked(tuple(self.shape))
        if len(self.strides) != len(self.offsets):
            raise ParameterError("strides and offsets must be equally long", "offsets")

    def copies(self, term_shapes: Sequence[shapes.Shape]) -> list[strided_copy]:
        """Returns, for each term, the `strided_copy` whose backward would add it."""
        return list(map(strided_copy, term_shapes, self.strides, self.offsets))

    def infer(self, x: list[Spec]) -> Spec:
        if len(x) != len(self.offsets):
            raise OperandError(
                f"expected one x for each of {len(self.offsets)} offsets, found {len(x)}"
            )
        y = Spec(tuple(self.shape), rules.common_dtype(**{f"x[{i}]": s for i, s in enumerate(x)}))
        for copy in self.copies([term.shape for term in x]):
            copy.infer(y)
        return y

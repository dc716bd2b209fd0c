"""The command that gives slices and strided views of symbols their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, TypeAlias

from nnc.commands.base import Forward
from nnc.commands.parameters import integer, list_of, or_size
from nnc.commands.registry import register
from nnc.core import dims, shapes
from nnc.core.dims import Dim
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError
from nnc.core.layout import Layout
from nnc.core.shapes import Spec, spell

__all__ = ["strided_copy"]


Sizes: TypeAlias = Annotated[Sequence[int | Dim], list_of(or_size(integer))]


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

    def check_parameters(self) -> None:
        shapes.checked(tuple(self.shape))
        if len(self.strides) != len(self.shape):
            message = f"strides {spell(self.strides)} do not match shape {spell(self.shape)}"
            raise ParameterError(message, "strides")

    def window(self, dtype: DType) -> tuple[Layout, int]:
        """The view's layout and offset in a row-major `x`."""
        return Layout.dense((), dtype).view(self.shape, self.offset, self.strides)

    def infer(self, x: Spec) -> Spec:
        count = dims.product(x.shape)
        if isinstance(count, int) and not self.names_sizes and 0 not in self.shape:
            layout, start = self.window(x.dtype)
            layout.require_within(start, count)
        return Spec(tuple(self.shape), x.dtype)

"""The command that gives slices and strided views of symbols their gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Self, TypeAlias

from nnc.commands.base import Forward
from nnc.commands.parameters import Expected, integer
from nnc.commands.registry import register
from nnc.core import dims, shapes
from nnc.core.dims import Dim, Size
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError, ShapeError
from nnc.core.layout import Layout
from nnc.core.shapes import Spec, spell

__all__ = ["strided_copy"]


def _size(value: object) -> Size:
    try:
        return shapes.as_size(value) if isinstance(value, str | Dim) else integer(value)
    except ShapeError:
        raise Expected("a whole number, or arithmetic on named dimensions") from None


def _sizes(value: object) -> tuple[Size, ...]:
    return tuple(map(_size, shapes.listed(value)))


Sizes: TypeAlias = Annotated[Sequence[Size], _sizes]


@register
class strided_copy(Forward):
    """A copy of `x.view(shape, offset, strides)`, over the elements of `x` in row-major order.

    The backward adds each gradient to the element it came from, so the view may overlap itself.
    In a graph, the parameters may use named dimensions.
    """

    shape: Sizes
    strides: Sizes
    offset: Annotated[Size, _size] = 0
    backward_reads = "dy"
    flops_per_element = 0

    def check_parameters(self) -> None:
        shapes.checked(tuple(self.shape))
        if len(self.strides) != len(self.shape):
            message = f"strides {spell(self.strides)} do not match shape {spell(self.shape)}"
            raise ParameterError(message, "strides")

    @property
    def names_sizes(self) -> bool:
        return any(isinstance(size, Dim) for size in (*self.shape, *self.strides, self.offset))

    def sized(self, sizes: Mapping[str, Size]) -> Self:
        """This command with its named dimensions replaced."""
        return self.replace(
            shape=[dims.evaluate(size, sizes) for size in self.shape],
            strides=[dims.evaluate(stride, sizes) for stride in self.strides],
            offset=dims.evaluate(self.offset, sizes),
        )

    def window(self, dtype: DType) -> tuple[Layout, int]:
        """The view's layout and offset in a row-major `x`."""
        return Layout.dense((), dtype).view(self.shape, self.offset, self.strides)

    def infer(self, x: Spec) -> Spec:
        count = dims.product(x.shape)
        if isinstance(count, int) and not self.names_sizes and 0 not in self.shape:
            layout, start = self.window(x.dtype)
            layout.require_within(start, count)
        return Spec(tuple(self.shape), x.dtype)

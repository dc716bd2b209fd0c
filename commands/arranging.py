"""Commands that join, repeat, reorder or number elements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, ShapeKeeping, Specs
from nnc.commands.framework.parameters import (
    Axis,
    Extent,
    Flag,
    finite,
    integer,
    list_of,
    margin,
    one_or_list,
    or_size,
)
from nnc.commands.framework.registry import register
from nnc.core import dims, shapes
from nnc.core.dtypes import EVERY_DTYPE, INDICES, NUMBERS, DType
from nnc.core.errors import ParameterError, ShapeError
from nnc.core.shapes import Spec, spell

__all__ = ["arange", "concat", "flip", "one_hot", "tile", "trilu"]


class Arrangement(Forward):
    flops_per_element = 0


@register
class concat(Arrangement):
    """Joins one or more tensors along `axis`. They agree on every other axis."""

    axis: Axis = 0
    inputs = "x..."
    backward_reads = "dy, x..."

    def infer(self, x: list[Spec]) -> Spec:
        dtype = rules.common_dtype(EVERY_DTYPE, **{f"x[{i}]": part for i, part in enumerate(x)})
        axis, shape = shapes.axis_of(self.axis, x[0].rank), x[0].shape
        for index, part in enumerate(x[1:], 1):
            across = shapes.with_size(shape, axis, part.shape[axis]) if part.rank > axis else shape
            if shapes.differ(part.shape, across):
                raise ShapeError(
                    f"x[{index}] must match x[0] {spell(x[0].shape)} but on axis {axis}, "
                    f"found {spell(part.shape)}"
                )
            shape = tuple(map(dims.simplest, zip(shape, part.shape, strict=True)))
        return Spec(shapes.with_size(shape, axis, sum(part.shape[axis] for part in x)), dtype)


@register
class tile(Arrangement):
    """`x` laid end to end along each axis, as often as `repeats` says for that axis."""

    repeats: Annotated[Sequence[Any], list_of(or_size(margin))]
    backward_reads = "dy"

    def infer(self, x: Spec) -> Spec:
        if len(self.repeats) != x.rank:
            message = f"repeats must have a count for each of {x.rank} axes"
            raise ParameterError(f"{message}, found {len(self.repeats)}", "repeats")
        pairs = zip(x.shape, self.repeats, strict=True)
        return Spec(tuple(size * count for size, count in pairs), x.dtype)


@register
class flip(Arrangement, ShapeKeeping):
    """A copy that runs backwards along one axis, or a list of them."""

    axis: Annotated[int | Sequence[int], one_or_list(integer)]
    backward_reads = "dy"

    def axes(self, rank: int) -> tuple[int, ...]:
        return shapes.axes_of(shapes.listed(self.axis), rank)

    def infer(self, x: Spec) -> Spec:
        self.axes(x.rank)
        return x


@register
class trilu(Arrangement, ShapeKeeping):
    """Each matrix in the last two axes, with zeros below its diagonal `k`, or else above it.

    Diagonal `k` has the elements whose column less their row is `k`.
    """

    upper: Flag = True
    k: Annotated[Any, or_size(integer)] = 0
    backward_reads = "dy"
    in_place = "y=x, dx=dy"

    def infer(self, x: Spec) -> Spec:
        if x.rank < 2:
            raise ShapeError(f"x must have at least 2 axes, found shape {spell(x.shape)}")
        return x


@register
class arange(Arrangement):
    """Fills a vector with `y[i] = start + i·step`. Integer data needs whole numbers."""

    start: Annotated[Any, or_size(finite, floats=True)] = 0
    step: Annotated[Any, or_size(finite, floats=True)] = 1
    inputs = ""

    def infer(self) -> Specs:
        return [None]

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        y: Spec = known["y"]
        if y.rank != 1:
            raise ShapeError(f"y must be a vector, found shape {spell(y.shape)}")
        dtype = rules.common_dtype(NUMBERS, y=y)
        rules.require_whole(dtype, **({} if self.names_sizes else self.params))


@register
class one_hot(Arrangement):
    """Along a new `axis` of size `depth`, `values[1]` at each index and `values[0]` elsewhere.

    Without `values`, those are 1 and 0 in float32. A negative index counts from the end, and one
    outside [-depth, depth) marks nothing.
    """

    depth: Extent
    axis: Axis = -1
    inputs = "indices, values?"
    no_gradient = "indices"

    def infer(self, indices: Spec, values: Spec | None) -> Spec:
        rules.common_dtype(INDICES, indices=indices)
        rules.require_shape("values", values, (2,))
        axis = shapes.axis_of(self.axis, indices.rank + 1)
        shape = (*indices.shape[:axis], self.depth, *indices.shape[axis:])
        return Spec(shape, values.dtype if values else DType.FLOAT32)

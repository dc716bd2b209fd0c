"""Data movement: commands that permute, pad, join, repeat or mask elements, with no arithmetic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeAlias

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, ShapeKeeping, Specs
from nnc.commands.framework.parameters import (
    Axis,
    Flag,
    MarginPairs,
    Number,
    integer,
    list_of,
    margin,
    one_of,
    one_or_list,
    or_size,
)
from nnc.commands.framework.registry import register
from nnc.core import dims, shapes
from nnc.core.dtypes import EVERY_DTYPE
from nnc.core.errors import ParameterError, ShapeError
from nnc.core.shapes import Spec, format_shape

__all__ = [
    "concat",
    "detach",
    "flip",
    "format_transform",
    "noop",
    "pad",
    "permute",
    "tile",
    "transpose",
    "trilu",
]


Format: TypeAlias = Annotated[str, one_of("nchw", "nhwc", "chwn")]


class Rearrangement(Forward):
    """A copy with its axes in another order."""

    flops_per_element = 0
    backward_reads = "dy"
    accepted_dtypes = EVERY_DTYPE

    def order(self, rank: int) -> tuple[int, ...]:
        """Returns, for each axis of `y`, the axis of `x` that it comes from."""
        raise NotImplementedError

    def infer(self, x: Spec) -> Spec:
        return Spec(tuple(x.shape[axis] for axis in self.order(x.rank)), x.dtype)

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        dy: Spec = known["dy"]
        axes = self.order(dy.rank)
        return Spec(tuple(dy.shape[axes.index(axis)] for axis in range(dy.rank)), dy.dtype)


@register
class transpose(Rearrangement):
    """A copy with two axes swapped."""

    axis_a: Axis = -2
    axis_b: Axis = -1

    def order(self, rank: int) -> tuple[int, ...]:
        a, b = shapes.axis_of(self.axis_a, rank), shapes.axis_of(self.axis_b, rank)
        return tuple({a: b, b: a}.get(axis, axis) for axis in range(rank))

    axes = order  # the released name; `permute` has a parameter called `axes`


@register
class permute(Rearrangement):
    """A copy with permuted axes: axis `i` of `y` is axis `axes[i]` of `x`."""

    axes: Annotated[Sequence[int], list_of(integer)]

    def order(self, rank: int) -> tuple[int, ...]:
        order = shapes.axes_of(self.axes, rank)
        if len(order) != rank:
            raise ShapeError(
                f"axes must list all {rank} axes, found {shapes.format_shape(self.axes)}"
            )
        return order


@register
class format_transform(Rearrangement):
    """A copy of an image with 1 to 3 spatial axes in another layout. "chwn" is [C, *spatial, N]."""

    source: Format = "nchw"
    target: Format = "nhwc"

    def order(self, rank: int) -> tuple[int, ...]:
        if not 3 <= rank <= 5:
            raise ShapeError(f"an image must have rank 3 to 5, found rank {rank}")
        source, target = (
            name.replace("hw", "dhw"[: rank - 2]) for name in (self.source, self.target)
        )
        return tuple(map(source.index, target))

    axes = order  # as for `transpose`


@register
class pad(Forward):
    """Adds `[before, after]` elements to each axis.

    The new elements hold `value` ("constant"), repeat the edge ("replicate"), mirror `x` about the
    edge ("reflect"), or continue from the other end ("wrap"). The backward adds the gradient of
    each copy to the element that it copies.
    """

    padding: MarginPairs
    mode: Annotated[str, one_of("constant", "replicate", "reflect", "wrap")] = "constant"
    value: Number = 0
    backward_reads = "dy"
    flops_per_element = 0
    accepted_dtypes = EVERY_DTYPE

    def infer(self, x: Spec) -> Spec:
        y = self._grown(x, 1)
        if self.mode == "constant":
            rules.require_representable(x.dtype, "value", self.value)
            return y
        for axis, (size, reach) in enumerate(zip(x.shape, map(max, self.padding), strict=True)):
            needed = 1 + reach if self.mode == "reflect" else 1
            if reach and size < needed:
                raise ShapeError(
                    f"axis {axis} of x must have a size of at least {needed} "
                    f"to {self.mode} by {reach}, found {size}"
                )
        return y

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        return self._grown(known["dy"], -1)

    def _grown(self, spec: Spec, sign: int) -> Spec:
        if len(self.padding) != spec.rank:
            raise ParameterError(
                f"padding must have a pair for each of {spec.rank} axes, found {len(self.padding)}",
                "padding",
            )
        sizes = zip(spec.shape, self.padding, strict=True)
        return Spec(tuple(size + sign * sum(sides) for size, sides in sizes), spec.dtype)


@register
class concat(Forward):
    """Joins one or more tensors along `axis`. They agree on every other axis."""

    axis: Axis = 0
    inputs = "x..."
    backward_reads = "dy, x..."
    flops_per_element = 0
    accepted_dtypes = EVERY_DTYPE

    def infer(self, x: list[Spec]) -> Spec:
        dtype = rules.common_dtype(
            self.accepted_dtypes, **{f"x[{i}]": part for i, part in enumerate(x)}
        )
        axis, shape = shapes.axis_of(self.axis, x[0].rank), x[0].shape
        for index, part in enumerate(x[1:], 1):
            across = shapes.with_size(shape, axis, part.shape[axis]) if part.rank > axis else shape
            if shapes.differ(part.shape, across):
                raise ShapeError(
                    f"x[{index}] must match x[0] {format_shape(x[0].shape)} but on axis {axis}, "
                    f"found {format_shape(part.shape)}"
                )
            shape = tuple(map(dims.simplest, zip(shape, part.shape, strict=True)))
        return Spec(shapes.with_size(shape, axis, sum(part.shape[axis] for part in x)), dtype)


@register
class tile(Forward):
    """Repeats `x` along each axis, as many times as `repeats` says for that axis."""

    repeats: Annotated[Sequence[Any], list_of(or_size(margin))]
    backward_reads = "dy"
    flops_per_element = 0
    accepted_dtypes = EVERY_DTYPE

    def infer(self, x: Spec) -> Spec:
        if len(self.repeats) != x.rank:
            message = f"repeats must have a count for each of {x.rank} axes"
            raise ParameterError(f"{message}, found {len(self.repeats)}", "repeats")
        pairs = zip(x.shape, self.repeats, strict=True)
        return Spec(tuple(size * count for size, count in pairs), x.dtype)


@register
class flip(ShapeKeeping):
    """Reverses the order of the elements along `axis`, which may be a list."""

    axis: Annotated[int | Sequence[int], one_or_list(integer)]
    backward_reads = "dy"
    flops_per_element = 0
    accepted_dtypes = EVERY_DTYPE

    def axes(self, rank: int) -> tuple[int, ...]:
        return shapes.axes_of(shapes.listed(self.axis), rank)

    def infer(self, x: Spec) -> Spec:
        self.axes(x.rank)
        return x


@register
class trilu(ShapeKeeping):
    """Keeps the upper or lower triangle of each matrix in the last two axes, and zeroes the rest.

    The triangle includes diagonal `k`, which has the elements where `column - row = k`.
    """

    upper: Flag = True
    k: Annotated[Any, or_size(integer)] = 0
    backward_reads = "dy"
    in_place = "y=x, dx=dy"
    flops_per_element = 0
    accepted_dtypes = EVERY_DTYPE

    def infer(self, x: Spec) -> Spec:
        if x.rank < 2:
            raise ShapeError(f"x must have at least 2 axes, found shape {format_shape(x.shape)}")
        return x


@register
class detach(Forward):
    """`y = x`, through which no gradient flows. An optimised plan makes no copy for it."""

    no_gradient = "x, y"
    in_place = "y=x"
    flops_per_element = 0
    accepted_dtypes = EVERY_DTYPE

    def is_identity(self, x: Spec) -> bool:
        return True

    def infer(self, x: Spec) -> Spec:
        return x


@register
class noop(Forward):
    """Does nothing."""

    inputs = ""
    outputs = ""
    accepted_dtypes = EVERY_DTYPE

    def infer(self) -> Specs:
        return ()

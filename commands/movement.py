"""Commands that move or make data without arithmetic on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeAlias

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.parameters import (
    Axis,
    MarginPairs,
    Number,
    NumberOrSize,
    OptionalDType,
    integer,
    list_of,
    one_of,
)
from nnc.commands.framework.registry import register
from nnc.core import shapes
from nnc.core.dtypes import FLOATS, INDICES, as_dtype
from nnc.core.errors import DTypeError, ParameterError, ShapeError
from nnc.core.shapes import Spec

__all__ = [
    "datatype_conversion",
    "format_transform",
    "index_select",
    "noop",
    "pad",
    "permute",
    "set",
    "transpose",
]

Format: TypeAlias = Annotated[str, one_of("nchw", "nhwc", "chwn")]


@register
class index_select(Forward):
    """`numpy.take`: the shape of `indices` replaces `axis`.

    An integer index lies in [-n, n). A float index lies in [0, n) and blends the two rows around
    it. The backward adds up the gradients of repeated indices.
    """

    axis: Axis = 0
    inputs = "x, indices"
    backward_reads = "dy, indices"
    no_gradient = "indices"
    checks_values = True
    flops_per_element = 0

    def count_bytes(self, known: Mapping[str, Any]) -> int:
        """The forward reads only the rows that it takes."""
        return super().count_bytes({**known, "x": known["y"]})

    def infer(self, x: Spec, indices: Spec) -> Spec:
        if rules.common_dtype(INDICES + FLOATS, indices=indices).is_float and not x.dtype.is_float:
            raise DTypeError(f"x must be a float to be blended by float indices, found {x.dtype}")
        axis = shapes.axis_of(self.axis, x.rank)
        return Spec((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


class Rearrangement(Forward):
    """A copy with its axes in another order."""

    flops_per_element = 0
    backward_reads = "dy"

    def order(self, rank: int) -> tuple[int, ...]:
        """The axis of `x` that each axis of `y` is."""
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

    axes = order  # its released name, which `permute` needs for a parameter


@register
class permute(Rearrangement):
    """A copy whose axes are those of `x` that `axes` lists."""

    axes: Annotated[Sequence[int], list_of(integer)]

    def order(self, rank: int) -> tuple[int, ...]:
        order = shapes.axes_of(self.axes, rank)
        if len(order) != rank:
            raise ShapeError(f"axes must list all {rank} axes, found {shapes.spell(self.axes)}")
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

    They hold `value`, repeat the edge ("replicate"), mirror `x` about the edge ("reflect"), or
    continue from its other end ("wrap"). Copies send their gradient back to their source.
    """

    padding: MarginPairs
    mode: Annotated[str, one_of("constant", "replicate", "reflect", "wrap")] = "constant"
    value: Number = 0
    backward_reads = "dy"
    flops_per_element = 0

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
class datatype_conversion(Forward):
    """Converts to the dtype of `y`, which `dtype` names if that output is to be inferred.

    Floats are rounded once, to nearest and ties to even. Integers take a float's whole part, and
    bool is `x ≠ 0`.
    """

    dtype: OptionalDType = None
    backward_reads = "dy"
    flops_per_element = 0

    def infer(self, x: Spec) -> Specs:
        return [None if self.dtype is None else Spec(x.shape, as_dtype(self.dtype))]

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        rules.require_shape("y", known["y"], known["x"].shape)


@register
class noop(Forward):
    """Does nothing."""

    inputs = ""
    outputs = ""

    def infer(self) -> Specs:
        return ()


@register
class set(Forward):  # noqa: A001
    """Fills every output with `value`, which in a graph may use named dimensions."""

    value: NumberOrSize = 0
    inputs = ""
    outputs = "y..."
    flops_per_element = 0

    def infer(self) -> Specs:
        return ()

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        for y in () if self.names_sizes else known["y"]:
            rules.require_representable(y.dtype, "value", self.value)

"""Gathers and scatters: commands that read or write the positions that a tensor of indices names.

An index lies in [-n, n), and a negative one counts from the end. Any other is an error.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import Axis, margin, one_of
from nnc.commands.framework.registry import register
from nnc.core import shapes
from nnc.core.dtypes import EVERY_DTYPE, FLOATS, INDICES
from nnc.core.errors import DTypeError, ShapeError
from nnc.core.shapes import Shape, Spec, format_shape

__all__ = ["gather_elements", "gather_nd", "index_select", "scatter_elements", "scatter_nd"]


Update: TypeAlias = Annotated[str, one_of("none", "add", "mul", "min", "max")]


class Indexed(Forward):
    no_gradient = "indices"
    checks_values = True
    accepted_dtypes = EVERY_DTYPE

    def picked_shape(self, x: Shape, indices: Shape) -> Shape:
        raise NotImplementedError

    def picked(self, x: Spec, indices: Spec) -> Spec:
        """Returns the spec of the elements that `indices` selects from `x`."""
        rules.common_dtype(INDICES, indices=indices)
        return Spec(self.picked_shape(x.shape, indices.shape), x.dtype)


class ByElements(Indexed):
    """Each index selects one element along `axis`."""

    axis: Axis = 0

    def picked_shape(self, x: Shape, indices: Shape) -> Shape:
        axis = shapes.axis_of(self.axis, len(x))
        if len(indices) != len(x) or any(indices[a] > x[a] for a in range(len(x)) if a != axis):
            raise ShapeError(
                f"indices must fit within x {format_shape(x)} but on axis {axis}, "
                f"found {format_shape(indices)}"
            )
        return indices


class ByTuples(Indexed):
    """Each tuple of indices selects an element or a slice."""

    def picked_shape(self, x: Shape, indices: Shape) -> Shape:
        batch = self.params.get("batch_dims", 0)
        if batch >= min(len(x), len(indices)) or shapes.differ(indices[:batch], x[:batch]):
            raise ShapeError(
                f"x {format_shape(x)} and indices "
                f"{format_shape(indices)} must share {batch} batch axes, "
                "and each have another"
            )
        if not isinstance(depth := indices[-1], int) or batch + depth > len(x):
            raise ShapeError(
                f"the last axis of indices must have a fixed size of at most {len(x) - batch}, "
                f"found {depth}"
            )
        return (*indices[:-1], *x[batch + depth :])


class Gather(Indexed):
    inputs = "x, indices"
    backward_reads = "dy, indices"
    flops_per_element = 0

    def infer(self, x: Spec, indices: Spec) -> Spec:
        return self.picked(x, indices)

    def count_bytes(self, known: Mapping[str, Any]) -> int:
        """Counts only the elements of `x` that the forward gathers."""
        return super().count_bytes({**known, "x": known["y"]})


class Scatter(Indexed):
    inputs = "x, indices, updates"
    in_place = "y=x"
    backward_reads = "dy, x, indices, updates"

    def infer(self, x: Spec, indices: Spec, updates: Spec) -> Spec:
        rules.require_spec("updates", updates, self.picked(x, indices))
        return x

    def ignored_by_backward(self) -> tuple[str, ...]:
        return ("x", "updates") if self.params["reduction"] in ("none", "add") else ()

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        dy: Spec = known["dy"]
        return dy if slot == "x" else self.picked(dy, known["indices"])


@register
class index_select(Gather):
    """Selects slices along `axis`, as `numpy.take` does: the shape of `indices` replaces that axis.

    An integer index lies in [-n, n). A float index lies in [0, n), and interpolates linearly
    between the two nearest slices. The backward adds up the gradients of repeated indices.
    """

    axis: Axis = 0

    def picked(self, x: Spec, indices: Spec) -> Spec:
        if rules.common_dtype(INDICES + FLOATS, indices=indices).is_float and not x.dtype.is_float:
            raise DTypeError(f"x must be a float to be blended by float indices, found {x.dtype}")
        axis = shapes.axis_of(self.axis, x.rank)
        return Spec((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


@register
class gather_elements(ByElements, Gather):
    """`y[i, j] = x[indices[i, j], j]` for axis 0, and so on. `indices` has the rank of `x`.

    The backward adds up the gradients of repeated indices.
    """


@register
class gather_nd(ByTuples, Gather):
    """Each tuple along the last axis of `indices` picks an element or a slice of `x`.

    `x` and `indices` share their first `batch_dims` axes, and the tuples index the axes that
    follow. The backward adds up the gradients of repeated tuples.
    """

    batch_dims: Annotated[int, margin] = 0


@register
class scatter_elements(ByElements, Scatter):
    """Copies `x`, and writes `updates` at the positions that `gather_elements` would read.

    `reduction` combines each update with the value that is there: "add", "mul", "min" or "max".
    With "none", the last update to a position wins. Tied extremes share the gradient equally.
    """

    reduction: Update = "none"


@register
class scatter_nd(ByTuples, Scatter):
    """Like `scatter_elements`, but writes at the positions that `gather_nd` would read."""

    reduction: Update = "none"

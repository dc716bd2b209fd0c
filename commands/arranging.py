"""Commands that join, repeat, reorder or number elements."""

from __future__ import annotations

from nnc.commands import rules
from nnc.commands.base import Forward
from nnc.commands.parameters import Axis
from nnc.commands.registry import register
from nnc.core import shapes
from nnc.core.dtypes import EVERY_DTYPE
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, spell

__all__ = ["concat"]


@register
class concat(Forward):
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
            pairs = zip(shape, part.shape, strict=True)
            shape = tuple(size if isinstance(size, int) else known for known, size in pairs)
        return Spec(shapes.with_size(shape, axis, sum(part.shape[axis] for part in x)), dtype)

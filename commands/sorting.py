"""Sorting, and selection by rank."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.parameters import Axis, Extent, Flag
from nnc.commands.framework.registry import register
from nnc.core import shapes
from nnc.core.dtypes import EVERY_DTYPE, DType
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, format_shape

if TYPE_CHECKING:
    from nnc.core.operands import Operand, R

__all__ = ["top_k"]


@register
class top_k(Forward):
    """The `k` largest or smallest values along `axis`, sorted, and their int64 `indices`.

    NaN counts as the largest value. At a tie, the lower index comes first.
    """

    k: Extent
    axis: Axis = -1
    largest: Flag = True
    outputs = "y, indices"
    backward_reads = "dy, indices"
    no_gradient = "indices"
    accepted_dtypes = EVERY_DTYPE

    if TYPE_CHECKING:

        def __call__(self, *inputs: Operand[R] | None, **options: Any) -> tuple[R, R]: ...  # type: ignore[override]

    def infer(self, x: Spec) -> Specs:
        dtype, axis = (
            rules.common_dtype(self.accepted_dtypes, x=x),
            shapes.axis_of(self.axis, x.rank),
        )
        if self.k > x.shape[axis]:
            raise ShapeError(
                f"x {format_shape(x.shape)} has fewer than {self.k} values on axis {axis}"
            )
        shape = shapes.with_size(x.shape, axis, self.k)
        return Spec(shape, dtype), Spec(shape, DType.INT64)

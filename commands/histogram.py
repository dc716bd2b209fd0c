"""Histograms."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.parameters import Count, Finite, finite, one_of, optional
from nnc.commands.framework.registry import register
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import OperandError, ParameterError, ShapeError
from nnc.core.shapes import Spec, format_shape

__all__ = ["histogram"]

Bound: TypeAlias = Annotated[float | None, optional(finite)]


@register
class histogram(Forward):
    """Counts the elements of `x` in int64 cells. The last cell counts NaN.

    Mode "even" divides [min, max] into `bins` equal bins, and mode "edges" divides at the
    increasing `edges`. Their cells are, in order: values below the range, each bin, and values
    above the range. A bin is [low, high), but the last one includes its upper edge.

    Mode "log" has a middle cell for `abs(x) ≤ min`. On each side of it, the bins grow by a factor
    of `rate` until they reach `max`, and the outermost cell takes everything beyond.

    The optional output `stats` is [min, max, Σx, Σx²].
    """

    mode: Annotated[str, one_of("even", "edges", "log")] = "even"
    bins: Count = 100
    min: Bound = None
    max: Bound = None
    rate: Finite = 1.1
    inputs = "x, edges?"
    outputs = "counts, stats?"
    checks_values = True

    @property
    def bounds(self) -> tuple[float, float]:
        return float(self.min or 0), float(self.max or 0)

    def check_parameters(self) -> None:
        (low, high), found = self.bounds, f"found min={self.min} and max={self.max}"
        if self.mode != "edges" and (None in (self.min, self.max) or not 0 < high - low < math.inf):
            raise ParameterError(f"mode {self.mode!r} needs a finite range min < max, {found}")
        if self.mode == "log" and not (low > 0 and high / low < math.inf):
            raise ParameterError(f"mode 'log' needs 0 < min and a finite max/min, {found}", "min")
        if self.mode == "log" and self.rate <= 1:
            raise ParameterError(f"rate must be above 1, found {self.rate}", "rate")

    def infer(self, x: Spec, edges: Spec | None) -> Specs:
        dtype = rules.common_dtype(x=x, edges=edges)
        return Spec((self._cells(edges),), DType.INT64), Spec((4,), dtype)

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        if known["stats"] and 0 in known["x"].shape:
            raise ShapeError(
                f"x {format_shape(known['x'].shape)} is empty, so stats has no extremes"
            )

    def _cells(self, edges: Spec | None) -> Size:
        if (edges is None) == (self.mode == "edges"):
            need = "required" if edges is None else "not used"
            raise OperandError(f"operand edges is {need} in mode {self.mode!r}")
        if edges is not None:
            if edges.rank != 1 or edges.shape[0] < 2:
                raise ShapeError(
                    f"edges must list 2 or more, found shape {format_shape(edges.shape)}"
                )
            return edges.shape[0] + 2
        if self.mode == "even":
            return self.bins + 3
        low, high = self.bounds
        return 2 * math.ceil(math.log(high / low) / math.log(self.rate)) + 2

"""The commands with which the ranks of a data-parallel trainer take one step together."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.parameters import Flag, integer, optional
from nnc.core.dtypes import DType
from nnc.core.shapes import Spec


class pooled(Forward):
    """Turns `x`, a sum or mean over this rank's samples, into that over all ranks' samples.

    A mean is weighted by how many elements `terms` has, apart from those equal to `ignored`.
    `share` is the factor that `x` got.
    """

    averages: Flag
    ignored: Annotated[int | None, optional(integer)] = None
    inputs = "x, terms?"
    outputs = "y, share"
    backward_reads = "dy, share"
    no_gradient = "terms, share"

    def infer(self, x: Spec, terms: Spec | None) -> Specs:
        return x, Spec((), DType.FLOAT64)

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        dy: Spec = known["dy"]
        return dy if slot == "x" else None


class Milestone(Forward):
    """Tells the other ranks how far a step has come. Passing `controls` on keeps these in order."""

    inputs = "controls, x"
    outputs = "new_controls"

    def infer(self, controls: Spec, x: Spec) -> Spec:
        return controls


class contributed(Milestone):
    """`x`, the step's slot at `position`, is ready to be summed over the ranks in place."""

    position: Annotated[int, integer]


class collected(Milestone):
    """Waits until the slots hold their sums. `x` is the loss, which all ranks must compute."""

"""The commands that the compiler adds to a training step to share it among MPI ranks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.parameters import Flag, integer, optional
from nnc.core.dtypes import DType
from nnc.core.shapes import Spec


class pooled(Forward):
    """Extends `x`, a sum or mean over this rank's samples, to the samples of all ranks.

    A mean is weighted by the number of elements in `terms` that differ from `ignored`. The output
    `share` is the weight that this rank's `x` got.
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
    """A synchronisation point of the ranks in a training step.

    Each takes `controls` and returns a copy. That dependency keeps these commands in order.
    """

    inputs = "controls, x"
    outputs = "new_controls"

    def infer(self, controls: Spec, x: Spec) -> Spec:
        return controls


class contributed(Milestone):
    """Marks `x`, the step's slot at `position`, as ready for an in-place all-reduce."""

    position: Annotated[int, integer]


class collected(Milestone):
    """Waits for those all-reduces to finish. `x` is the loss, which all ranks must compute."""

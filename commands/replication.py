"""The commands with which the ranks of a data-parallel trainer take one step together."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from nnc.commands.base import Forward, Specs
from nnc.commands.parameters import Flag, integer, optional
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


class contributed(Forward):
    """Writes `weight·x` to the step's slot at `position`, which is then summed over the ranks."""

    position: Annotated[int, integer]
    inputs = "x, weight"

    def infer(self, x: Spec, weight: Spec) -> Spec:
        return Spec(x.shape, summing_dtype(x.dtype))


class collected(Forward):
    """Passes `controls` on once every rank has made all of `after`, and the slots hold sums."""

    inputs = "controls, after..."
    outputs = "new_controls"

    def infer(self, controls: Spec, after: list[Spec]) -> Spec:
        return controls


def summing_dtype(dtype: DType) -> DType:
    """MPI's sums overflow in float16, and are wrong in bfloat16."""
    return DType.FLOAT64 if dtype is DType.FLOAT64 else DType.FLOAT32

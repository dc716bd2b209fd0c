"""Transfers and collectives.

Their operands may lie on several devices, and in several MPI ranks.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.parameters import margin
from nnc.commands.framework.registry import register
from nnc.core.dtypes import EVERY_DTYPE
from nnc.core.shapes import Spec

if TYPE_CHECKING:
    from nnc.core.operands import Operand, R

__all__ = ["comm_allreduce", "comm_broadcast", "comm_reduce", "data_transfer"]

Rank: TypeAlias = Annotated[int, margin]


class Communication(Forward):
    """A command whose operands `cmd_exec` allows to lie on different devices."""

    inputs = "x..."
    outputs = "y..."
    backward_reads = "dy..."

    if TYPE_CHECKING:

        def __call__(self, *inputs: Operand[R] | None, **options: Any) -> Any: ...

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        dy: Spec | list[Spec] = known["dy"]
        return dy[0] if isinstance(dy, list) else dy


@register
class data_transfer(Communication):
    """Copies each input to the output at its position, on any devices."""

    flops_per_element = 0
    accepted_dtypes = EVERY_DTYPE

    def infer(self, x: list[Spec]) -> Specs:
        return x


class Collective(Communication):
    """A collective. In both directions, every output is the sum of all inputs, added in order."""

    @property
    def is_pure(self) -> bool:
        """False, since other ranks take part in this call and wait for it."""
        return False

    @property
    def route(self) -> tuple[int | None, int | None]:
        """The rank that sends its inputs, and the rank that receives their sum. None means all.

        In the backward, the two change places.
        """
        return None, None


def _common_spec(x: list[Spec]) -> Spec:
    named = {f"x[{position}]": spec for position, spec in enumerate(x)}
    rules.common_dtype(**named)
    for name, spec in named.items():
        rules.require_shape(name, spec, x[0].shape)
    return x[0]


@register
class comm_allreduce(Collective):
    """Each output is the sum of the inputs, which have one shape and may lie on any devices.

    In an MPI job it is the sum of all ranks' inputs.
    """

    def infer(self, x: list[Spec]) -> Specs:
        return [_common_spec(x)] * len(x)


@register
class comm_broadcast(Collective):
    """Copies `x` to every output, on any devices.

    The backward sums its inputs up to the first empty slot, so leave the slot of `x` empty.

    In an MPI job, every rank gets the `x` of rank `root`. In the backward, that rank gets the sum
    over all ranks, and the others get zeros.
    """

    root: Rank = 0
    inputs = "x"
    fans_out = True

    @property
    def route(self) -> tuple[int | None, int | None]:
        return self.root, None

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, rules.common_dtype(x=x))


@register
class comm_reduce(Collective):
    """The sum of the inputs, which have one shape and may lie on any devices.

    In an MPI job, rank `root` gets the sum of all ranks' inputs, and the others get zeros. The
    backward gives every rank the `dy` of `root`.
    """

    root: Rank = 0
    outputs = "y"
    backward_reads = "dy"

    @property
    def route(self) -> tuple[int | None, int | None]:
        return None, self.root

    def infer(self, x: list[Spec]) -> Spec:
        return _common_spec(x)

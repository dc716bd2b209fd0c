"""Transfers and collectives whose operands share one device."""

from __future__ import annotations

from nnc import cmd
from nnc.backends import distributed
from nnc.backends.lowering.elementwise import sum_or_product
from nnc.backends.lowering.primitives import Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings, self_adjoint
from nnc.backends.region import Region
from nnc.commands.framework.base import Command

# A collective's slot is variadic on one side or on both.
Inputs = list[Region] | Region
Outputs = list[Region | None] | Region


@self_adjoint(cmd.data_transfer)
def _data_transfer(
    builder: Primitives, command: Command, x: list[Region], y: list[Region | None]
) -> None:
    for source, target in zip(x, y, strict=True):
        if target:
            builder.copy(target, source)


@lowerings.forward(cmd.comm_allreduce, cmd.comm_broadcast, cmd.comm_reduce)
def _all_sum(builder: Primitives, command: Command, x: Inputs, y: Outputs) -> None:
    targets = list(filter(None, y if isinstance(y, list) else [y]))
    exchange, first = distributed.collective_of(command), targets[0]
    total = builder.scratch(first.shape, compute_dtype(first.dtype)) if exchange else targets.pop(0)
    sum_or_product(builder, cmd.ewsum(), x if isinstance(x, list) else [x], total)
    if exchange:
        builder.on_host(total, exchange)
    for target in targets:
        builder.copy(target, total)


@lowerings.backward(cmd.comm_allreduce, cmd.comm_broadcast, cmd.comm_reduce)
def _all_sum_backward(builder: Primitives, command: Command, dy: Inputs, dx: Outputs) -> None:
    _all_sum(builder, command.backward, dy, dx)

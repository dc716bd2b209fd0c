"""Transfers and collectives whose operands share one device."""

from __future__ import annotations

from nnc import cmd
from nnc.backends import distributed
from nnc.backends.lowering.elementwise import sum_or_product
from nnc.backends.lowering.primitives import Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.framework.base import Command


@lowerings.forward(cmd.data_transfer)
def _data_transfer(
    builder: Primitives, command: Command, x: list[Region], y: list[Region | None]
) -> None:
    for source, target in zip(x, y, strict=True):
        if target:
            builder.copy(target, source)


@lowerings.backward(cmd.data_transfer)
def _data_transfer_backward(
    builder: Primitives, command: Command, dy: list[Region], dx: list[Region | None]
) -> None:
    _data_transfer(builder, command, dy, dx)


@lowerings.forward(cmd.comm_allreduce, cmd.comm_broadcast, cmd.comm_reduce)
def _share_sum(
    builder: Primitives,
    command: Command,
    x: list[Region] | Region,
    y: list[Region | None] | Region,
) -> None:
    targets = list(filter(None, y if isinstance(y, list) else [y]))
    exchange, first = distributed.collective_of(command), targets[0]
    total = builder.scratch(first.shape, compute_dtype(first.dtype)) if exchange else targets.pop(0)
    sum_or_product(builder, cmd.ewsum(), x if isinstance(x, list) else [x], total)
    if exchange:
        builder.on_host(total, exchange)
    for target in targets:
        builder.copy(target, total)


@lowerings.backward(cmd.comm_allreduce, cmd.comm_broadcast, cmd.comm_reduce)
def _share_sum_backward(
    builder: Primitives,
    command: Command,
    dy: list[Region] | Region,
    dx: list[Region | None] | Region,
) -> None:
    _share_sum(builder, command.backward, dy, dx)

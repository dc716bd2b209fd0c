"""Transfers and collectives, on one device."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnc import cmd
from nnc.backends import distributed
from nnc.backends.reference.adapter import backward, forward
from nnc.commands.framework.base import Command
from nnc.core.dtypes import Array


@forward(cmd.data_transfer)
@backward(cmd.data_transfer)
def _data_transfer(command: Command, **operands: Any) -> None:
    for source, target in zip(*operands.values(), strict=True):
        if target is not None:
            target[...] = source


@forward(cmd.comm_allreduce, cmd.comm_broadcast, cmd.comm_reduce)
def _all_sum(command: Command, x: list[Array] | Array, y: list[Array | None] | Array) -> None:
    total = np.array(np.sum(x, 0) if isinstance(x, list) else x)
    if exchange := distributed.collective_of(command):
        exchange(total)
    for target in y if isinstance(y, list) else [y]:
        if target is not None:
            target[...] = total


@backward(cmd.comm_allreduce, cmd.comm_broadcast, cmd.comm_reduce)
def _all_sum_backward(command: Command, dy: Any, dx: Any) -> None:
    _all_sum(command.backward, dy, dx)

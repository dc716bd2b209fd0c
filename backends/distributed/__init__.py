"""Data parallelism over MPI, which starts at the first collective and never in a lone process."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING

from nnc.backends.distributed.group import ProcessGroup
from nnc.backends.distributed.launchers import announced_size
from nnc.commands.communication import Collective
from nnc.commands.framework.base import Command
from nnc.core.dtypes import Array
from nnc.core.errors import ParameterError

if TYPE_CHECKING:
    from nnc.backends.distributed.mpi import MpiGroup


def rank() -> int:
    """This process's rank in its MPI job, from 0. The first call waits for all ranks."""
    return default_group().rank


def rank_count() -> int:
    """The number of ranks in the MPI job (its world size), or 1. The first call waits for all."""
    return default_group().size


def world_size() -> int:
    """Returns the number of ranks. This starts MPI only if the environment does not tell."""
    return announced_size() or _mpi_group().size


def default_group() -> ProcessGroup:
    """Returns the group of all ranks, which without a launcher is this process alone."""
    return ProcessGroup() if world_size() == 1 else _mpi_group()


def collective_of(command: Command) -> Callable[[Array], None] | None:
    """Returns the part of a collective command that spans ranks, or None in a lone process.

    The function takes the sum of this rank's inputs, and overwrites it with the result.
    """
    assert isinstance(command.forward, Collective)
    source, target = command.forward.route[:: -1 if command.is_backward else 1]
    if (root := source or target or 0) >= (count := world_size()):
        raise ParameterError(f"root must be below the number of ranks, {count}, found {root}")
    if count == 1:
        return None
    return lambda total: _mpi_group().sum(repr(command), total, source, target)


def _mpi_group() -> MpiGroup:
    from nnc.backends.distributed.mpi import mpi_group

    return mpi_group()


def _abort_job_on_exceptions() -> None:
    """Prevents a deadlock in which a rank that has raised and the others wait for each other."""
    previous_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous_hook(kind, error, trace)
        if os.getpid() == process and announced_size() != 1:
            from nnc.backends.distributed.mpi import abort_job

            abort_job()

    process, sys.excepthook = os.getpid(), hook


# Installed at import, since a rank may well raise before its first collective.
if announced_size() != 1:
    _abort_job_on_exceptions()

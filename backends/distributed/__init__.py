"""The processes of an MPI job. MPI starts at the first exchange, and never in a lone process."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import TracebackType

from nnc.backends.distributed.group import ProcessGroup
from nnc.backends.distributed.launchers import announced_size
from nnc.commands.communication import Collective
from nnc.commands.framework.base import Command
from nnc.core.dtypes import Array
from nnc.core.errors import ParameterError


def rank() -> int:
    """Which of an MPI job's processes this is, from 0. The first call waits for all of them."""
    return default_group().rank


def rank_count() -> int:
    """How many processes the MPI job has, or 1. The first call waits for all of them."""
    return default_group().size


def world_size() -> int:
    """How many processes a launcher has started. MPI starts now only if nothing else can tell."""
    if size := announced_size():
        return size
    from nnc.backends.distributed.mpi import mpi_group

    return mpi_group().size


def default_group() -> ProcessGroup:
    """This process's job, or a world of its own if no launcher has started it as one of several."""
    if world_size() == 1:
        return ProcessGroup()
    from nnc.backends.distributed.mpi import mpi_group

    return mpi_group()


def collective_of(command: Command) -> Callable[[Array], None] | None:
    """What turns the sum of a collective's inputs here into its result, if there are ranks."""
    assert isinstance(command.forward, Collective)
    source, target = command.forward.route[:: -1 if command.is_backward else 1]
    if (root := source or target or 0) >= (count := world_size()):
        raise ParameterError(f"root must be below the number of ranks, {count}, found {root}")
    if count == 1:
        return None
    from nnc.backends.distributed.mpi import mpi_group

    return lambda total: mpi_group().sum(repr(command), total, source, target)


def _end_job_on_exceptions() -> None:
    """Left alone, a rank that raises waits for the others to finish, while they wait for it."""
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        show(kind, error, trace)
        if os.getpid() == process and announced_size() != 1:
            from nnc.backends.distributed.mpi import abort_job

            abort_job()

    process, sys.excepthook = os.getpid(), hook


# Now, since a rank may well raise before its first exchange.
if announced_size() != 1:
    _end_job_on_exceptions()

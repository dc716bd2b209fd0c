"""The communication of a data-parallel step's commands, in place on dense host arrays."""

from __future__ import annotations

import numpy as np

from nnc.backends.distributed.buckets import Buckets
from nnc.backends.distributed.mpi import mpi_group
from nnc.commands.data_parallel import Milestone, contributed, pooled
from nnc.core.dtypes import Array
from nnc.core.errors import GraphError


def pool(command: pooled, values: Array) -> None:
    """Turns this rank's sum or mean into that over the batches of all ranks.

    The last element holds this rank's number of terms, and is replaced by its weight in the result.
    """
    if not command.averages:
        mpi_group().sum("a sum over the batch", values)
        values[-1] = 1
        return
    count = 0 if mpi_group().is_idle else values[-1]
    # The mean of nothing is NaN.
    values[:-1] = values[:-1] * count if count else 0
    mpi_group().sum("a mean over the batch", values)
    with np.errstate(invalid="ignore"):
        values[:-1] /= values[-1]
    values[-1] = count and count / values[-1]


def pool_gradient(dy: Array) -> None:
    mpi_group().sum("the gradient of a sum or mean", dy)


def reach(milestone: Milestone) -> None:
    if Buckets.current is None:
        raise GraphError("only a whole step of a data-parallel trainer can run this")
    if isinstance(milestone, contributed):
        Buckets.current.fill(milestone.position)
    else:
        Buckets.current.finish()

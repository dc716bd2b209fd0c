"""Detects MPI launchers and the world size from environment variables, without starting MPI."""

from __future__ import annotations

import os
import sys

# Open MPI, the launchers that speak PMI (MPICH, Intel MPI, srun, Flux), MVAPICH and IBM's jsrun.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "JSM_NAMESPACE_SIZE")
# These launchers number their processes, but may tell only the MPI library how many there are:
# MPICH with -pmi-port, others that speak PMI or PMIx, HPE's PALS, Cray's aprun and IBM's poe.
_RANKS = ("PMI_ID", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "MP_CHILD")
_CONNECTIONS = ("PMI_PORT", "PMI_FD", "PMIX_NAMESPACE")


def announced_size() -> int | None:
    """Returns the world size, or None if a launcher is present but tells only the MPI library."""
    mpi = sys.modules.get("mpi4py.MPI")
    counted: int = 1
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        counted = mpi.COMM_WORLD.size
    stated = _stated_size()
    if stated is None:
        return counted if counted > 1 else None
    return max(stated, counted)


def evidence() -> str | None:
    """Returns a "NAME=value" that shows that a launcher has started this process, or None."""
    names = filter(os.environ.get, (*_RANKS, *_CONNECTIONS))
    return next((f"{name}={os.environ[name]}" for name in names), None)


def speaks_only_pmix() -> bool:
    return "PMIX_RANK" in os.environ and not os.environ.keys() & {"PMI_FD", "PMI_PORT"}


def least_size() -> int:
    """Returns a lower bound on the world size, from this rank and MPICH's count for its host."""
    return max((_number(*_RANKS) or 0) + 1, _number("MPI_LOCALNRANKS") or 1)


def _stated_size() -> int | None:
    # Other launchers run inside a step of srun, or start their helpers by it. They then inherit
    # srun's variables, which count something else.
    if "PMI_PORT" in os.environ and "PMI_ID" in os.environ:
        return None
    if size := _number(*_SIZES):
        return size
    if evidence() and not os.environ.get("PMIX_NAMESPACE", "").startswith("slurm."):
        return None
    # SLURM_NTASKS would not do, since it is also set for the lone process of a batch script.
    return _number("SLURM_STEP_NUM_TASKS") or (None if evidence() else 1)


def _number(*names: str) -> int | None:
    """Returns the value of the first of these variables that holds a number."""
    texts = (os.environ.get(name, "") for name in names)
    return next((int(text) for text in texts if text.isdecimal()), None)

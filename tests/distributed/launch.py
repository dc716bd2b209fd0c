"""Real MPI jobs, on this machine alone."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.promises.process import PATIENCE_SECONDS

ROOT = Path(__file__).parents[2]
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")


@contextlib.contextmanager
def started(count, *arguments, options=(), **environment):
    """Starts `count` ranks of Python. Whatever happens, none outlives the block."""
    if not MPIEXEC:
        pytest.skip("needs mpiexec: pip install mpi4py mpich")
    inherited = {k: v for k, v in os.environ.items() if k != "NNC_NUM_THREADS"}
    with subprocess.Popen(
        [MPIEXEC, *options, "-n", str(count), sys.executable, *arguments],
        env=inherited | {"PYTHONPATH": str(ROOT)} | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            yield job
        finally:
            job.kill()  # the launcher's helper then kills the ranks


def launch(count, *arguments, **environment):
    """The job's status, standard output and standard error."""
    with started(count, *arguments, **environment) as job:
        printed = job.communicate(timeout=PATIENCE_SECONDS)
    return job.returncode, *printed


def run_checks(count, module, *arguments):
    """Runs all of a module's checks on every rank, in one launch since each costs a second."""
    status, printed, errors = launch(count, "-W", "error", "-m", module, *arguments)
    assert (status, errors) == (0, ""), errors
    assert printed.count("passed") == count

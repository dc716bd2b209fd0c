"""Ends a job whose ranks cannot all start MPI.

That start waits for every rank with the interpreter's lock held, so another process must watch it:
this file, run as a script.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_LOOK_SECONDS = 0.5
# A rank that is missing at fewer looks than this may be one that the launcher has yet to start.
_MISSES = 4


class _Process(NamedTuple):
    name: str
    parent: int


@contextlib.contextmanager
def watching(timeout: float) -> Iterator[None]:
    """This process is killed, with the cause, if the block cannot end or takes too long."""
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(timeout)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _watch(rank: int, timeout: float) -> None:
    started, misses = time.monotonic(), 0
    # Standard input ends when the rank does.
    while not select.select([sys.stdin], [], [], _LOOK_SECONDS)[0]:
        misses = misses + 1 if _lacks_a_rank(rank) else 0
        if misses == _MISSES:
            cause = "a rank has exited, but others wait for it to start MPI"
        elif time.monotonic() - started > timeout:
            cause = f"the ranks have not all started MPI in {timeout:g} s: see NNC_MPI_TIMEOUT"
        else:
            continue
        print(f"nnc: {cause}", file=sys.stderr, flush=True)
        time.sleep(_LOOK_SECONDS)  # the launcher drops what it has not yet passed on
        os.kill(rank, signal.SIGKILL)
        return


def _lacks_a_rank(rank: int) -> bool:
    """Whether MPICH's launcher, which heeds no exit before MPI starts, has lost one here."""
    processes, launcher = _processes(), rank
    while launcher in processes and processes[launcher].name != "hydra_pmi_proxy":
        launcher = processes[launcher].parent
    living = sum(each.parent == launcher for each in processes.values())
    return launcher in processes and living < int(os.environ.get("MPI_LOCALNRANKS", 0))


def _processes() -> dict[int, _Process]:
    """Those that have not exited, by id. Only Linux lists any."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            head, _, tail = (folder / "stat").read_text(errors="replace").rpartition(")")
            state, parent, *_ = tail.split()
            if state != "Z":
                found[int(folder.name)] = _Process(head.partition("(")[2], int(parent))
    return found


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]))

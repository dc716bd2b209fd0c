"""Ends a job whose ranks cannot all start MPI.

`MPI_Init` waits for every rank while it holds the GIL, so no thread could time it out. A separate
process watches it instead, by running this file as a script.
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

_POLL_SECONDS = 0.5
# A rank that is missing in fewer polls than this may be one that the launcher has yet to start.
_MISSES = 4


@contextlib.contextmanager
def watching(timeout: float) -> Iterator[None]:
    """Prints the cause and kills this process if the block cannot end or takes too long."""
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(timeout)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _watch(pid: int, timeout: float) -> None:
    started, misses = time.monotonic(), 0
    # Standard input ends when the rank does.
    while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        misses = misses + 1 if _lacks_a_rank(pid) else 0
        if misses == _MISSES:
            cause = "a rank has exited, but others wait for it to start MPI"
        elif time.monotonic() - started > timeout:
            cause = f"the ranks have not all started MPI in {timeout:g} s: see NNC_MPI_TIMEOUT"
        else:
            continue
        print(f"nnc: {cause}", file=sys.stderr, flush=True)
        time.sleep(_POLL_SECONDS)  # or the launcher would drop output that it has yet to forward
        os.kill(pid, signal.SIGKILL)
        return


def _lacks_a_rank(pid: int) -> bool:
    """Returns True if a local rank has exited, which MPICH's launcher ignores until MPI starts."""
    parents, names = _processes()
    launcher = pid
    while launcher in parents and names[launcher] != "hydra_pmi_proxy":
        launcher = parents[launcher]
    living = list(parents.values()).count(launcher)
    return launcher in parents and living < int(os.environ.get("MPI_LOCALNRANKS", 0))


def _processes() -> tuple[dict[int, int], dict[int, str]]:
    """Returns the parent and the name of each living process, by id. Only Linux lists any."""
    parents, names = {}, {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            head, _, tail = (folder / "stat").read_text(errors="replace").rpartition(")")
            state, parent, *_ = tail.split()
            if state != "Z":
                pid = int(folder.name)
                parents[pid], names[pid] = int(parent), head.partition("(")[2]
    return parents, names


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]))

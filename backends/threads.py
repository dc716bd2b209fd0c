"""The size of the thread pool."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

from nnc.commands.framework.parameters import between, checked, integer
from nnc.native import lib

_is_sized = _is_explicit = False


def set_num_threads(count: int) -> None:
    """Use `count` threads, the caller's included. Results do not depend on it."""
    _resize(count, "the number of threads", is_explicit=True)


def get_num_threads() -> int:
    """The number of threads: as set, or `NNC_NUM_THREADS`, or the cores this process may use."""
    if not _is_sized:
        share_cores(1)
    return int(lib.nnc_thread_count())


def share_cores(processes: int) -> None:
    """Divides the cores among `processes`, unless the user has set a number of threads."""
    if not _is_explicit:
        text = os.environ.get("NNC_NUM_THREADS", "").strip()
        text = text or str(max(usable_cores() // processes, 1))
        _resize(int(text) if text.isdecimal() else text, "NNC_NUM_THREADS", is_explicit=False)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that CPU affinity and control groups allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, lib.NNC_MAX_THREADS, *map(math.ceil, _quotas(root))]))


def _resize(count: object, what: str, is_explicit: bool) -> None:
    global _is_sized, _is_explicit
    lib.nnc_set_thread_count(checked(what, count, between(1, lib.NNC_MAX_THREADS, integer)))
    _is_sized, _is_explicit = True, is_explicit


def _quotas(root: Path) -> Iterator[float]:
    """Yields the CPU quota, in cores, of this process's cgroup and of each of its ancestors."""
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            match " ".join(_read(mount / folder / name) for name in names).split():
                case [quota, period] if quota.isdecimal() and period.isdecimal():
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

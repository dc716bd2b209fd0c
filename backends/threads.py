"""The size of the thread pool."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

from nnc.commands.framework.parameters import between, checked, integer
from nnc.native import lib

_chosen = _is_default = False
_sharers = 1


def set_num_threads(count: int) -> None:
    """Use `count` threads, the caller's included. Results do not depend on it."""
    _choose(count, "the number of threads")


def get_num_threads() -> int:
    """The number of threads: as set, or `NNC_NUM_THREADS`, or the cores this process may use."""
    global _is_default
    if not _chosen:
        text = os.environ.get("NNC_NUM_THREADS", "").strip()
        text = text or str(max(usable_cores() // _sharers, 1))
        _choose(int(text) if text.isdecimal() else text, "NNC_NUM_THREADS")
        _is_default = True
    return int(lib.nnc_thread_count())


def share_cores(processes: int) -> None:
    """Unless a number of threads has been asked for, leave the other processes their cores."""
    global _chosen, _sharers
    _chosen, _sharers = _chosen and not _is_default, processes
    get_num_threads()


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that CPU affinity and control groups allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, lib.NNC_MAX_THREADS, *map(math.ceil, _quotas(root))]))


def _choose(count: object, what: str) -> None:
    global _chosen, _is_default
    lib.nnc_set_thread_count(checked(what, count, between(1, lib.NNC_MAX_THREADS, integer)))
    _chosen, _is_default = True, False


def _quotas(root: Path) -> Iterator[float]:
    """The quota, in cores, of this process's control group and of those around it."""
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

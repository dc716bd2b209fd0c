"""Estimates how much faster each model would run on more cores than this machine may have.

The kernels cut their work into tasks as they would for CORES threads, and one thread runs and times
them all. Those times are then dealt out as the thread pool would. The estimate thus counts serial
steps, uneven tasks and barriers, but not the memory bandwidth and caches that real cores share.
"""

from __future__ import annotations

import contextlib
import heapq
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

import nnc
from benchmarks import models
from benchmarks.harness import ROUNDS, Case, Contender, LazyCase, Unit
from nnc.native import ffi, lib

CORES = 8
# An assumption: starting and ending a loop passes some thirty cache lines from core to core.
BARRIER_SECONDS = 3e-6
MOST_TASKS = 1 << 20
TARGETS = {"ResNet-50, batch 1,": 6, "BERT-base, batch 1,": 6}


class Timeline(NamedTuple):
    serial: float
    """The seconds outside of parallel loops."""
    loops: list[list[float]]
    """The seconds of each task of each loop."""

    @property
    def seconds_on_cores(self) -> float:
        return self.serial + sum(makespan(tasks) + BARRIER_SECONDS for tasks in self.loops)


def cores() -> Iterator[LazyCase]:
    for model in models.models():
        name = f"{model.name}: estimate for {CORES} cores"
        yield LazyCase(name, partial(_case, name, model))


def _case(name: str, model: LazyCase) -> Case:
    run = model.make().ours
    timed = timeline(run)
    # One core could run these tasks too. Without that bound, noise would pass for a speed-up.
    alone = min(seconds_on_one_core(run), timed.serial + sum(map(sum, timed.loops)))
    return Case(
        name,
        lambda: timed.seconds_on_cores,
        {"nnc on one core": lambda: alone},
        target=next((least for start, least in TARGETS.items() if name.startswith(start)), None),
        unit=Unit.SECONDS,
    )


def seconds_on_one_core(run: Contender) -> float:
    with _threads(1):
        return min(_seconds(run) for _ in range(ROUNDS))


def timeline(run: Contender) -> Timeline:
    """Takes each time from the round in which it was shortest, since noise would look uneven."""
    entries = np.empty((MOST_TASKS, 3), np.int64)
    log = ffi.new("nnc_task_log *", [ffi.from_buffer("nnc_task_time[]", entries), MOST_TASKS])
    rounds, serial = [], []
    with _threads(CORES):
        lib.nnc_log_tasks(log)
        try:
            run()  # has loops of its own if it packs weights
            for _ in range(ROUNDS):
                log.count = 0
                whole = _seconds(run)
                assert log.count <= MOST_TASKS
                index, start, end = entries[: log.count].T
                rounds.append((end - start) / 1e9)
                serial.append(whole - rounds[-1].sum())
        finally:
            lib.nnc_log_tasks(ffi.NULL)
    loops = np.split(np.min(rounds, axis=0), np.flatnonzero(index == 0))[1:]
    return Timeline(min(serial), [tasks.tolist() for tasks in loops])


def makespan(tasks: Sequence[float]) -> float:
    """Each core takes the tasks of its own range in order, and then steals from the next ranges."""
    ranges = [deque(part) for part in np.array_split(tasks, CORES)]
    clocks = [(0.0, core) for core in range(CORES)]
    for _ in tasks:
        clock, core = clocks[0]
        source = next(filter(None, ranges[core:] + ranges[:core]))
        heapq.heapreplace(clocks, (clock + source.popleft(), core))
    return max(clocks)[0]


def _seconds(run: Contender) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = nnc.get_num_threads()
    nnc.set_num_threads(count)
    try:
        yield
    finally:
        nnc.set_num_threads(before)

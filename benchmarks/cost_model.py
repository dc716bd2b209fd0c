"""Tests the CPU planner's rules: on random shapes, times its choice against its other candidates.

A candidate is what the planner emits when one of its decisions is overruled. A case's loss is how
much longer the planner's own choice takes than the fastest candidate.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from random import Random
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import nnc
from benchmarks.harness import random_size, shape_text
from nnc import cmd
from nnc.backends.base import named_backend
from nnc.backends.cpu import blocking, contraction, loop_mapping
from nnc.backends.cpu.builder import CpuBuilder
from nnc.backends.cpu.loop_mapping import B, LoopMapping
from nnc.backends.program import Program
from nnc.backends.queues import Queue
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.native import ffi, lib

TOLERATED_LOSS = 0.05
# Each product stays within this many multiplications, so that a few hundred take under a minute.
MOST_WORK = 3e8


class Problem(NamedTuple):
    name: str
    command: nnc.Command
    inputs: list[Layout | None]
    outputs: list[Layout | None]


class Overruling(NamedTuple):
    """Replaces a planner's function or constant with what `change` makes of it."""

    owner: ModuleType | type
    attribute: str
    change: Callable[[Any], Any]

    def applied(self) -> Any:
        changed = self.change(getattr(self.owner, self.attribute))
        return mock.patch.object(self.owner, self.attribute, changed)


def _always(value: object) -> Callable[[Any], Any]:
    return lambda _: lambda *_, **__: value


def _only(swapped: bool, kind: int) -> Overruling:
    def change(mappings: Callable[..., Iterator[LoopMapping]]) -> Any:
        def filtered(*arguments: Any) -> list[LoopMapping]:
            every = list(mappings(*arguments))
            return [m for m in every if (m.swapped, m.kind) == (swapped, kind)] or every

        return filtered

    return Overruling(loop_mapping, "_mappings", change)


def _b_from(source: int) -> Overruling:
    def change(choose: Callable[..., int]) -> Any:
        def chosen(mapping: LoopMapping, real: DType, *others: Any) -> int:
            can_load = source != lib.NNC_B_IN_PLACE or mapping.columns.strides[B] == real.itemsize
            is_free = mapping.kind != lib.NNC_INNER and can_load
            return source if is_free else choose(mapping, real, *others)

        return chosen

    return Overruling(blocking, "_b_source", change)


def _winograd(prefers: Callable[..., bool]) -> Any:
    """Makes direct convolution look so costly that Winograd wins wherever it can run."""
    return lambda builder, job, gradient, worth=1: prefers(builder, job, gradient, 1e9)


OVERRULINGS = {
    "outer product": _only(False, lib.NNC_OUTER),
    "outer product, swapped": _only(True, lib.NNC_OUTER),
    "inner product": _only(False, lib.NNC_INNER),
    "inner product, swapped": _only(True, lib.NNC_INNER),
    "B in place": _b_from(lib.NNC_B_IN_PLACE),
    "B packed by blocks": _b_from(lib.NNC_B_BLOCKS),
    "B packed whole": _b_from(lib.NNC_B_PACKED),
    "A copied": Overruling(blocking, "_copies_a", _always(True)),
    "A packed by blocks": Overruling(blocking, "PACKED_A_COLUMNS", lambda _: (1, math.inf)),
    "A not packed by blocks": Overruling(blocking, "_packs_a", _always(False)),
    "A in place": Overruling(blocking, "_copies_a", _always(False)),
    "shallower blocks": Overruling(blocking, "BLOCK_DEPTH", lambda depth: depth // 2),
    "wider blocks": Overruling(blocking, "block_bytes", lambda size: lambda b: 2 * size(b)),
    "more split-K": Overruling(contraction, "SPLIT_DEPTH", lambda depth: depth // 8),
    "more short split-K": Overruling(contraction, "FEW_TASKS", lambda tasks: 4 * tasks),
    "no split-K": Overruling(contraction, "_k_splits", _always(1)),
    "prefetching": Overruling(blocking, "exceed_cache", _always(True)),
    "no prefetching": Overruling(blocking, "_prefetch_fields", _always({})),
    "im2col": Overruling(contraction, "IM2COL_CYCLES", lambda _: 0),
    "no im2col": Overruling(contraction, "IM2COL_CYCLES", lambda _: 1e9),
    "Winograd": Overruling(CpuBuilder, "prefers_winograd", _winograd),
    "no Winograd": Overruling(CpuBuilder, "prefers_winograd", _always(False)),
}


def _dense(*shape: int, order: tuple[int, ...] | None = None) -> Layout:
    return Layout.dense(shape, DType.FLOAT32, order)


def drawn_gemm(rng: Random) -> Problem:
    while True:
        m, n, k = random_size(rng, 1, 1024), random_size(rng, 8, 4096), random_size(rng, 16, 4096)
        if 2e5 < m * n * k < MOST_WORK and n * k < 8e6:
            break
    flips = rng.random() < 0.3, rng.random() < 0.5
    a, b = _dense(*(m, k)[:: -1 if flips[0] else 1]), _dense(*(k, n)[:: -1 if flips[1] else 1])
    name = shape_text((m, n, k)) + " aᵀ" * flips[0] + " bᵀ" * flips[1]
    return Problem(name, cmd.gemm(*flips), [a, b], [_dense(m, n)])


def drawn_convolution(rng: Random) -> Problem:
    """Draws a layer's forward or one of its gradients, row-major or as a graph lays it out."""
    while True:
        kernel, stride = rng.choice(((1, 1), (1, 1), (3, 1), (3, 1), (3, 2), (5, 1), (7, 2)))
        channels = 3 if kernel == 7 else random_size(rng, 8, 512)
        batch, filters = random_size(rng, 1, 8), random_size(rng, 16, 512)
        side, results = (side := random_size(rng, 6, 128)), (side - 1) // stride + 1
        if 2e6 < batch * results**2 * channels * filters * kernel**2 < MOST_WORK:
            break
    order = rng.choice((None, (0, 2, 3, 1)))
    x, y = (_dense(batch, c, n, n, order=order) for c, n in ((channels, side), (filters, results)))
    w = _dense(filters, channels, kernel, kernel)
    command = cmd.convolution(stride=stride, padding=kernel // 2)
    name = f"{shape_text(x.shape)} to {filters}, kernel {kernel}, stride {stride}"
    name += ", channels-last" * bool(order)
    problems = (
        Problem(name, command, [x, w], [y]),
        Problem(f"{name}, dx", command.backward, [y, x, w], [x]),
        Problem(f"{name}, dw", command.backward, [y, x, w], [None, w]),
    )
    return rng.choice(problems)


def _candidates(problem: Problem) -> dict[str, Callable[[], None]]:
    """Returns a way to run each distinct candidate. The planner's own choice has the name ""."""
    _, command, inputs, outputs = problem
    call = command.resolve(*([x and x.spec for x in side] for side in (inputs, outputs)))
    padded = [
        [*side, *[None] * (len(specs) - len(side))]
        for side, specs in ((inputs, call.inputs), (outputs, call.outputs))
    ]
    distinct = {}
    for name, overruling in {"": None, **OVERRULINGS}.items():
        with overruling.applied() if overruling else contextlib.nullcontext():
            subprogram = named_backend("cpu").prepare(call, padded[0], padded[1])
        key = tuple((step.kernel, ffi.buffer(step.arguments)[:]) for step in subprogram.steps)
        if key not in distinct:
            distinct[key] = name, subprogram
    scratch = max(subprogram.scratch_bytes for _, subprogram in distinct.values())
    sizes = [scratch // 4, *(x.size if x else 0 for side in padded for x in side)]
    buffers = [nnc.ones(size + 1) for size in sizes]
    addresses, queue = [buffer.numpy().ctypes.data for buffer in buffers], Queue()

    def run(program: Program, alive: object = buffers) -> None:
        program.run(addresses, queue)

    return {name: functools.partial(run, Program.of(name, s)) for name, s in distinct.values()}


def _least_seconds(runs: dict[str, Callable[[], None]], rounds: int) -> dict[str, float]:
    seconds = dict.fromkeys(runs, math.inf)
    for _ in range(rounds):
        for name, run in runs.items():
            for _ in range(2):  # the first run brings the operands to the cores that will use them
                started = time.perf_counter()
                run()
                seconds[name] = min(seconds[name], time.perf_counter() - started)
    return seconds


class Outcome(NamedTuple):
    seconds: float
    loss: float
    best: str
    slower: list[str]
    """The candidates that are clearly slower than the planner's choice."""


def outcome(problem: Problem) -> Outcome:
    runs = _candidates(problem)
    seconds = _least_seconds(runs, 2)
    best = min(seconds, key=seconds.__getitem__)
    slower = [name for name in runs if seconds[name] > (1 + 2 * TOLERATED_LOSS) * seconds[""]]
    # The fastest of many noisy timings is partly luck, so the winner is timed afresh.
    seconds = _least_seconds({name: runs[name] for name in ("", best)}, 6 if best else 1)
    return Outcome(seconds[""], max(seconds[""] / seconds[best] - 1, 0), best, slower)


def report(title: str, problems: list[Problem]) -> None:
    print(f"\n## {title}\n\n| Case | Time | Loss | Best candidate |\n| --- | --- | --- | --- |")
    losses, winners, losers = [], Counter[str](), Counter[str]()
    for problem in problems:
        seconds, lost, best, slower = outcome(problem)
        losers.update(slower)
        losses.append(lost)
        if lost > TOLERATED_LOSS:
            winners[best] += 1
            print(f"| {problem.name} | {seconds * 1e6:.0f} µs | {lost:.0%} | {best} |", flush=True)
    median, ninetieth, worst = np.percentile(losses, [50, 90, 100])
    print(
        f"\n{winners.total()} of {len(losses)} cases lose more than {TOLERATED_LOSS:.0%}. "
        f"Mean loss {np.mean(losses):.1%}, median {median:.1%}, "
        f"90th percentile {ninetieth:.1%}, worst {worst:.0%}."
    )
    for heading, counts in (("Faster than the planner", winners), ("Clearly slower", losers)):
        print(f"\n{heading}:", "; ".join(f"{name} {n}" for name, n in counts.most_common()))


def main() -> int:
    kinds = {"gemm": drawn_gemm, "convolution": drawn_convolution}
    parser = argparse.ArgumentParser("python -m benchmarks.cost_model", description=__doc__)
    parser.add_argument("--only", choices=kinds, help="default: both")
    parser.add_argument("--draw", type=int, default=1, metavar="SEED")
    parser.add_argument("--count", type=int, default=150, help="cases of each kind")
    arguments = parser.parse_args()
    for title in [arguments.only] if arguments.only else kinds:
        rng = Random(arguments.draw)
        report(title, [kinds[title](rng) for _ in range(arguments.count)])
    return 0


if __name__ == "__main__":
    sys.exit(main())

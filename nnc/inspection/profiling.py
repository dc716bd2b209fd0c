"""The profiler: times each node of a plan, and reports tables or a trace."""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter_ns
from typing import Any

import numpy as np

from nnc.commands.communication import Collective
from nnc.commands.framework.base import Call
from nnc.commands.framework.parameters import checked, count, optional
from nnc.compiler.executable import Task, node_key
from nnc.compiler.state import keeps_first_input
from nnc.core.dtypes import Array
from nnc.core.shapes import Spec, concrete
from nnc.formats import PathLike, as_path, files
from nnc.graph.graph import Graph
from nnc.graph.plan import Plan
from nnc.inspection import arguments, text
from nnc.inspection.node_runner import NodeRunner
from nnc.inspection.provenance import Provenance, ProvenanceTracer
from nnc.ir.nodes import Node

# Unless told how many runs to time, a profile takes about this long, within these counts.
_BUDGET_NANOSECONDS, _FEWEST_RUNS, _MOST_RUNS = 10**9, 3, 200
_MOST_TRACED_RUNS = 10
_AMOUNTS = ("seconds", "flops", "moved_bytes", "calls")
_FIGURES = ("nodes", "ms", "share", "GFLOP/s", "GB/s")


@dataclass(frozen=True)
class NodeTime(Provenance):
    output: Spec
    seconds: float
    """The median of the runs. For a branch or a loop, only what it copies beside its bodies."""
    flops: int
    moved_bytes: int
    calls: int = 1
    """How often it ran in one run, which the other figures sum over."""


@dataclass(frozen=True, eq=False)
class Profile:
    """Printing it gives a table of the nodes, and one of the commands."""

    nodes: Sequence[NodeTime] = field(repr=False)
    """In the order in which they run."""
    seconds: float
    """The median time of the whole program as one call, which is how a plan runs it."""
    sizes: Mapping[str, int]
    arena_bytes: int
    stamps: Array = field(repr=False)
    """For each run, the clock in nanoseconds at its start and after each node.

    A node in a loop counts once, with the time of all its rounds.
    """

    def table(self, slowest: int | None = None) -> str:
        """Every node in order, or only the `slowest`, the slowest first."""
        nodes = self.nodes
        if checked("slowest", slowest, optional(count)):
            nodes = sorted(nodes, key=lambda node: -node.seconds)[:slowest]
        rows = [["node", "command", "output", *_FIGURES[1:], "weights", "covers"]]
        for node in nodes:
            name, command, weights, covers = node.cells()
            command += f" ({node.calls:,} times)" * (node.calls != 1)
            rows.append([name, command, str(node.output), *self._figures([node]), weights, covers])
        tables = text.table(rows, _FIGURES), text.table(self._by_command(), _FIGURES)
        return "\n\n".join([*tables, self._footer()])

    def save_trace(self, path: PathLike) -> None:
        """Write the last runs in the JSON trace format, which Perfetto and Chrome open."""
        stamps = self.stamps[-_MOST_TRACED_RUNS:]
        events = []
        for run in (stamps - stamps[0, 0]).tolist():
            events.append(_event("run", "run", run[0], run[-1], dict(self.sizes)))
            for node, start, end in zip(self.nodes, run, run[1:], strict=False):
                details = {**vars(node), "output": str(node.output)}
                events.append(_event(node.name, node.command, start, end, details))
        trace = json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})
        files.atomic_write(as_path(path), lambda draft: draft.write_text(trace, "ascii"))

    def __str__(self) -> str:
        return self.table()

    def _by_command(self) -> list[list[str]]:
        groups = defaultdict(list)
        for node in self.nodes:
            groups[node.commands[0]].append(node)
        ranked = sorted(groups.items(), key=lambda group: -sum(node.seconds for node in group[1]))
        return [["first command", *_FIGURES]] + [
            [command, str(len(nodes)), *self._figures(nodes)]
            for command, nodes in [*ranked, ("total", self.nodes)]
        ]

    def _figures(self, nodes: Sequence[NodeTime]) -> list[str]:
        seconds, total = (sum(node.seconds for node in each) for each in (nodes, self.nodes))
        amounts = sum(node.flops for node in nodes), sum(node.moved_bytes for node in nodes)
        rates = (
            f"{amount / seconds / 1e9:.1f}" if amount and seconds else "" for amount in amounts
        )
        return [f"{seconds * 1e3:.3f}", f"{seconds / (total or 1):.1%}", *rates]

    def _footer(self) -> str:
        sizes = f" with {arguments.format_sizes(self.sizes)}" if self.sizes else ""
        return (
            f"{self.seconds * 1e3:.3f} ms as one call{sizes}, "
            f"in an arena of {text.quantity(self.arena_bytes, 'B')}; "
            f"medians of {len(self.stamps)} runs"
        )


def profile(
    subject: Graph | Plan,
    inputs: Mapping[str, Any] | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    runs: int | None = None,
) -> Profile:
    """Time each node of a plan, or of a graph as it compiles by default.

    Inputs that are not given are made up, with named dimensions as in `sizes` or else 1.
    States start as in a new session, unless `sizes` names theirs, such as the length of a cache.
    A trainer's parameters and state stay as they are.
    """
    runs = checked("runs", runs, optional(count))
    plan = arguments.as_plan(subject, optimize=True)
    known = arguments.known_sizes(plan, inputs, sizes)
    chosen, feed = arguments.with_default_sizes(plan, known), dict(inputs or {})
    for name in plan.inputs.keys() - feed.keys():
        feed[name] = arguments.dummy_input(arguments.with_sizes(plan.inputs[name].spec, chosen))
    try:
        runner = NodeRunner(plan, feed, chosen)
    except arguments.SIZE_ERRORS as error:
        assumed = arguments.format_sizes({n: size for n, size in chosen.items() if n not in known})
        raise (error.within(f"with {assumed}, for want of sizes") if assumed else error) from None
    tasks = runner.executable.tasks
    if any(task.call and isinstance(task.call.command.forward, Collective) for task in tasks):
        runs = runs or _FEWEST_RUNS  # every rank must take as many, whatever its clock says
    rows = _rows(tasks)
    stamps, whole, calls = _measure(runner, rows, runs)
    medians, tracer = np.median(np.diff(stamps), axis=0) / 1e9, ProvenanceTracer(plan)
    chosen |= runner.computed_sizes
    nodes: list[NodeTime] = []
    for row, seconds in zip(rows, medians.tolist(), strict=True):
        node, call, _, path, is_overhead = tasks[row[0]]
        if inner := _inside_bodies(runner, row[0], tracer):
            # They were timed apart, so they get their share of the time that the whole node took.
            shares = np.cumsum([each.seconds for each in inner])
            shares /= max(shares[-1], seconds)
            start, end = stamps[:, len(nodes), None], stamps[:, len(nodes) + 1, None]
            between = start + ((end - start) * shares).astype(np.int64)
            stamps = np.insert(stamps, [len(nodes) + 1] * len(inner), between, axis=1)
            parts = np.diff(shares, prepend=0) * seconds
            nodes += [replace(n, seconds=s) for n, s in zip(inner, parts.tolist(), strict=True)]
            seconds *= 1 - float(shares[-1])
        counted = [(calls[task], each) for task in row if (each := tasks[task].call)]
        specs = call.outputs if call and not is_overhead else [node.results[0].spec]
        nodes.append(
            NodeTime(
                **vars(tracer.within(path).of(node)),
                output=arguments.with_sizes(next(filter(None, specs)), chosen),
                seconds=seconds,
                flops=sum(times * each.flops for times, each in counted),
                moved_bytes=sum(times * _moved_bytes(plan, node, each) for times, each in counted),
                calls=1 if is_overhead else calls[row[0]],
            )
        )
    return Profile(nodes, whole, chosen, runner.executable.arena_bytes, stamps)


def _inside_bodies(runner: NodeRunner, task: int, tracer: ProvenanceTracer) -> list[NodeTime]:
    """Times the nodes in the bodies of a task that the host drives, summed over their runs."""
    totals: dict[object, NodeTime] = {}
    for call, body, feed in runner.body_calls(task):
        around = f"{tracer.name(runner.host_node(task).results[0])} {call.role}"
        for position, node in enumerate(profile(body, feed, runs=1).nodes):
            known = totals.get(key := (call.role, position, node.name))
            amounts = {name: getattr(node, name) + getattr(known, name, 0) for name in _AMOUNTS}
            totals[key] = replace(node, inside=(around, *node.inside), **amounts)
    return list(totals.values())


def _rows(tasks: Sequence[Task]) -> list[list[int]]:
    """The tasks of each row of the table. All overhead of a branch or a loop makes one row."""
    rows: dict[object, list[int]] = {}
    for index, task in enumerate(tasks):
        rows.setdefault(node_key(task.node, task.path) if task.is_overhead else index, []).append(
            index
        )
    return list(rows.values())


def _moved_bytes(plan: Plan, node: Node, call: Call) -> int:
    """Leaves out the old contents of a state that is updated in place, since they stay put."""
    if keeps_first_input(node, plan.executor.function.aliases) and (state := call.inputs[0]):
        return call.moved_bytes - 2 * math.prod(concrete(state.shape)) * state.dtype.itemsize
    return call.moved_bytes


def _measure(
    runner: NodeRunner, rows: list[list[int]], runs: int | None
) -> tuple[Array, float, Counter[int]]:
    """Alternates node-by-node and whole runs.

    Returns the timestamps of the former, the median seconds of the latter, and each task's calls.
    """
    program, addresses, queue = runner.executable.program, runner.whole_addresses, runner.queue
    program.run(addresses, queue)  # touches the arena and wakes the threads
    stamps: list[list[int]] = []
    wholes, deadline = [], perf_counter_ns() + _BUDGET_NANOSECONDS
    for done in range(runs or _MOST_RUNS):
        if not runs and done >= _FEWEST_RUNS and perf_counter_ns() > deadline:
            break
        runner.restore_states()
        spent, calls, first = [0] * len(runner.programs), Counter[int](), perf_counter_ns()
        for task, part, own_addresses in runner.walk():
            start = perf_counter_ns()
            part.run(own_addresses, queue)
            spent[task] += perf_counter_ns() - start
            calls[task] += 1
        on_host = {task: _nanoseconds(work) for task, work in runner.on_host.items()}
        for task, nanoseconds in on_host.items():
            spent[task] += nanoseconds
        totals = (sum(spent[task] for task in row) for row in rows)
        run = list(itertools.accumulate(totals, initial=first))
        runner.restore_states()
        start = perf_counter_ns()
        program.run(addresses, queue)
        wholes.append(perf_counter_ns() - start + sum(on_host.values()))
        stamps.append(run)
    return np.array(stamps), float(np.median(wholes)) / 1e9, calls


def _nanoseconds(work: Callable[[], object]) -> int:
    start = perf_counter_ns()
    work()
    return perf_counter_ns() - start


def _event(name: str, category: str, start: int, end: int, details: object) -> dict[str, object]:
    """Returns a "complete" event of the trace format, whose times are in microseconds."""
    times = {"ts": _microseconds(start), "dur": _microseconds(end - start)}
    return {"name": name, "cat": category, "ph": "X", "pid": 1, "tid": 1, **times, "args": details}


def _microseconds(nanoseconds: int) -> float:
    """Converts to microseconds from which Perfetto recovers exactly these nanoseconds.

    Perfetto multiplies by 1000 and rounds down, so the nearest float can lose a nanosecond.
    The slice would then start before the previous one ends, and Perfetto would not show it there.
    """
    value = nanoseconds / 1e3
    return value if int(value * 1e3) == nanoseconds else math.nextafter(value, math.inf)

"""Runs a compiled program one node at a time, so that each can be timed or inspected."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nnc import cmd
from nnc.backends.program import Program, last_error
from nnc.commands.indexing import Scatter
from nnc.core.tensor import Tensor
from nnc.execute import cmd_exec
from nnc.graph.graph import Graph
from nnc.graph.plan import Plan
from nnc.ir.emitter import NameSupply
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Value
from nnc.native import CData, ffi, lib
from nnc.runtime.host_control import BodyCall

_IN_PLACE = (cmd.concat, Scatter)


class NodeRunner:
    """A dry run: it has the steps and arena of `Plan.run`, but a trainer updates only copies."""

    def __init__(
        self, plan: Plan, inputs: Mapping[str, Any], sizes: Mapping[str, int] | None = None
    ) -> None:
        self._plan, rehearsal = plan, plan.rehearsal(inputs, sizes)
        self.executable, self._buffers, self.queue, states, self.computed_sizes, work = rehearsal
        firsts = enumerate(task.node.results[0] for task in self.executable.tasks)
        self.on_host = {task: work[value].repeat for task, value in firsts if value in work}
        """For each task that stands for a branch or a loop that the host drives, its real work."""
        self._first_states = [(state.copy(), state) for state in states]
        parts = self.executable.program.parts
        self.programs = [Program.of(part.title, part.subprogram) for part in parts]
        """One for each of the executable's tasks."""
        self._parts, self._bindings = parts, [part.bindings for part in parts]
        self._branching = branching = self.executable.program.branching
        starts = [buffer.address for buffer in self._buffers]
        starts += [0] * (branching.register_count if branching else 0)
        self.rounds: dict[Value, int] = {}
        """For each loop, by its first result, how many rounds it has finished."""
        # Converting them once saves each node the microseconds that this takes.
        self.whole_addresses = ffi.new("uintptr_t[]", starts)
        self.addresses = [
            ffi.new("uintptr_t[]", [starts[buffer] + offset for buffer, offset in bindings])
            for bindings in self._bindings
        ]
        """For each program, the addresses of its buffers."""

    def body_calls(self, task: int) -> Iterator[tuple[BodyCall, Plan, dict[str, Tensor]]]:
        """If the host drives a task, yields each run of a body, with a plan and its inputs."""
        calls: list[BodyCall] = []
        if task in self.on_host:
            self.on_host[task](calls.append)
        options = self._plan.executor.options

        @functools.cache
        def plan_of(body: Function) -> Plan:
            graph = _as_graph(body)
            return Plan(graph, graph.outputs, graph.store, options)

        for call in calls:
            plan = plan_of(call.function)
            yield call, plan, dict(zip(plan.inputs, call.inputs, strict=True))

    def host_node(self, task: int) -> Node:
        """The branch or the loop that one of `on_host` stands for."""
        first = self.executable.tasks[task].node.results[0]
        return next(node for node in self._plan.nodes if first in node.results)

    def restore_states(self) -> None:
        """Undoes the runs so far. Otherwise a position, say, would soon pass its table's end."""
        for first, state in self._first_states:
            cmd_exec(cmd.data_transfer(), [first], [state])

    def walk(self) -> Iterable[tuple[int, Program, CData]]:
        """The tasks of a run with their programs and addresses, but for control steps.

        The caller must run each before it asks for the next, since their results decide the way.
        """
        if self._branching:
            return self._follow_jumps()
        return zip(range(len(self.programs)), self.programs, self.addresses, strict=True)

    def _follow_jumps(self) -> Iterator[tuple[int, Program, CData]]:
        assert self._branching
        owners = [task for task, part in enumerate(self._parts) for _ in part.subprogram.steps]
        targets = [[*owners, len(self._parts)][step] for step, _ in self._branching.labels]
        table, task, label = self.whole_addresses, 0, ffi.new("int64_t *")
        while task < len(self._parts):
            addresses, label[0] = self.addresses[task], -1
            for position, (buffer, offset) in enumerate(self._bindings[task]):
                addresses[position] = table[buffer] + offset
            node, call, *_ = self.executable.tasks[task]
            if call:
                yield task, self.programs[task], addresses
            else:
                ((_, control, operands),) = self._parts[task].subprogram.steps
                operand = ffi.cast("char *", addresses[1] if operands else 0)
                registers = table + self._branching.buffer_count
                if status := lib.nnc_take_control(control, operand, registers, label):
                    raise last_error(status).within(self._parts[task].title)
                if control.action in (lib.NNC_START, lib.NNC_REPEAT):
                    self.rounds[node.results[0]] = registers[control.counter]
            task = task + 1 if label[0] < 0 else targets[label[0]]

    def run(self, task: int) -> dict[Value, Tensor]:
        """Runs one task, and returns views of its outputs, which later tasks may overwrite."""
        self.programs[task].run(self.addresses[task], self.queue)
        node, call, layouts, _, is_overhead = self.executable.tasks[task]
        if call is None or is_overhead:
            return {}
        first = 1 + len(call.inputs)
        regions = (x for step in self._parts[task].subprogram.steps for x in step.operands if x)
        if all(x.buffer != first for x in regions) and isinstance(node.operation, _IN_PLACE):
            first = 1  # Its steps write through the buffer of the state or the carried value.
        written, addresses = {}, list(self.addresses[task])[first:]
        for symbol, layout, address in zip(node.outputs, layouts, addresses, strict=False):
            if symbol and layout and layout.size:
                device = self._buffers[0].device
                written[symbol] = Tensor.borrow(address, layout, device, self._buffers, False)
        return written


def _as_graph(body: Function) -> Graph:
    """A graph knows its values by their names, which in a body may repeat."""
    names = NameSupply(taken := {value.name for value in body.variables})

    def renamed(value: Value) -> Value:
        taken.add(name := names.fresh(value.name) if value.name in taken else value.name)
        return Value(name, value.spec, value.kind, origin=value.origin)

    own = body.clone(lambda value: value if value.variable else renamed(value))
    inputs, outputs = ({v.name: v for v in side.values()} for side in (own.inputs, own.outputs))
    return Graph.from_function(dataclasses.replace(own, inputs=inputs, outputs=outputs))

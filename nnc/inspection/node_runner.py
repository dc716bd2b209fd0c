"""Runs a compiled program one node at a time, so that each can be timed or inspected."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nnc import cmd
from nnc.backends.program import Program
from nnc.compiler.state import keeps_first_input
from nnc.core.tensor import Tensor
from nnc.execute import cmd_exec
from nnc.graph.plan import Plan
from nnc.ir.values import Value
from nnc.native import ffi


class NodeRunner:
    """A dry run: it has the steps and arena of `Plan.run`, but a trainer updates only copies."""

    def __init__(
        self, plan: Plan, inputs: Mapping[str, Any], sizes: Mapping[str, int] | None = None
    ) -> None:
        rehearsal = plan.rehearsal(inputs, sizes)
        self.executable, self._buffers, self.queue, states, self.computed_sizes = rehearsal
        self._first_states = [(state.copy(), state) for state in states]
        self._aliases = plan.executor.function.aliases
        parts = self.executable.program.parts
        self.programs = [Program.of(part.title, part.subprogram) for part in parts]
        """One for each of the executable's tasks."""
        self._bindings = [part.bindings for part in parts]
        starts = [buffer.address for buffer in self._buffers]
        # Converting them once saves each node the microseconds that this takes.
        self.whole_addresses = ffi.new("uintptr_t[]", starts)
        self.addresses = [
            ffi.new("uintptr_t[]", [starts[buffer] + offset for buffer, offset in bindings])
            for bindings in self._bindings
        ]
        """For each program, the addresses of its buffers."""

    def restore_states(self) -> None:
        """Undoes the runs so far. Otherwise a position, say, would soon pass its table's end."""
        for first, state in self._first_states:
            cmd_exec(cmd.data_transfer(), [first], [state])

    def run(self, task: int) -> dict[Value, Tensor]:
        """Runs one task, and returns views of its outputs, which later tasks may overwrite."""
        self.programs[task].run(self.addresses[task], self.queue)
        node, call, layouts = self.executable.tasks[task]
        bindings = self._bindings[task][1 + len(call.inputs) :]
        if keeps_first_input(node, self._aliases):  # Its steps write through the state's buffer.
            bindings = self._bindings[task][1:2]
        written = {}
        for symbol, layout, (index, offset) in zip(node.outputs, layouts, bindings, strict=False):
            if symbol and layout and layout.size:
                buffer = self._buffers[index]
                address = buffer.address + offset
                written[symbol] = Tensor.borrow(address, layout, buffer.device, buffer, False)
        return written

"""Runs a compiled program one node at a time, so that each can be timed or inspected."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nnc.backends.program import Program
from nnc.core.tensor import Tensor
from nnc.graph.plan import Plan
from nnc.ir.values import Value
from nnc.native import ffi


class NodeRunner:
    """A dry run: it has the steps and arena of `Plan.run`, but a trainer updates only copies."""

    def __init__(self, plan: Plan, inputs: Mapping[str, Any]) -> None:
        self.executable, self._buffers, self.queue = plan.rehearsal(inputs)
        # Converted once, or a list of hundreds would cost each node microseconds.
        self.addresses = ffi.new("uintptr_t[]", [buffer.address for buffer in self._buffers])
        self.programs = [Program([part]) for part in self.executable.program.parts]
        """One for each of the executable's tasks."""

    def run(self, task: int) -> dict[Value, Tensor]:
        """Runs one task, and returns views of its outputs, which later tasks may overwrite."""
        self.programs[task].run(self.addresses, self.queue)
        node, call, layouts = self.executable.tasks[task]
        bindings = self.executable.program.parts[task].bindings[1 + len(call.inputs) :]
        written = {}
        for symbol, layout, (index, offset) in zip(node.outputs, layouts, bindings, strict=False):
            if symbol and layout and layout.size:
                buffer = self._buffers[index]
                address = buffer.address + offset
                written[symbol] = Tensor.borrow(address, layout, buffer.device, buffer, False)
        return written

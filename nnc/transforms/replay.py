"""The backward pass of a tape: derived by the compiler's autodiff, and run a command at a time.

A training loop records the same entries in every step, so its backward pass is derived only once.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from nnc.commands.framework.base import Command
from nnc.compiler.autodiff import differentiate
from nnc.core.creation import zeros
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.core.shapes import Spec, concrete
from nnc.core.tensor import Tensor, allocator
from nnc.execute import cmd_exec
from nnc.ir.emitter import NameSupply
from nnc.ir.function import Function
from nnc.ir.interpreter import dense_layout
from nnc.ir.nodes import Node
from nnc.ir.values import Value
from nnc.ir.views import View
from nnc.transforms.steps import CONSTANT, Entry

# The register that stays empty, for a slot that has no operand.
_EMPTY = 0


class _Instruction(NamedTuple):
    operation: Command | View
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    layouts: tuple[Layout | None, ...]
    backend: str | None
    dead: tuple[int, ...]
    """The registers that nothing reads afterwards."""


@dataclasses.dataclass(frozen=True)
class Program:
    """Instructions over a list of registers, each of which holds a tensor while that is live."""

    instructions: Sequence[_Instruction]
    register_count: int
    saved: Sequence[tuple[int, int]]
    """A register, and the position among the tape's saved tensors of what it starts with."""
    placeholders: Sequence[tuple[int, Spec]]
    """The registers of operands that were not saved, since only their specs matter."""
    results: Sequence[int]

    def run(self, saved: list[Tensor], device: str, crosses_devices: bool) -> list[Tensor]:
        """Returns the gradients. It empties `saved`, to free each tensor after its last use."""
        registers: list[Tensor | None] = [None] * self.register_count
        for register, position in self.saved:
            registers[register] = saved[position]
        saved.clear()
        for register, spec in self.placeholders:
            registers[register] = _placeholder(spec, device)
        for instruction in self.instructions:
            _run(instruction, registers, device, crosses_devices)
        return [gradient for i in self.results if (gradient := registers[i]) is not None]


def _run(
    instruction: _Instruction, registers: list[Tensor | None], device: str, crosses_devices: bool
) -> None:
    operation, inputs, outputs, layouts, backend, dead = instruction
    operands = [registers[register] for register in inputs]
    if operation.is_view:
        assert operands[0] is not None
        registers[outputs[0]] = _view(operation, operands[0])
    else:
        if crosses_devices:
            # Saved operands come last, and lie on the device on which the forward ran.
            device = next((x.device for x in reversed(operands) if x is not None), device)
            operands = [None if x is None else x.to(device) for x in operands]
        results = [layout and allocator(layout, device, recycles=True)() for layout in layouts]
        cmd_exec(operation, operands, results, backend=backend)
        for register, result in zip(outputs, results, strict=True):
            registers[register] = result
    for register in dead:
        registers[register] = None


def _view(view: View, source: Tensor) -> Tensor:
    while not (viewed := view.apply(source.layout, {})):
        source = source.copy()  # every view applies to a row-major tensor
    return Tensor(source.storage, viewed[0], source.offset + viewed[1], source.writable)


def _placeholder(spec: Spec, device: str) -> Tensor:
    return _zero(spec.dtype, device).expand(concrete(spec.shape))


@functools.cache
def _zero(dtype: DType, device: str) -> Tensor:
    return zeros((), dtype, device).read_only()


@functools.lru_cache(maxsize=32)
def backward_program(entries: tuple[Entry, ...], loss: int, wrt: tuple[int, ...]) -> Program:
    values: list[Value | None] = []
    saved: list[Value | None] = []
    nodes, backends = [], {}
    for step, numbers in entries:
        padded = (*numbers, *[CONSTANT] * len(step.inputs))
        inputs = tuple(
            spec and (Value("constant", spec) if number == CONSTANT else values[number])
            for spec, number in zip(step.inputs, padded, strict=False)
        )
        name = step.operation.name
        outputs = tuple(spec and Value(name, spec) for spec in step.outputs)
        values += outputs
        saved += [(inputs + outputs)[position] for position in step.saved]
        if inputs:
            nodes.append(Node(step.operation, inputs, outputs))
        if step.backend and not step.operation.is_view:
            backends[step.operation.forward] = step.backend

    targets = [value for number in wrt if (value := values[number])]
    result = None if loss == CONSTANT else values[loss]
    result = result or Value("constant", Spec((), DType.FLOAT32))
    forward = Function({}, (), nodes, {}, {}, {}, {})
    whole, gradients = differentiate(forward, result, targets, NameSupply(()))
    return _assemble(whole.nodes[len(nodes) :], saved, gradients, backends)


def _assemble(
    nodes: Sequence[Node],
    saved: Sequence[Value | None],
    gradients: Sequence[Value],
    backends: dict[Any, str],
) -> Program:
    """Eliminates dead code, and finds where each value dies, in one pass from the end."""
    registers: dict[Value | None, int] = {None: _EMPTY}

    def register(value: Value | None) -> int:
        return registers.setdefault(value, len(registers))

    results = list(map(register, gradients))
    instructions, computed = [], set()
    for node in reversed(nodes):
        if any(value in registers for value in node.results):
            first_new = len(registers)
            inputs, outputs = (tuple(map(register, side)) for side in node[1:])
            layouts = tuple(value and dense_layout(value) for value in node.outputs)
            backend = None if node.operation.is_view else backends.get(node.operation.forward)
            dead = tuple(range(first_new, len(registers)))
            instructions.append(
                _Instruction(node.operation, inputs, outputs, layouts, backend, dead)
            )
            computed.update(node.results)
    positions = {value: position for position, value in enumerate(saved)}
    given = [(number, v) for v, number in registers.items() if v and v not in computed]
    return Program(
        instructions[::-1],
        len(registers),
        [(number, positions[value]) for number, value in given if value in positions],
        [(number, value.spec) for number, value in given if value not in positions],
        results,
    )

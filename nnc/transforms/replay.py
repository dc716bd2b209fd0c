"""The backward pass of a tape: derived by the compiler's autodiff, and run a command at a time.

A training loop records the same entries in every step, so its backward pass is derived only once.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from nnc.commands.framework.base import Command
from nnc.compiler.gradients.autodiff import differentiate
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


Registers: TypeAlias = list[Tensor | None]


class _Instruction(NamedTuple):
    compute: Callable[[Registers], Sequence[Tensor | None]]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    dead: tuple[int, ...]
    """The registers that nothing reads afterwards."""


@dataclasses.dataclass(frozen=True)
class Program:
    """Instructions over a list of registers, each of which holds a tensor while that is live."""

    instructions: Sequence[_Instruction]
    saved: Sequence[tuple[int, int]]
    """A register, and the position among the tape's saved tensors of what it starts with."""
    initial: Registers
    """Holds a placeholder for each operand that was not saved, since only its spec matters."""
    results: Sequence[int]

    def run(self, saved: list[Tensor]) -> list[Tensor]:
        """Returns the gradients. It empties `saved`, to free each tensor after its last use."""
        registers = self.initial.copy()
        for register, position in self.saved:
            registers[register] = saved[position]
        saved.clear()
        read = registers.__getitem__
        for compute, inputs, outputs, dead in self.instructions:
            for register, result in zip(outputs, compute([*map(read, inputs)]), strict=True):
                registers[register] = result
            for register in dead:
                registers[register] = result = None
        return [gradient for i in self.results if (gradient := registers[i]) is not None]


class Placement(NamedTuple):
    device: str
    """The device of the loss."""
    crosses_devices: bool


def _viewing(view: View) -> Callable[[Any], Sequence[Tensor]]:
    apply = functools.lru_cache(maxsize=2)(lambda layout: view.apply(layout, {}))

    def compute(operands: list[Tensor]) -> Sequence[Tensor]:
        (source,) = operands
        while not (viewed := apply(source.layout)):
            source = source.copy()  # every view applies to a row-major tensor
        return [Tensor(source.storage, viewed[0], source.offset + viewed[1], source.writable)]

    return compute


def _executing(
    command: Command, layouts: Sequence[Layout | None], backend: str | None, place: Placement
) -> Callable[[Registers], Sequence[Tensor | None]]:
    def on(device: str) -> Callable[[Registers], Sequence[Tensor | None]]:
        allocators = [layout and allocator(layout, device, recycles=True) for layout in layouts]
        return lambda operands: cmd_exec(
            command, operands, [new and new() for new in allocators], backend=backend
        )

    def on_device_of_operands(operands: Registers) -> Sequence[Tensor | None]:
        # Saved operands come last, and lie on the device on which the forward ran.
        device = next((x.device for x in reversed(operands) if x is not None), place.device)
        return on(device)([None if x is None else x.to(device) for x in operands])

    return on_device_of_operands if place.crosses_devices else on(place.device)


def _placeholder(spec: Spec, device: str) -> Tensor:
    return _zero(spec.dtype, device).expand(concrete(spec.shape))


@functools.cache
def _zero(dtype: DType, device: str) -> Tensor:
    return zeros((), dtype, device).read_only()


@functools.lru_cache(maxsize=32)
def backward_program(
    entries: tuple[Entry, ...], loss: int, wrt: tuple[int, ...], place: Placement
) -> Program:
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
    return _assemble(whole.nodes[len(nodes) :], saved, gradients, backends, place)


def _assemble(
    nodes: Sequence[Node],
    saved: Sequence[Value | None],
    gradients: Sequence[Value],
    backends: dict[Any, str],
    place: Placement,
) -> Program:
    """Eliminates dead code, and finds where each value dies, in one pass from the end."""
    registers: dict[Value | None, int] = {None: _EMPTY}

    def register(value: Value | None) -> int:
        return registers.setdefault(value, len(registers))

    results = list(map(register, gradients))
    instructions, computed = [], set()
    compute: Callable[[Registers], Sequence[Tensor | None]]
    for node in reversed(nodes):
        if any(value in registers for value in node.results):
            first_new = len(registers)
            inputs, outputs = (tuple(map(register, side)) for side in node[1:])
            if (operation := node.operation).is_view:
                compute = _viewing(operation)
            else:
                layouts = [value and dense_layout(value) for value in node.outputs]
                compute = _executing(operation, layouts, backends.get(operation.forward), place)
            dead = tuple(range(first_new, len(registers)))
            instructions.append(_Instruction(compute, inputs, outputs, dead))
            computed.update(node.results)
    positions = {value: position for position, value in enumerate(saved)}
    initial = [
        _placeholder(v.spec, place.device) if v and not (v in computed or v in positions) else None
        for v in registers
    ]
    loaded = [(number, positions[v]) for v, number in registers.items() if v in positions]
    return Program(instructions[::-1], loaded, initial, results)

"""Runs a function, through one executable for each combination of argument layouts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from nnc.backends.base import Backend, find_backend, on_new_implementation
from nnc.backends.queues import Queue
from nnc.backends.scratch import ScratchPool
from nnc.backends.streams import Stream
from nnc.compiler.executable import Executable, buffer_table
from nnc.compiler.passes.dead_code import eliminate_dead_code
from nnc.compiler.pipeline import Optimised, in_mode, optimise
from nnc.compiler.scheduler import Analysis, schedule
from nnc.core import dims
from nnc.core.devices import as_device
from nnc.core.dtypes import DType
from nnc.core.errors import DeviceError, GraphError, brief
from nnc.core.layout import Layout
from nnc.core.shapes import concrete
from nnc.core.tensor import Tensor
from nnc.ir.function import Function
from nnc.ir.values import Kind, Value, variable_of
from nnc.runtime.constants import ConstantPool
from nnc.runtime.inputs import InputSizes, Signature
from nnc.runtime.store import ParameterStore

# How many executables a plan keeps. The least recently used one is dropped first.
MOST_SPECIALISATIONS = 32

Arguments: TypeAlias = dict[Value, Tensor]


class Options(NamedTuple):
    """The arguments of `Graph.compile`."""

    device: str
    backend: str | None
    optimize: bool


class DryRun(NamedTuple):
    """An executable with buffers of its own, which can be run in parts without side effects."""

    schedule: Executable
    buffers: list[Tensor]
    queue: Queue


class StepRunner(Protocol):
    """Does what must happen around each run of a function that overwrites variables."""

    def run(self, executor: Executor, arguments: Callable[[], Arguments]) -> list[Tensor]: ...

    def prepare_dry_run(self) -> None: ...


@dataclass(slots=True)
class _Specialisation:
    executable: Executable
    bound: tuple[object, list[Tensor], list[int]] = (None, [], [])
    """The pool's table when the constants were fetched, their tensors, and their addresses."""


class Executor:
    """Callers must go through the parameter store, which keeps the variables consistent."""

    def __init__(self, function: Function, store: ParameterStore, options: Options) -> None:
        if not isinstance(options.optimize, bool | int):
            raise GraphError(f"optimize must be true or false, found {brief(options.optimize)}")
        self.device = as_device(options.device)
        self.backend = find_backend(options.backend, self.device)
        self.source = source = in_mode(eliminate_dead_code(function), training=False)
        """The function before optimisation."""
        self.function, folded, self.replacements = (
            optimise(source, self.backend) if options.optimize else Optimised(source, (), {})
        )
        self.updated = list(map(variable_of, source.aliases.values()))
        self.latest: Executable | None = None

        operands = (value for node in (*folded, *self.function.nodes) for value in node.operands)
        read = dict.fromkeys(
            [*operands, *self.function.outputs.values(), *self.function.aliases.values()]
        )
        self.signature = Signature(source.inputs, (v for v in read if v.kind is Kind.INPUT))
        self._captured = {
            v: v.variable for v in read if v.variable and v.kind in (Kind.BOUND, Kind.UPDATED)
        }
        weights = read.keys() - self._captured.keys()
        self._constants = ConstantPool(folded, weights, self.device, options.backend)
        self._store, self._queue = store, self.backend.queue(self.device)
        self._arenas = ScratchPool()
        # The cache must not refer to `self`: a cycle would delay freeing a dropped plan's memory.
        specialise = functools.partial(_specialise, Analysis(self.function), self.backend)
        self._specialisations = functools.lru_cache(MOST_SPECIALISATIONS)(specialise)
        on_new_implementation(self._forget_executables)
        if not source.dimensions:
            # Row-major inputs are the likeliest, so the first run should find its weights packed.
            store.read(lambda: self._bind(self._for_row_major({})))

    def run(self, arguments: Arguments, stream: Stream | None = None) -> list[Tensor]:
        """Small runs spend most of their time here, so this avoids needless calls."""
        tensors, device = dict(arguments), self.device
        for value, variable in self._captured.items():
            tensors[value] = variable.tensor
        layouts, addresses = [], []
        for value, tensor in tensors.items():
            if tensor.device != device:
                tensors[value] = tensor = self._on_device(value, tensor)
            layouts.append((value, tensor.layout))
            addresses.append(tensor.address)
        chosen = self._specialisations(*layouts)
        self.latest = executable = chosen.executable
        _, constants, constant_addresses = self._bind(chosen)
        program, arena_bytes = executable.program, executable.arena_bytes
        results = [Tensor.allocate(layout, device) for layout in executable.outputs]
        outputs = [result.address for result in results]
        if stream is None:
            arena, age = self._arenas.take(arena_bytes, device)
            table = buffer_table(arena.address, addresses, outputs, constant_addresses)
            program.run(table, self._queue)
            self._arenas.give_back(arena, age)
            return results
        table = buffer_table(0, addresses, outputs, constant_addresses)  # streams own their arenas
        if status := stream.submit(
            program.handle, table, arena_bytes, (tensors, results, constants)
        ):
            raise program.failure(status)
        return results

    def executable_for(self, sizes: Mapping[str, int]) -> Executable:
        return self._for_row_major(sizes).executable

    def dry_run(self, arguments: Arguments) -> DryRun:
        tensors = arguments | {
            value: variable.tensor.copy(self.device)
            if value.kind is Kind.UPDATED
            else variable.tensor
            for value, variable in self._captured.items()
        }
        tensors = {value: self._on_device(value, tensor) for value, tensor in tensors.items()}
        chosen = self._for_layouts({value: tensor.layout for value, tensor in tensors.items()})
        executable = chosen.executable
        layouts = (Layout.dense((executable.arena_bytes,), DType.UINT8), *executable.outputs)
        arena, *results = (Tensor.allocate(layout, self.device) for layout in layouts)
        buffers = buffer_table(arena, tensors.values(), results, self._bind(chosen)[1])
        return DryRun(executable, buffers, self._queue)

    def _for_row_major(self, sizes: Mapping[str, int]) -> _Specialisation:
        layouts = {
            v: Layout.dense(concrete(tuple(dims.evaluate(n, sizes) for n in v.shape)), v.dtype)
            for v in (*self.source.inputs.values(), *self._captured)
        }
        for value in filter(lambda value: value.kind is Kind.BOUND, self._captured):
            layouts[value] = self._on_device(value, variable_of(value).tensor).layout
        return self._for_layouts(layouts)

    def _for_layouts(self, layouts: Mapping[Value, Layout]) -> _Specialisation:
        chosen = self._specialisations(*layouts.items())
        self.latest = chosen.executable
        return chosen

    def _bind(self, chosen: _Specialisation) -> tuple[object, list[Tensor], list[int]]:
        table, bound = self._constants.table(self._store.version), chosen.bound
        if bound[0] is not table:
            tensors = self._constants.fetch(table, chosen.executable.constants)
            chosen.bound = bound = (table, tensors, [tensor.address for tensor in tensors])
        return bound

    def _on_device(self, value: Value, tensor: Tensor) -> Tensor:
        if tensor.device not in ("cpu", self.device):
            raise DeviceError(
                f"{value.name!r} is on {tensor.device}, but the plan is on {self.device}"
            )
        return tensor.to(self.device)

    def _forget_executables(self) -> None:
        self._specialisations.cache_clear()
        self.latest = None


def _specialise(
    analysis: Analysis, backend: Backend, *arguments: tuple[Value, Layout]
) -> _Specialisation:
    layouts = dict(arguments)
    sizes = InputSizes(analysis.function.inputs.values(), layouts)
    return _Specialisation(schedule(analysis, layouts, sizes, backend))

"""Runs a function, through one executable for each combination of argument layouts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeAlias

from nnc.backends.base import find_backend, on_new_implementation
from nnc.backends.queues import Queue
from nnc.backends.scratch import ScratchPool
from nnc.backends.streams import Stream, require_stream
from nnc.compiler.executable import Executable, buffer_table
from nnc.compiler.passes.bodies import transform_bodies
from nnc.compiler.passes.dead_code import eliminate_dead_code
from nnc.compiler.passes.recomputation import recompute_activations
from nnc.compiler.pipeline import Optimised, in_mode, optimise
from nnc.compiler.stages import split_into_stages
from nnc.compiler.state import can_check_late, lower_states
from nnc.core import dims, recording
from nnc.core.devices import as_device
from nnc.core.dims.evaluation import look_up
from nnc.core.dtypes import DType
from nnc.core.errors import DeviceError, GraphError, brief
from nnc.core.layout import Layout
from nnc.core.recording import recorders
from nnc.core.shapes import concrete
from nnc.core.tensor import Tensor
from nnc.ir.dimensions import definitions
from nnc.ir.function import Function
from nnc.ir.values import Kind, Value, variable_of
from nnc.runtime import states
from nnc.runtime.constants import ConstantPool
from nnc.runtime.inputs import Signature
from nnc.runtime.specialisation import MOST_SPECIALISATIONS, Specialisation, Specialiser
from nnc.runtime.stages import HostWork, StageRunner, with_host_work_done
from nnc.runtime.store import ParameterStore

Arguments: TypeAlias = dict[Value, Tensor]


class Options(NamedTuple):
    """The arguments of `Graph.compile`."""

    device: str
    backend: str | None
    optimize: bool
    recompute: bool = False


class DryRun(NamedTuple):
    """An executable with buffers of its own, which can be run in parts without side effects."""

    schedule: Executable
    buffers: list[Tensor]
    queue: Queue
    overwritten: list[Tensor]
    """The states among the buffers whose contents a run replaces."""
    computed: Mapping[str, int]
    """The sizes that the computed dimensions have for these inputs."""
    on_host: Mapping[Value, HostWork]
    """The branches and loops that the host drives, of which the executable only copies results."""


class StepRunner(Protocol):
    """Does what must happen around each run of a function that overwrites variables."""

    def run(self, executor: Executor, arguments: Callable[[], Arguments]) -> list[Tensor]: ...

    def prepare_dry_run(self) -> None: ...


class Executor:
    """Callers must go through the parameter store, which keeps the variables consistent."""

    def __init__(self, function: Function, store: ParameterStore, options: Options) -> None:
        if not isinstance(options.optimize, bool | int):
            raise GraphError(f"optimize must be true or false, found {brief(options.optimize)}")
        self.device = as_device(options.device)
        self.backend = find_backend(options.backend, self.device)
        self.source = source = in_mode(eliminate_dead_code(function), training=False)
        """The function before optimisation."""
        if definitions(source.nodes):  # so that bodies which the host drives can pack their weights
            source = eliminate_dead_code(transform_bodies(source, lambda body: body, on_host=True))
        optimised, folded, self.replacements = (
            optimise(source, self.backend) if options.optimize else Optimised(source, (), {})
        )
        if options.recompute:
            optimised = recompute_activations(optimised)
        self.options = options
        self.function, self.states = lower_states(optimised, self.backend)
        self.stages = split_into_stages(self.function)
        """Empty unless the function uses computed dimensions."""
        self.overwrites_state = any(slot.is_overwritten for slot in self.states)
        growing = (slot.state for slot in self.states if slot.growing_axis is not None)
        self.appends = {state.value: state.update for state in growing if state.update}
        """The states that grow in place, with their updates. Those end the results of a run."""
        self.updated = list(map(variable_of, source.aliases.values()))

        operands = (value for node in (*folded, *self.function.nodes) for value in node.operands)
        read = dict.fromkeys(
            [*operands, *self.function.outputs.values(), *self.function.aliases.values()]
        )
        self.signature = Signature(source.inputs, (v for v in read if v.kind is Kind.INPUT))
        self._captured = {
            v: v.variable for v in read if v.variable and v.kind in (Kind.BOUND, Kind.UPDATED)
        }
        weights = read.keys() - self._captured.keys()
        store.adopt(function.parameters)
        self._constants = ConstantPool(folded, weights, store.root, self.device, options.backend)
        self._store, self._queue = store, self.backend.queue(self.device)
        if can_check_late(self.function, self.states):
            self._queue = self._queue.with_late_checks()
        self._arenas = ScratchPool()
        self.latest: Executable | None = None
        self._stage_runner = StageRunner(self.stages, self.appends, self.device, self.variant)
        self._forget_executables()
        on_new_implementation(self._forget_executables)
        if not source.dimensions:
            # Row-major inputs are the likeliest, so the first run should find its weights packed.
            store.read(lambda: self._bind(self._for_row_major({})))

    def variant(self, function: Function) -> Executor:
        """An executor that takes turns with this one, and so shares its working memory."""
        other = Executor(function, self._store, self.options)
        other._arenas = self._arenas
        return other

    def arguments(self, inputs: object, stream: Stream | None = None) -> Arguments:
        """Checks what a user has passed to a run, and returns the tensors of its inputs."""
        if stream is not None:
            require_stream(stream, self.device)
        return self.signature.bind({} if inputs is None else inputs)

    def run(self, arguments: Arguments, stream: Stream | None = None) -> list[Tensor]:
        """Small runs spend most of their time here, so this avoids needless calls."""
        if recorders and (recorder := recording.current()):
            kept = (
                value.variable.contents.kept for value in self.source.variables if value.variable
            )
            recorder.before_run([*arguments.values(), *(x for x in kept if isinstance(x, Tensor))])
        tensors, device = dict(arguments), self.device
        for value, variable in self._captured.items():
            tensors[value] = variable.tensor
        layouts, addresses = [], []
        for value, tensor in tensors.items():
            if tensor.device != device:
                tensors[value] = tensor = self._on_device(value, tensor)
            layouts.append((value, tensor.layout))
            addresses.append(tensor.address)
        if self.stages:
            sizes = self._specialiser.sizes(dict(layouts))
            results, self.latest = self._stage_runner.run(self._launch, tensors, sizes, stream)
            return results
        chosen = self._specialisations(*layouts)
        if not self.appends:
            return self._launch(chosen, tensors, addresses, stream)
        grown = states.make_room(tensors, self.appends, self.function.aliases, chosen.executable)
        results = self._launch(chosen, tensors, [x.address for x in tensors.values()], stream)
        return [*results, *(grown[update] for update in self.appends.values())]

    def executable_for(self, sizes: Mapping[str, int]) -> Executable:
        """All of the function as one executable. `sizes` must include the computed dimensions."""
        return self._for_row_major(sizes).executable

    def initial_state(self, inputs: Arguments, sizes: Mapping[str, int] | None = None) -> Arguments:
        """New tensors for the states, as a session's first run on `inputs` reads them."""
        given = self._specialiser.sizes({value: each.layout for value, each in inputs.items()})
        if not sizes:
            return states.initial_tensors(self.states, given.of_inputs, self.device)
        own = {name: size for name, size in sizes.items() if name not in given.of_inputs}
        slots = [states.resized(slot, own) for slot in self.states]
        known = {**states.initial_sizes(self.states), **own, **given.of_inputs}
        return states.initial_tensors(slots, known, self.device)

    def on_device(self, tensors: Arguments) -> Arguments:
        return {value: self._on_device(value, tensor) for value, tensor in tensors.items()}

    def dry_run(self, arguments: Arguments) -> DryRun:
        captured = {
            value: variable.tensor.copy(self.device)
            if value.kind is Kind.UPDATED
            else variable.tensor
            for value, variable in self._captured.items()
        }
        tensors = self.on_device(arguments | captured)
        rehearsed: dict[Value, HostWork] = {}
        if self.stages:  # which can be one executable, once a run has shown their sizes
            sizes = self._specialiser.sizes({value: x.layout for value, x in tensors.items()})
            given = set(sizes)
            self._stage_runner.run(self._launch, tensors, sizes, None, rehearsed)
            computed = {name: size for name, size in sizes.items() if name not in given}
            function, from_host = with_host_work_done(self.function, rehearsed)
            tensors |= from_host
            chosen = Specialiser(function, self.states, self.backend).specialise(
                *((value, x.layout) for value, x in tensors.items()),
                computed=tuple(computed.items()),
            )
        else:
            computed, chosen = {}, self._for_tensors(tensors)
        executable = chosen.executable
        for value, layout in zip(self.function.aliases.values(), executable.aliases, strict=True):
            tensors[value] = states.with_room(tensors[value], layout.nbytes)
        layouts = (Layout.dense((executable.arena_bytes,), DType.UINT8), *executable.outputs)
        arena, *results = (Tensor.allocate(layout, self.device) for layout in layouts)
        buffers = buffer_table(arena, tensors.values(), results, self._bind(chosen)[1])
        overwritten = [tensors[slot.state.value] for slot in self.states if slot.is_overwritten]
        return DryRun(executable, buffers, self._queue, overwritten, computed, rehearsed)

    def _launch(
        self,
        chosen: Specialisation,
        tensors: Arguments,
        addresses: list[int],
        stream: Stream | None,
    ) -> list[Tensor]:
        device = self.device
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

    def _for_row_major(self, sizes: Mapping[str, int]) -> Specialisation:
        def shape(value: Value) -> tuple[int, ...]:
            return concrete(dims.substitute(value.shape, sizes))

        layouts = {v: Layout.dense(shape(v), v.dtype) for v in self.source.inputs.values()}
        layouts |= {slot.state.value: slot.layout(shape(slot.state.value)) for slot in self.states}
        for value, variable in self._captured.items():
            layouts[value] = Layout.dense(shape(value), value.dtype)
            if value.kind is Kind.BOUND:
                layouts[value] = self._on_device(value, variable.tensor).layout
        if not self.stages:
            return self._for_layouts(layouts)
        names = (name for stage in self.stages for name in stage.uses)
        computed = tuple((name, concrete([look_up(name, sizes)])[0]) for name in names)
        return self._specialiser.specialise(*layouts.items(), computed=computed)

    def _for_tensors(self, tensors: Arguments) -> Specialisation:
        return self._for_layouts({value: tensor.layout for value, tensor in tensors.items()})

    def _for_layouts(self, layouts: Mapping[Value, Layout]) -> Specialisation:
        chosen = self._specialisations(*layouts.items())
        self.latest = chosen.executable
        return chosen

    def _bind(self, chosen: Specialisation) -> tuple[object, list[Tensor], list[int]]:
        keys, bound = self._constants.keys(self._store.root.version), chosen.constants.current
        if bound[0] is not keys:
            tensors = self._constants.fetch(keys, chosen.executable.constants)
            chosen.constants.current = bound = (keys, tensors, [each.address for each in tensors])
        return bound

    def _on_device(self, value: Value, tensor: Tensor) -> Tensor:
        if tensor.device not in ("cpu", self.device):
            raise DeviceError(
                f"{value.name!r} is on {tensor.device}, but the plan is on {self.device}"
            )
        return self._queue.upload(tensor, self.device)

    def _forget_executables(self) -> None:
        # The cache must not refer to `self`: a cycle would delay freeing a dropped plan's memory.
        self._specialiser = Specialiser(self.function, self.states, self.backend)
        cache = functools.lru_cache(MOST_SPECIALISATIONS)
        self._specialisations = cache(self._specialiser.specialise)
        self._stage_runner.forget_executables(self.states, self.backend)
        self.latest = None

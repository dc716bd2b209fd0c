"""Turns nodes into one program, for inputs of known layouts."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from nnc.backends.base import Backend, on_new_implementation
from nnc.backends.builder import SCRATCH, Routine
from nnc.backends.program import Placed, Program
from nnc.commands.base import Call, Command
from nnc.commands.communication import data_transfer
from nnc.core import dims
from nnc.core.dtypes import DType
from nnc.core.errors import Error
from nnc.core.layout import Layout
from nnc.core.shapes import Spec, concrete
from nnc.graph import arena
from nnc.graph.arena import Block
from nnc.graph.symbols import Node, Symbol, resolve
from nnc.graph.views import View
from nnc.graph.weights import Need

ARENA = 0
# Memory is a block of the arena, a numbered buffer of the program, or a fixed tensor.
Memory: TypeAlias = "Block | int | Need"


@dataclass(frozen=True, slots=True)
class Schedule:
    """A program over these buffers: the arena, the given tensors, the outputs, then the needs."""

    program: Program
    arena_bytes: int
    outputs: list[Layout]
    needs: list[Need]
    tasks: list[Task]
    """What each part of the program does."""


class Task(NamedTuple):
    node: Node
    """A view's node, or one made up for an output, stands for the copy that it needs."""
    call: Call
    outputs: tuple[Layout | None, ...]


class Value(NamedTuple):
    memory: Memory
    offset: int
    """In bytes."""
    layout: Layout


def schedule(
    nodes: Sequence[Node],
    given: Mapping[Symbol, Layout],
    outputs: Sequence[Symbol],
    sizes: Mapping[str, int],
    backend: Backend,
    updates: Sequence[Node] = (),
) -> Schedule:
    """`given` has what each run brings. Any other symbol that no node writes is fixed.

    `updates` overwrite given symbols. They come last, and once they begin a run cannot be stopped.
    """
    scheduler = _Scheduler(given, outputs, sizes, backend, _last_reads([*nodes, *updates], outputs))
    scheduler.add(nodes, 0)
    layouts = scheduler.deliver_outputs()
    stoppable = scheduler.call_count
    scheduler.add(updates, len(nodes))
    return scheduler.finish(layouts, stoppable)


class _Scheduler:
    def __init__(
        self,
        given: Mapping[Symbol, Layout],
        outputs: Sequence[Symbol],
        sizes: Mapping[str, int],
        backend: Backend,
        last_reads: Mapping[Symbol, int],
    ) -> None:
        self._backend = backend
        self._sizes = sizes
        self._values = {
            symbol: Value(buffer, 0, layout)
            for buffer, (symbol, layout) in enumerate(given.items(), 1)
        }
        self._outputs = dict(enumerate(outputs, 1 + len(given)))
        self._first_need = 1 + len(given) + len(outputs)
        self._destinations = {symbol: buffer for buffer, symbol in self._outputs.items()}
        self._last_reads = last_reads
        self._needed_until: dict[Block, int] = {}
        self._calls: list[tuple[str, Routine, list[Value | None]]] = []
        self._tasks: list[Task] = []

    @property
    def call_count(self) -> int:
        return len(self._calls)

    def add(self, nodes: Sequence[Node], first_index: int) -> None:
        for index, node in enumerate(nodes, first_index):
            try:
                if isinstance(node.operation, View):
                    self._add_view(node, node.operation)
                else:
                    self._add_command(node, node.operation.sized(self._sizes), index)
            except Error as error:
                raise error.within(node.title) from None

    def deliver_outputs(self) -> list[Layout]:
        """Copies those that no node has written straight into their buffers."""
        layouts = []
        for buffer, symbol in self._outputs.items():
            value = self._value(symbol)
            layouts.append(Layout.dense(value.layout.shape, symbol.dtype))
            if value.memory != buffer:
                node = Node(data_transfer(), (symbol,), (symbol,))
                self._copy(node, f"output {symbol.name!r}", Value(buffer, 0, layouts[-1]), value)
        return layouts

    def finish(self, outputs: list[Layout], stoppable: int) -> Schedule:
        arena_bytes = arena.place(list(self._needed_until))
        needs: dict[Hashable, tuple[int, Need]] = {}

        def place(value: Value | None) -> tuple[int, int]:
            if value is None:
                return ARENA, 0
            if isinstance(value.memory, Block):
                return ARENA, value.memory.offset + value.offset
            if isinstance(value.memory, Need):
                new = (self._first_need + len(needs), value.memory)
                return needs.setdefault(value.memory.key, new)[0], value.offset
            return value.memory, value.offset

        parts = [
            Placed(title, routine, list(map(place, values)))
            for title, routine, values in self._calls
        ]
        program = Program(parts, stoppable_parts=stoppable)
        fixed = [need for _, need in needs.values()]
        return Schedule(program, arena_bytes, outputs, fixed, self._tasks)

    def _value(self, symbol: Symbol) -> Value:
        return self._values.get(symbol) or Value(
            Need(symbol), 0, Layout.dense(concrete(symbol.shape), symbol.dtype)
        )

    def _allocate(self, nbytes: int, needed_until: int) -> Block:
        block = Block(nbytes, len(self._calls), len(self._calls))
        self._needed_until[block] = needed_until
        return block

    def _add_view(self, node: Node, view: View) -> None:
        (source,), (result,) = node.inputs, node.outputs
        assert source
        assert result
        value = self._value(source)
        if not (viewed := view.apply(value.layout, self._sizes)):
            layout = Layout.dense(value.layout.shape, source.dtype)
            copy = Value(self._allocate(layout.nbytes, self._last_reads[result]), 0, layout)
            self._copy(node, node.title, copy, value)
            value, viewed = copy, view.apply(layout, self._sizes)
        assert viewed
        self._values[result] = Value(
            value.memory, value.offset + viewed[1] * source.dtype.itemsize, viewed[0]
        )

    def _add_command(self, node: Node, command: Command, index: int) -> None:
        inputs = [symbol and self._value(symbol) for symbol in node.inputs]
        layouts = [value and value.layout for value in inputs]
        wanted = tuple(symbol and self._sized(symbol.spec) for symbol in node.outputs)
        call = resolve(command, tuple(layout and layout.spec for layout in layouts), wanted)
        outputs: list[Value | None] = []
        for position, (symbol, spec) in enumerate(zip(node.outputs, call.outputs, strict=True)):
            if symbol is None or spec is None:
                outputs.append(None)
                continue
            if symbol in self._values:  # an update, in place
                outputs.append(self._values[symbol])
                continue
            shape, memory = concrete(spec.shape), self._destinations.get(symbol)
            order = None if memory else self._backend.preferred_order(command, layouts, len(shape))
            layout = Layout.dense(shape, spec.dtype, order)
            if memory is None:
                block = self._reusable(call, position, layout, inputs, index) or self._allocate(
                    layout.nbytes, index
                )
                self._needed_until[block] = self._last_reads.get(symbol, -1)
                self._values[symbol] = Value(block, 0, layout)
            else:
                self._values[symbol] = Value(memory, 0, layout)
            outputs.append(self._values[symbol])
        self._emit(node, f"{node.title}: {command.title}", call, inputs, outputs)

    def _sized(self, spec: Spec) -> Spec:
        return Spec(tuple(dims.evaluate(size, self._sizes) for size in spec.shape), spec.dtype)

    def _reusable(
        self, call: Call, output: int, layout: Layout, inputs: list[Value | None], index: int
    ) -> Block | None:
        """A block that is read for the last time here, in a way that lets `output` replace it."""
        for block in (value.memory for value in inputs if value):
            if not isinstance(block, Block) or (self._needed_until[block], block.nbytes) != (
                index,
                layout.nbytes,
            ):
                continue
            if all(
                call.may_share(output, position)
                and value.offset == 0
                and layout.same_places(value.layout)
                for position, value in enumerate(inputs)
                if value and value.memory is block
            ):
                return block
        return None

    def _copy(self, node: Node, title: str, target: Value, source: Value) -> None:
        call = resolve(data_transfer(), (source.layout.spec,), None)
        self._emit(node, title, call, [source], [target])

    def _emit(
        self,
        node: Node,
        title: str,
        call: Call,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value | None],
    ) -> None:
        constants = tuple(
            index for index, value in enumerate(inputs) if value and isinstance(value.memory, Need)
        )
        layouts = (
            tuple(value and value.layout for value in values) for values in (inputs, outputs)
        )
        routine, used = _prepare(self._backend, call, *layouts, constants)
        values = [None, *inputs, *outputs]
        if routine.scratch_bytes:
            values[SCRATCH] = Value(self._allocate(routine.scratch_bytes, -1), 0, _BYTES)
        for pack in routine.packs:
            source = values[pack.source]
            assert source
            assert isinstance(source.memory, Need)
            values.append(Value(Need(source.memory.symbol, source.offset, pack), 0, pack.layout))
        # What no step touches need not be kept: weights that are only read as packs, or the input
        # of a frozen layer, of which its backward needs only the shape.
        values = [value if buffer in used else None for buffer, value in enumerate(values)]
        for value in values:
            if value and isinstance(value.memory, Block):
                value.memory.last = len(self._calls)
        self._calls.append((title, routine, values))
        self._tasks.append(Task(node, call, tuple(value and value.layout for value in outputs)))


_BYTES = Layout.dense((), DType.UINT8)


def _last_reads(nodes: Sequence[Node], outputs: Collection[Symbol]) -> dict[Symbol, int]:
    """The last node that reads each symbol, itself or through a view."""
    last = dict.fromkeys(outputs, len(nodes))
    for index, node in reversed(list(enumerate(nodes))):
        result = node.outputs[0] if isinstance(node.operation, View) else None
        read = last[result] if result else index
        for symbol in filter(None, node.inputs):
            last[symbol] = max(last.get(symbol, read), read)
    return last


@functools.lru_cache(maxsize=4096)
def _prepare(
    backend: Backend,
    call: Call,
    inputs: tuple[Layout | None, ...],
    outputs: tuple[Layout | None, ...],
    constants: tuple[int, ...],
) -> tuple[Routine, set[int]]:
    """A routine, and the buffers that its steps touch."""
    routine = backend.prepare(call, inputs, outputs, constants)
    return routine, {region.buffer for step in routine.steps for region in step.operands if region}


on_new_implementation(_prepare.cache_clear)

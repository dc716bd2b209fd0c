"""Turns nodes into one program, for inputs of known layouts."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from nnc.backends.base import Backend
from nnc.backends.builder import SCRATCH, Routine
from nnc.backends.program import Placed, Program
from nnc.commands.base import Call, Command
from nnc.commands.communication import data_transfer
from nnc.core import dims, shapes
from nnc.core.collector import collector_paused
from nnc.core.dtypes import DType
from nnc.core.errors import Error
from nnc.core.layout import Layout
from nnc.core.shapes import Spec, concrete
from nnc.graph import arena
from nnc.graph.arena import Block
from nnc.graph.preparation import Prepared, prepare
from nnc.graph.symbols import Kind, Node, Symbol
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
    blocks: list[Block]
    """What lies in the arena."""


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


class Agenda:
    """What a plan computes, whatever the sizes.

    `updates` overwrite given symbols. They come last, and once they begin a run cannot be stopped.
    """

    def __init__(
        self, nodes: Sequence[Node], outputs: Sequence[Symbol], updates: Sequence[Node]
    ) -> None:
        self._nodes, self._outputs, self._updates = nodes, outputs, updates
        self._last_reads = _last_reads([*nodes, *updates], outputs)
        written = {symbol for node in nodes for symbol in node.outputs}
        self._fixed = {
            symbol: Value(Need(symbol), 0, _row_major(symbol.spec))
            for symbol in self._last_reads
            if symbol not in written and symbol.kind is not Kind.INPUT
        }

    @collector_paused()
    def schedule(
        self, given: Mapping[Symbol, Layout], sizes: Mapping[str, int], backend: Backend
    ) -> Schedule:
        """`given` has what each run brings. Any other symbol that no node writes is fixed."""
        scheduler = _Scheduler(given, self._fixed, self._outputs, sizes, backend, self._last_reads)
        scheduler.add(self._nodes, 0)
        layouts = scheduler.deliver_outputs()
        stoppable = scheduler.call_count
        scheduler.add(self._updates, len(self._nodes))
        return scheduler.finish(layouts, stoppable)


class _Scheduler:
    def __init__(
        self,
        given: Mapping[Symbol, Layout],
        fixed: dict[Symbol, Value],
        outputs: Sequence[Symbol],
        sizes: Mapping[str, int],
        backend: Backend,
        last_reads: Mapping[Symbol, int],
    ) -> None:
        self._backend = backend
        self._sizes = sizes
        self._values = fixed | {
            symbol: Value(buffer, 0, layout)
            for buffer, (symbol, layout) in enumerate(given.items(), 1)
        }
        self._outputs = dict(enumerate(outputs, 1 + len(given)))
        self._first_need = 1 + len(given) + len(outputs)
        self._destinations = {symbol: buffer for buffer, symbol in self._outputs.items()}
        self._last_reads = last_reads
        self._specs: dict[Spec, Spec] = {}
        self._views: dict[tuple[str, Layout], tuple[Layout, int] | None] = {}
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
            value = self._values[symbol]
            layouts.append(_row_major(value.layout.spec))
            if value.memory != buffer:
                node = Node(_COPY, (symbol,), (symbol,))
                self._copy(node, f"output {symbol.name!r}", Value(buffer, 0, layouts[-1]), value)
        return layouts

    def finish(self, outputs: list[Layout], stoppable: int) -> Schedule:
        blocks = list(self._needed_until)
        arena_bytes = arena.place(blocks)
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
        return Schedule(program, arena_bytes, outputs, fixed, self._tasks, blocks)

    def _allocate(self, nbytes: int, needed_until: int) -> Block:
        block = Block(nbytes, len(self._calls), len(self._calls))
        self._needed_until[block] = needed_until
        return block

    def _add_view(self, node: Node, view: View) -> None:
        (source,), (result,) = node.inputs, node.outputs
        assert source
        assert result
        value = self._values[source]
        if not (viewed := self._viewed(view, value.layout)):
            layout = _row_major(value.layout.spec)
            copy = Value(self._allocate(layout.nbytes, self._last_reads[result]), 0, layout)
            self._copy(node, node.title, copy, value)
            value, viewed = copy, self._viewed(view, layout)
        assert viewed
        self._values[result] = Value(
            value.memory, value.offset + viewed[1] * source.dtype.itemsize, viewed[0]
        )

    def _viewed(self, view: View, layout: Layout) -> tuple[Layout, int] | None:
        if (key := (view.text, layout)) not in self._views:
            self._views[key] = view.apply(layout, self._sizes)
        return self._views[key]

    def _add_command(self, node: Node, command: Command, index: int) -> None:
        inputs = [symbol and self._values[symbol] for symbol in node.inputs]
        wanted = tuple([symbol and self._wanted(symbol) for symbol in node.outputs])
        prepared = self._prepared(command, inputs, wanted)
        for symbol, layout, replaceable in zip(
            node.outputs, prepared.outputs, prepared.replaceable, strict=True
        ):
            if not (symbol and layout) or symbol in self._values:  # left out, or an update
                continue
            memory: Memory | None = self._destinations.get(symbol)
            if memory is None:
                memory = self._reusable(inputs, replaceable, layout.nbytes, index)
                memory = memory or self._allocate(layout.nbytes, index)
                self._needed_until[memory] = self._last_reads.get(symbol, -1)
            self._values[symbol] = Value(memory, 0, layout)
        outputs = [symbol and self._values[symbol] for symbol in node.outputs]
        self._emit(node, f"{node.title}: {command.title}", prepared, inputs, outputs)

    def _wanted(self, symbol: Symbol) -> Layout | Spec:
        """An output's layout if that is settled, and else its spec."""
        if symbol in self._values:
            return self._values[symbol].layout
        if not (spec := self._specs.get(symbol.spec)):
            spec = Spec(dims.substitute(symbol.shape, self._sizes), symbol.dtype)
            self._specs[symbol.spec] = spec
        return _row_major(spec) if symbol in self._destinations else spec

    def _prepared(
        self,
        command: Command,
        inputs: Sequence[Value | None],
        outputs: tuple[Layout | Spec | None, ...],
    ) -> Prepared:
        layouts = tuple([value and value.layout for value in inputs])
        fixed = tuple([i for i, value in enumerate(inputs) if value and type(value.memory) is Need])
        return prepare(self._backend, command, layouts, fixed, outputs)

    def _reusable(
        self, inputs: list[Value | None], replaceable: Collection[int], nbytes: int, index: int
    ) -> Block | None:
        """A block that is read for the last time here, and only as `replaceable` inputs."""
        for candidate in (inputs[position] for position in sorted(replaceable)):
            block = candidate and candidate.memory
            if not isinstance(block, Block) or self._needed_until[block] != index:
                continue
            if block.nbytes == nbytes and all(
                position in replaceable and value.offset == 0
                for position, value in enumerate(inputs)
                if value and value.memory is block
            ):
                return block
        return None

    def _copy(self, node: Node, title: str, target: Value, source: Value) -> None:
        prepared = self._prepared(_COPY, [source], (target.layout,))
        self._emit(node, title, prepared, [source], [target])

    def _emit(
        self,
        node: Node,
        title: str,
        prepared: Prepared,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value | None],
    ) -> None:
        routine, values = prepared.routine, [None, *inputs, *outputs]
        if routine.scratch_bytes:
            values[SCRATCH] = Value(self._allocate(routine.scratch_bytes, -1), 0, _BYTES)
        for pack in routine.packs:
            source = values[pack.source]
            assert source
            assert isinstance(source.memory, Need)
            values.append(Value(Need(source.memory.symbol, source.offset, pack), 0, pack.layout))
        # What no step touches need not be kept: weights that are only read as packs, or the input
        # of a frozen layer, of which its backward needs only the shape.
        for buffer in prepared.idle:
            values[buffer] = None
        for value in values:
            if value and type(value.memory) is Block:
                value.memory.last = len(self._calls)
        self._calls.append((title, routine, values))
        self._tasks.append(Task(node, prepared.call, prepared.outputs))


_COPY = data_transfer()
_BYTES = Layout.dense((), DType.UINT8)


@functools.lru_cache(maxsize=1024)
def _row_major(spec: Spec) -> Layout:
    return Layout.dense(concrete(shapes.checked(spec.shape)), spec.dtype)


def _last_reads(nodes: Sequence[Node], outputs: Collection[Symbol]) -> dict[Symbol, int]:
    """The last node that reads each symbol, itself or through a view."""
    last = dict.fromkeys(outputs, len(nodes))
    for index, node in reversed(list(enumerate(nodes))):
        result = node.outputs[0] if isinstance(node.operation, View) else None
        read = last[result] if result else index
        for symbol in filter(None, node.inputs):
            last[symbol] = max(last.get(symbol, read), read)
    return last

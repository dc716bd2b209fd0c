"""Turns a function into an executable, for arguments of known layouts.

The scheduler visits the nodes in order and gives each value a location. A view only derives a new
location from that of its source. A command is lowered by the backend, and writes into an output
buffer, over an input that is dead afterwards, or into a new block. Liveness analysis tells how long
each block is needed, and `arena` then chooses the blocks' offsets.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from nnc.backends.base import Backend
from nnc.backends.builder import SCRATCH, Subprogram
from nnc.backends.program import LinkedSubprogram, Program
from nnc.commands.communication import data_transfer
from nnc.commands.framework.base import Command
from nnc.compiler import arena
from nnc.compiler.arena import Block
from nnc.compiler.executable import Constant, Executable, Task, buffer_table
from nnc.compiler.preparation import Prepared, prepare
from nnc.core import dims, shapes
from nnc.core.collector import collector_paused
from nnc.core.dtypes import DType
from nnc.core.errors import Error
from nnc.core.layout import Layout
from nnc.core.shapes import Spec, concrete
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value
from nnc.ir.views import View

# A block of the arena, an argument, an output by its position, or a constant.
Memory: TypeAlias = "Block | Value | int | Constant"


class Location(NamedTuple):
    memory: Memory
    offset: int
    """In bytes."""
    layout: Layout


class Analysis:
    """The facts about a function that hold for all sizes, and so are worked out once."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.last_uses = _last_uses(function)
        written = {value for node in function.nodes for value in node.outputs}
        self.constants = {
            value: Location(Constant(value), 0, _row_major(value.spec))
            for value in self.last_uses
            if value not in written and value.kind is not Kind.INPUT
        }


@collector_paused()
def schedule(
    analysis: Analysis,
    arguments: Mapping[Value, Layout],
    sizes: Mapping[str, int],
    backend: Backend,
) -> Executable:
    """Any value that no node writes, and that is not among `arguments`, becomes a constant."""
    return _Scheduler(analysis, arguments, sizes, backend).run()


class _Scheduler:
    def __init__(
        self,
        analysis: Analysis,
        arguments: Mapping[Value, Layout],
        sizes: Mapping[str, int],
        backend: Backend,
    ) -> None:
        self._function, self._last_uses = analysis.function, analysis.last_uses
        self._arguments, self._sizes, self._backend = list(arguments), sizes, backend
        self._locations = analysis.constants | {
            value: Location(value, 0, layout) for value, layout in arguments.items()
        }
        self._outputs = list(self._function.outputs.values())
        self._output_positions = {value: index for index, value in enumerate(self._outputs)}
        self._specs: dict[Spec, Spec] = {}
        self._views: dict[tuple[str, Layout], tuple[Layout, int] | None] = {}
        self._live_until: dict[Block, int] = {}
        self._constants: dict[Hashable, Constant] = {}
        self._calls: list[tuple[str, Subprogram, list[Location | None]]] = []
        self._tasks: list[Task] = []

    def run(self) -> Executable:
        function = self._function
        self._add(function.body, 0)
        outputs = self._copy_outputs()
        # From here on variables are overwritten, so a signal must not stop the run halfway.
        stoppable = len(self._calls)
        self._locations |= {new: self._locations[old] for new, old in function.aliases.items()}
        self._add(function.updates, len(function.body))

        blocks, constants = list(self._live_until), list(self._constants.values())
        arena_bytes = arena.place(blocks)
        program = Program(self._link(), stoppable_parts=stoppable)
        return Executable(
            program, self._tasks, arena_bytes, blocks, self._arguments, outputs, constants
        )

    def _link(self) -> list[LinkedSubprogram]:
        """Resolves every location to the number of a buffer and an offset in it."""
        table: list[Hashable] = buffer_table(
            None, self._arguments, range(len(self._outputs)), self._constants
        )
        numbers = {buffer: number for number, buffer in enumerate(table)}

        def resolve(location: Location | None) -> tuple[int, int]:
            if location is None:
                return numbers[None], 0
            memory, offset, _ = location
            if isinstance(memory, Block):
                return numbers[None], memory.offset + offset
            return numbers[memory.key if isinstance(memory, Constant) else memory], offset

        return [
            LinkedSubprogram(title, subprogram, list(map(resolve, locations)))
            for title, subprogram, locations in self._calls
        ]

    def _add(self, nodes: Sequence[Node], first_index: int) -> None:
        for index, node in enumerate(nodes, first_index):
            try:
                if node.operation.is_view:
                    self._add_view(node, node.operation)
                else:
                    self._add_command(node, node.operation.sized(self._sizes), index)
            except Error as error:
                raise error.within(node.title) from None

    def _copy_outputs(self) -> list[Layout]:
        """Copies the outputs that no node has written in place, and returns all their layouts."""
        layouts = []
        for position, value in enumerate(self._outputs):
            source = self._locations[value]
            layouts.append(_row_major(source.layout.spec))
            if source.memory != position:
                node, target = Node(_COPY, (value,), (value,)), Location(position, 0, layouts[-1])
                self._copy(node, f"output {value.name!r}", target, source)
        return layouts

    def _allocate(self, nbytes: int, live_until: int) -> Block:
        block = Block(nbytes, len(self._calls), len(self._calls))
        self._live_until[block] = live_until
        return block

    def _add_view(self, node: Node, view: View) -> None:
        (value,), (result,) = node.inputs, node.outputs
        assert value
        assert result
        source = self._locations[value]
        if not (viewed := self._apply_view(view, source.layout)):
            layout = _row_major(source.layout.spec)
            copy = Location(self._allocate(layout.nbytes, self._last_uses[result]), 0, layout)
            self._copy(node, node.title, copy, source)
            source, viewed = copy, self._apply_view(view, layout)
        assert viewed
        offset = source.offset + viewed[1] * value.dtype.itemsize
        self._locations[result] = Location(source.memory, offset, viewed[0])

    def _apply_view(self, view: View, layout: Layout) -> tuple[Layout, int] | None:
        if (key := (view.text, layout)) not in self._views:
            self._views[key] = view.apply(layout, self._sizes)
        return self._views[key]

    def _add_command(self, node: Node, command: Command, index: int) -> None:
        inputs = [value and self._locations[value] for value in node.inputs]
        wanted = tuple([value and self._wanted(value) for value in node.outputs])
        prepared = self._prepare(command, inputs, wanted)
        for value, layout, in_place in zip(
            node.outputs, prepared.outputs, prepared.in_place, strict=True
        ):
            if not (value and layout) or value in self._locations:  # left out, or a variable
                continue
            memory: Memory | None = self._output_positions.get(value)
            if memory is None:
                memory = self._reusable(inputs, in_place, layout.nbytes, index)
                memory = memory or self._allocate(layout.nbytes, index)
                self._live_until[memory] = self._last_uses.get(value, -1)
            self._locations[value] = Location(memory, 0, layout)
        outputs = [value and self._locations[value] for value in node.outputs]
        self._emit(node, f"{node.title}: {command.title}", prepared, inputs, outputs)

    def _wanted(self, value: Value) -> Layout | Spec:
        """The layout that an output must have or, if the backend may choose, its spec."""
        if value in self._locations:
            return self._locations[value].layout
        if not (spec := self._specs.get(value.spec)):
            spec = Spec(dims.substitute(value.shape, self._sizes), value.dtype)
            self._specs[value.spec] = spec
        return _row_major(spec) if value in self._output_positions else spec

    def _prepare(
        self,
        command: Command,
        inputs: Sequence[Location | None],
        outputs: tuple[Layout | Spec | None, ...],
    ) -> Prepared:
        layouts = tuple([each and each.layout for each in inputs])
        constant = [i for i, each in enumerate(inputs) if each and type(each.memory) is Constant]
        return prepare(self._backend, command, layouts, tuple(constant), outputs)

    def _reusable(
        self, inputs: list[Location | None], in_place: Collection[int], nbytes: int, index: int
    ) -> Block | None:
        """Finds a block that dies at this node, and that only `in_place` inputs lie in."""
        for candidate in (inputs[position] for position in sorted(in_place)):
            block = candidate and candidate.memory
            if not isinstance(block, Block) or self._live_until[block] != index:
                continue
            if block.nbytes == nbytes and all(
                position in in_place and each.offset == 0
                for position, each in enumerate(inputs)
                if each and each.memory is block
            ):
                return block
        return None

    def _copy(self, node: Node, title: str, target: Location, source: Location) -> None:
        prepared = self._prepare(_COPY, [source], (target.layout,))
        self._emit(node, title, prepared, [source], [target])

    def _emit(
        self,
        node: Node,
        title: str,
        prepared: Prepared,
        inputs: Sequence[Location | None],
        outputs: Sequence[Location | None],
    ) -> None:
        subprogram, locations = prepared.subprogram, [None, *inputs, *outputs]
        if subprogram.scratch_bytes:
            locations[SCRATCH] = Location(self._allocate(subprogram.scratch_bytes, -1), 0, _BYTES)
        for pack in subprogram.packs:
            source = locations[pack.source]
            assert source
            assert isinstance(source.memory, Constant)
            packed = Constant(source.memory.symbol, source.offset, pack)
            locations.append(Location(packed, 0, pack.layout))
        # An operand that no kernel touches need not exist. Examples are weights that are read only
        # in packed form, and the input of a frozen layer, whose backward needs only its shape.
        for buffer in prepared.unused:
            locations[buffer] = None
        for memory, _, _ in filter(None, locations):
            if type(memory) is Block:
                memory.last = len(self._calls)
            elif type(memory) is Constant:
                self._constants.setdefault(memory.key, memory)
        self._calls.append((title, subprogram, locations))
        self._tasks.append(Task(node, prepared.call, prepared.outputs))


_COPY = data_transfer()
_BYTES = Layout.dense((), DType.UINT8)


@functools.lru_cache(maxsize=1024)
def _row_major(spec: Spec) -> Layout:
    return Layout.dense(concrete(shapes.checked(spec.shape)), spec.dtype)


def _last_uses(function: Function) -> dict[Value, int]:
    """Liveness analysis: the index of the last node that reads each value, or a view of it."""
    last = dict.fromkeys(function.outputs.values(), len(function.nodes))
    for index, node in reversed(list(enumerate(function.nodes))):
        use = last[node.results[0]] if node.operation.is_view else index
        for value in node.operands:
            last[value] = max(last.get(value, use), use)
    return last

"""Turns a function into a template for executables, by scheduling it for one set of shapes.

The scheduler visits the nodes in order and gives each value a location. A view only derives a new
location from that of its source. A command is lowered by the backend, and writes into an output
buffer, over an input that is dead afterwards, or into a new block. Liveness analysis tells how long
each block is needed, and `arena` then chooses the blocks' offsets.

Sizes enter only through queries. Layouts and the offsets of views are known here by their numbers
in tables, which a template fills in again for other shapes. `control_scheduler` adds branches and
loops, and is where scheduling starts.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from nnc.backends.base import Backend
from nnc.backends.builder import SCRATCH
from nnc.commands.communication import data_transfer
from nnc.commands.framework.base import Command
from nnc.commands.indexing import Scatter
from nnc.compiler.arena import ArenaPlanner
from nnc.compiler.executable import Constant, Path, buffer_table
from nnc.compiler.preparation import Prepared
from nnc.compiler.queries import (
    LOWERED,
    Answer,
    CommandQuery,
    Query,
    Sizes,
    Viewed,
    ViewQuery,
    Wanted,
)
from nnc.compiler.state import keeps_first_input
from nnc.compiler.template import Bindings, Part, Recorded, Template
from nnc.core.errors import Error
from nnc.core.layout import Layout
from nnc.core.shapes import Spec, concrete
from nnc.ir.control import ControlFlow
from nnc.ir.function import Function
from nnc.ir.nodes import Node, last_uses
from nnc.ir.values import Value
from nnc.ir.views import View


@dataclasses.dataclass(slots=True, eq=False)
class Interval:
    """A block of the arena, with the first and the last part that use it."""

    number: int
    layout: int
    first: int
    last: int
    live_until: int
    """The index of the last node that reads the value that the block now holds."""
    scope: Scope | None
    """Whose nodes those are. No others may overwrite the block."""


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    """The row of a scanned value or of a stack that a loop has reached."""

    register: int


# A block of the arena, an argument, an output by its position, a constant, or a row of those.
Memory: TypeAlias = "Interval | Value | int | Constant | Row"


class Location(NamedTuple):
    memory: Memory
    offset: int
    """The number of a view offset."""
    layout: int
    is_constant: bool = False
    """False for a view of a constant that moves with the sizes, which is not worth packing."""


@dataclasses.dataclass(eq=False)
class Scope:
    """The function, or one of the bodies in it."""

    last_uses: Mapping[Value, int]
    locations: dict[Value, Location]
    title: str = ""
    """What the titles of its parts begin with."""
    path: Path = ()
    places: dict[Value, Location] = dataclasses.field(default_factory=dict)
    """Where a body's results must end up."""


class Scheduler:
    """Schedules commands and views. Its subclass adds control flow."""

    COPY = data_transfer()

    def __init__(self, function: Function, sizes: Sizes, backend: Backend) -> None:
        self._function, self._sizes, self._backend = function, sizes, backend
        self._scope = Scope(last_uses(function.nodes, function.results), {})
        self._output_positions = {value: i for i, value in enumerate(function.outputs.values())}
        self._layouts: list[Layout] = []
        self._layout_numbers: dict[tuple[Hashable, Layout], int] = {}
        self._constant_layouts: list[int] = []
        self._queries: dict[Query, tuple[int, Recorded, Answer]] = {}
        self._view_offsets: dict[tuple[int, int], int] = {}
        self._offset_bytes = [0]
        self._same_size: set[tuple[int, int]] = set()
        self._intervals: list[Interval] = []
        self._constants: dict[Hashable, Constant] = {}
        self._parts: list[tuple[Part, int, list[Location | None]]] = []
        self._labels: list[int] = []
        self._register_count = 0

    def run(self, given: Mapping[Value, Layout]) -> Template:
        function = self._function
        arguments = {value: self._number(value.spec, layout) for value, layout in given.items()}
        self._scope.locations = {
            value: Location(value, 0, layout) for value, layout in arguments.items()
        }
        self._add(function.body, 0)
        outputs = [self._output(*each) for each in enumerate(function.outputs.values())]
        # From here on variables are overwritten, so a signal must not stop the run halfway.
        stoppable = len(self._parts)
        self._add(function.updates, len(function.body))

        answers = [answer for _, _, answer in self._queries.values()]
        positions = np.cumsum([0, *(isinstance(answer, LOWERED) for answer in answers)])
        numbered = range(len(outputs))
        buffers: list[Hashable] = buffer_table(None, arguments, numbered, self._constants)
        return Template(
            backend=self._backend,
            layouts=self._layouts,
            arguments=arguments,
            constant_layouts=self._constant_layouts,
            queries=[recorded for _, recorded, _ in self._queries.values()],
            same_size=list(self._same_size),
            view_offsets=list(self._view_offsets),
            arena=ArenaPlanner([(each.layout, each.first, each.last) for each in self._intervals]),
            parts=[part for part, _, _ in self._parts],
            uses=positions[[query for _, query, _ in self._parts]],
            stoppable_parts=stoppable,
            bindings=self._bindings(buffers),
            outputs=outputs,
            aliases=[self._scope.locations[value].layout for value in function.aliases],
            constants=list(self._constants.values()),
            labels=self._labels,
            buffer_count=len(buffers),
            register_count=self._register_count,
        )

    def _bindings(self, buffers: Sequence[Hashable]) -> Bindings:
        """Resolves every location to the number of a buffer, of a block and of a view offset."""
        table = [*buffers, *map(Row, range(self._register_count))]
        numbers = {buffer: number for number, buffer in enumerate(table)}

        def resolve(location: Location | None) -> tuple[int, int, int]:
            if location is None:
                return numbers[None], -1, 0
            memory, offset, _, _ = location
            if isinstance(memory, Interval):
                return numbers[None], memory.number, offset
            return numbers[memory.key if isinstance(memory, Constant) else memory], -1, offset

        located = [locations for _, _, locations in self._parts]
        rows = itertools.chain.from_iterable(map(resolve, itertools.chain(*located)))
        first = np.cumsum([0, *map(len, located)])[:-1]
        return Bindings(first, *np.fromiter(rows, np.intp).reshape(-1, 3).T)

    def _add(self, nodes: Sequence[Node], first_index: int) -> None:
        for index, node in enumerate(nodes, first_index):
            try:
                if node.operation.is_view:
                    self._add_view(node, node.operation)
                elif isinstance(node.operation, ControlFlow):
                    self._add_control(node, node.operation)
                else:
                    self._add_command(node, node.operation, index)
            except Error as error:
                raise error.within(node.title) from None

    def _add_control(self, node: Node, operation: ControlFlow) -> None:
        raise NotImplementedError

    def _number(self, spec: Hashable, layout: Layout) -> int:
        """Values with equal specs and layouts share a number. The template checks that guess."""
        number = self._layout_numbers.setdefault((spec, layout), len(self._layouts))
        if number == len(self._layouts):
            self._layouts.append(layout)
        return number

    def _locate(self, value: Value) -> Location:
        if value not in self._scope.locations:
            self._constant_layouts.append(self._number(value.spec, _row_major(value.spec)))
            self._scope.locations[value] = Location(
                Constant(value), 0, self._constant_layouts[-1], True
            )
        return self._scope.locations[value]

    def _ask(
        self, query: Query, results: Sequence[Value | Wanted | None]
    ) -> tuple[int, Recorded, Answer]:
        if not (found := self._queries.get(query)):
            recorded = Recorded(query, self._layouts, self._sizes, self._backend)
            answer = recorded.answer(self._layouts, self._sizes, self._backend)
            # The scratch memory comes last, and shares its size with nothing else.
            specs = [*(value and value.spec for value in results), query]
            pairs = zip(specs, answer.layouts, strict=False)
            recorded.defines = [layout and self._number(spec, layout) for spec, layout in pairs]
            for position, each in enumerate(results):
                if isinstance(each, Wanted) and each.like is not None:
                    recorded.defines[position] = each.like
            found = self._queries[query] = len(self._queries), recorded, answer
        return found

    def _add_view(self, node: Node, view: View) -> None:
        (value,), (result,) = node.operands, node.results
        source = self._locate(value)
        query, recorded, viewed = self._ask(ViewQuery(view, view.text, source.layout), [result])
        if not viewed.layouts:
            source = self._copy(node, node.title, source, None, self._scope.last_uses[result])
            query, recorded, viewed = self._ask(ViewQuery(view, view.text, source.layout), [result])
        assert isinstance(viewed, Viewed)
        memory, offset, _, is_constant = source
        if viewed.offset:
            earlier = offset
            offset = self._view_offsets.setdefault((earlier, query), len(self._offset_bytes))
            if offset == len(self._offset_bytes):
                self._offset_bytes.append(self._offset_bytes[earlier] + viewed.offset)
        (layout,) = recorded.defines
        assert layout is not None
        is_constant = is_constant and not view.size_names
        self._scope.locations[result] = Location(memory, offset, layout, is_constant)

    def _add_command(self, node: Node, command: Command, index: int) -> None:
        inputs = [value and self._locate(value) for value in node.inputs]
        wanted = tuple([value and self._wanted(value) for value in node.outputs])
        aliases, scope = self._function.aliases, self._scope
        is_in_place = keeps_first_input(node, aliases) or self._scatters_in_place(node, index)
        query, layouts, prepared = self._lower(command, inputs, wanted, is_in_place)
        for value, layout, in_place in zip(node.outputs, layouts, prepared.in_place, strict=False):
            if not value or layout is None:
                continue
            memory: Memory | None = self._overwritten(value) or self._output_positions.get(value)
            place = scope.places.get(value)
            if place and place.layout == layout:
                is_free = is_in_place or self._is_free(place, inputs, in_place, index)
                memory = place.memory if is_free else None
            if memory is None:
                memory = self._reusable(inputs, in_place, layout, index) or self._allocate(layout)
            if type(memory) is Interval:
                # Even a result that nothing reads keeps the node's other results out.
                memory.live_until = scope.last_uses.get(value, index + 1 if scope.path else -1)
            self._scope.locations[value] = Location(memory, 0, layout)
        outputs = [value and self._scope.locations[value] for value in node.outputs]
        self._emit(self._part(node), query, prepared, layouts[-1], [*inputs, *outputs])

    def _part(self, node: Node, is_overhead: bool = False) -> Part:
        title = f"{self._scope.title}{node.title}: {node.operation.title}"
        return Part(title, node, self._scope.path, is_overhead)

    def _is_free(
        self, place: Location, inputs: list[Location | None], in_place: Collection[int], index: int
    ) -> bool:
        """Whether a body's node may write to a result's place, which may hold a carried value."""
        block = place.memory
        if not isinstance(block, Interval) or block.scope is not self._scope:
            return True
        return block.live_until < index or self._may_overwrite(block, inputs, in_place, index)

    def _scatters_in_place(self, node: Node, index: int) -> bool:
        """True if `node` updates a carried value, which a round must then not copy as a whole."""
        if not (self._scope.places and isinstance(node.operation, Scatter)):
            return False
        table, *others = map(self._locate, node.operands)
        block = table.memory
        return (
            table == self._scope.places.get(node.results[0])
            and isinstance(block, Interval)
            and self._may_overwrite(block, [table, *others], [0], index)
        )

    def _overwritten(self, result: Value) -> Value | None:
        """The argument that a result is written into. A gradient's slot is itself an argument."""
        return self._function.aliases.get(result, result if result.variable else None)

    def _wanted(self, value: Value) -> Wanted:
        if overwritten := self._overwritten(value):
            return Wanted(value.spec, strides_of=self._scope.locations[overwritten].layout)
        if place := self._scope.places.get(value):
            return Wanted(value.spec, like=place.layout)
        return Wanted(value.spec, row_major=value in self._output_positions)

    def _lower(
        self,
        command: Command,
        inputs: Sequence[Location | None],
        wanted: tuple[Wanted | None, ...],
        is_in_place: bool = False,
    ) -> tuple[int, list[int | None], Prepared]:
        layouts = tuple([each and each.layout for each in inputs])
        constants = tuple([i for i, each in enumerate(inputs) if each and each.is_constant])
        query = CommandQuery(command, layouts, constants, wanted, is_in_place)
        number, recorded, prepared = self._ask(query, wanted)
        assert isinstance(prepared, Prepared)
        return number, recorded.defines, prepared

    def _allocate(self, layout: int, live_until: int = -1) -> Interval:
        now = len(self._parts)
        block = Interval(len(self._intervals), layout, now, now, live_until, self._scope)
        self._intervals.append(block)
        return block

    def _reusable(
        self, inputs: list[Location | None], in_place: Collection[int], layout: int, index: int
    ) -> Interval | None:
        """Finds a block of the right size that the node may overwrite."""
        for candidate in (inputs[position] for position in sorted(in_place)):
            block = candidate and candidate.memory
            if (
                isinstance(block, Interval)
                and self._may_overwrite(block, inputs, in_place, index)
                and self._layouts[block.layout].nbytes == self._layouts[layout].nbytes
            ):
                self._same_size.add((block.layout, layout))
                return block
        return None

    def _may_overwrite(
        self, block: Interval, inputs: list[Location | None], in_place: Collection[int], index: int
    ) -> bool:
        """True if `block` dies at this node, and only `in_place` inputs lie in it."""
        return (
            block.live_until == index
            and block.scope is self._scope
            and all(
                position in in_place and each.offset == 0
                for position, each in enumerate(inputs)
                if each and each.memory is block
            )
        )

    def _output(self, position: int, value: Value) -> int:
        """Copies an output, unless a node has written it in place. Returns its layout."""
        location = self._locate(value)
        if location.memory != position:
            node = Node(self.COPY, (value,), (value,))
            location = self._copy(node, f"output {value.name!r}", location, position)
        return location.layout

    def _copy(
        self, node: Node, title: str, source: Location, memory: Memory | None, live_until: int = -1
    ) -> Location:
        """Copies the input of `node` in row-major order, into `memory` or into a new block."""
        wanted = Wanted(node.operands[0].spec, row_major=True)
        query, (layout, scratch), prepared = self._lower(self.COPY, [source], (wanted,))
        assert layout is not None
        target = Location(
            self._allocate(layout, live_until) if memory is None else memory, 0, layout
        )
        part = Part(self._scope.title + title, node, self._scope.path)
        self._emit(part, query, prepared, scratch, [source, target])
        return target

    def _emit(
        self,
        part: Part,
        query: int,
        prepared: Prepared,
        scratch: int | None,
        operands: Sequence[Location | None],
    ) -> None:
        assert scratch is not None
        locations = [None, *operands]
        locations[SCRATCH] = Location(self._allocate(scratch), 0, scratch)
        for pack in prepared.subprogram.packs:
            source = locations[pack.source]
            assert source
            assert isinstance(source.memory, Constant)
            packed = Constant(source.memory.symbol, self._offset_bytes[source.offset], pack)
            locations.append(Location(packed, 0, source.layout))
        # An operand that no kernel touches need not exist. Examples are weights that are read only
        # in packed form, and the input of a frozen layer, whose backward needs only its shape.
        for buffer in prepared.unused:
            locations[buffer] = None
        self._append(part, query, locations)

    def _append(self, part: Part, query: int, locations: list[Location | None]) -> None:
        for memory, _, _, _ in filter(None, locations):
            if type(memory) is Interval:
                memory.last = len(self._parts)
            elif type(memory) is Constant:
                self._constants.setdefault(memory.key, memory)
        self._parts.append((part, query, locations))


@functools.lru_cache(maxsize=1024)
def _row_major(spec: Spec) -> Layout:
    return Layout.dense(concrete(spec.shape), spec.dtype)

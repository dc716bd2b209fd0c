"""Schedules branches and loops, whose bodies are inlined in the one array of steps.

            SWITCH on the index                     copy the carried values into their blocks
    0:      branch 0                                START
            JUMP to end                     head:   CHECK, which leaves after the last round
    1:      branch 1                                the test, and a SWITCH that leaves on false
    end:                                            SEEK for each scanned value and each stack
                                                    the body
                                                    REPEAT from head

Blocks live from their first use in this order to their last, so branches share memory. A block from
before a loop that the loop uses lives until its end, since the next round reads it again.

A body writes its results straight into their places where it can. For a carried value that is so if
nothing in the round reads the old contents any more. The other results are copied at the end.

Where sizes alone decide a `cond`, only its chosen branch is scheduled. The other need not fit them.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from nnc.backends.base import Backend
from nnc.commands import creation
from nnc.compiler.control_queries import NO_BOUND, BranchQuery, ControlQuery, DenseQuery, RowQuery
from nnc.compiler.queries import Sizes, Wanted
from nnc.compiler.scheduler import Interval, Location, Memory, Row, Scheduler, Scope
from nnc.compiler.template import Template
from nnc.core.collector import collector_paused
from nnc.core.dims import Dim, Size
from nnc.core.errors import ShapeError, error_context
from nnc.core.layout import Layout
from nnc.core.shapes import Spec
from nnc.ir.control import Case, Cond, ControlFlow, Loop
from nnc.ir.function import Function
from nnc.ir.nodes import Node, last_uses
from nnc.ir.values import Value
from nnc.native import lib

_FOREVER = sys.maxsize


@collector_paused()
def schedule(
    function: Function, arguments: Mapping[Value, Layout], sizes: Sizes, backend: Backend
) -> Template:
    """Any value that no node writes, and that is not among `arguments`, becomes a constant."""
    return _ControlScheduler(function, sizes, backend).run(arguments)


class _ControlScheduler(Scheduler):
    def __init__(self, function: Function, sizes: Sizes, backend: Backend) -> None:
        super().__init__(function, sizes, backend)
        self._predicates = _predicates_of_sizes(function.nodes)

    def _add_control(self, node: Node, operation: ControlFlow) -> None:
        if operation.fresh:
            raise ShapeError(
                f"{operation.title}: the size {operation.fresh[0]!r} depends on values inside it, "
                "so no schedule can be made for it ahead of a run"
            )
        inputs = [self._locate(value) for value in node.operands]
        with error_context(operation.title):
            if isinstance(operation, Loop):
                places = self._add_loop(node, operation, inputs)
            else:
                assert isinstance(operation, Case)
                places = self._add_case(node, operation, inputs)
        scope = self._scope
        for value, place in zip(node.results, places, strict=True):
            if isinstance(block := place.memory, Interval):
                block.scope, block.live_until = scope, scope.last_uses.get(value, -1)
            if argument := self._overwritten(value):
                place = self._move(node, place, self._locate(argument), value.spec)
            scope.locations[value] = place

    def _add_case(self, node: Node, case: Case, inputs: list[Location]) -> list[Location]:
        index, *captures = inputs
        places = list(map(self._place_for, node.results))
        if isinstance(case, Cond) and node.operands[0] in self._predicates:
            _, recorded, _ = self._ask(BranchQuery(self._predicates[node.operands[0]]), ())
            chosen = bool(recorded.structure)
            self._add_body(node, case.roles[chosen], case.bodies[chosen], captures, places)
            return places
        first = self._new_labels(len(case.bodies) + 1)
        end = first + len(case.bodies)
        self._control(
            node,
            lib.NNC_SWITCH,
            index,
            label=first + case.has_default,
            count=len(case.bodies) - case.has_default,
            takes_negative=case.has_default,
        )
        for label, (role, body) in enumerate(zip(case.roles, case.bodies, strict=True), first):
            self._labels[label] = len(self._parts)
            self._add_body(node, role, body, captures, places)
            if label + 1 < end:
                self._control(node, lib.NNC_JUMP, label=end)
        self._labels[end] = len(self._parts)
        return places

    def _add_loop(self, node: Node, loop: Loop, inputs: list[Location]) -> list[Location]:
        limit, initial, scanned, captures = loop.split(inputs)
        kept, stacked = node.results[: loop.carried], node.results[loop.carried :]
        slots = [self._new_block(value.spec) for value in kept]
        for value, source, slot in zip(kept, initial, slots, strict=True):
            self._move(node, source, slot, value.spec)
        stacks = list(map(self._place_for, stacked))
        for value, stack in zip(stacked, stacks, strict=True) if loop.may_stop_early else ():
            self._clear(node, value, stack)

        counter, end = self._new_registers(2), self._new_labels(3)
        proceed, head = end + 1, end + 2
        length = NO_BOUND if loop.length is None else loop.length
        self._control(node, lib.NNC_START, *limit, count=length, counter=counter)
        self._labels[head] = start = len(self._parts)
        earlier = list(self._intervals)
        self._control(node, lib.NNC_CHECK, label=end, counter=counter)
        if loop.has_test:
            (verdict,) = self._add_body(node, "test", loop.bodies[1], [*slots, *captures])
            self._control(node, lib.NNC_SWITCH, verdict, label=end, count=2)
        self._labels[proceed] = len(self._parts)
        specs = [value.spec for value in (*loop.split(node.inputs)[2], *stacked)]
        rows = [
            self._seek(node, loop, whole, spec, counter)
            for whole, spec in zip([*scanned, *stacks], specs, strict=True)
        ]
        arguments = [*slots, *rows[: len(scanned)], *captures]
        places = [*slots, *rows[len(scanned) :]]
        self._add_body(node, "body", loop.bodies[0], arguments, places, loop.carried)
        self._control(node, lib.NNC_REPEAT, label=head, counter=counter)
        self._labels[end] = len(self._parts)
        carried = {slot.memory for slot in slots}
        for block in earlier:
            if block.last >= start or block in carried:
                block.last = len(self._parts) - 1
        return [*slots, *stacks]

    def _add_body(
        self,
        node: Node,
        role: str,
        body: Function,
        arguments: Sequence[Location],
        places: Sequence[Location] = (),
        carried: int = 0,
    ) -> list[Location]:
        """Leaves the results in `places`, if there are any. Returns where the nodes left them.

        The first `carried` arguments are also the first places, and the body may overwrite them.
        """
        outer, results = self._scope, list(body.outputs.values())
        uses = last_uses(body.nodes, results)
        self._predicates |= _predicates_of_sizes(body.nodes)
        assert isinstance(node.operation, ControlFlow)
        captures = body.arguments[::-1][: node.operation.captures]
        for inner, source in zip(captures, node.operands[::-1], strict=False):
            self._predicates.pop(inner, None)  # several nodes may share a body
            if source in self._predicates:
                self._predicates[inner] = self._predicates[source]
        title = f"{outer.title}{node.title}: {node.operation.title}: {role}: "
        locations = dict(zip(body.arguments, arguments, strict=True))
        self._scope = scope = Scope(uses, locations, title, (*outer.path, (node, role)))
        scope.places.update(reversed(list(zip(results, places, strict=False))))
        for value, (block, *_) in zip(body.arguments[:carried], arguments, strict=False):
            assert isinstance(block, Interval)
            block.scope, block.live_until = scope, uses.get(value, -1)
        with error_context(role):
            self._add(body.nodes, 0)
            found = list(map(self._locate, results))
            self._scope = outer
            self._move_together(node, results, found, places)
        return found

    def _move_together(
        self,
        node: Node,
        values: Sequence[Value],
        sources: Sequence[Location],
        places: Sequence[Location],
    ) -> None:
        """Copies as if all at once: a source that is about to be overwritten is saved first."""
        moves = [
            (value, source, place)
            for value, source, place in zip(values, sources, places, strict=False)
            if source != place
        ]
        overwritten: set[Memory] = {p.memory for _, _, p in moves if type(p.memory) is Interval}
        for position, (value, source, place) in enumerate(moves):
            if type(source.memory) is Interval and source.memory in overwritten:
                saved = self._move(node, source, self._new_block(value.spec), value.spec)
                moves[position] = value, saved, place
        for value, source, place in moves:
            self._move(node, source, place, value.spec)

    def _move(self, node: Node, source: Location, place: Location, spec: Spec) -> Location:
        wanted = Wanted(spec, like=place.layout)
        query, (_, scratch), prepared = self._lower(self.COPY, [source], (wanted,))
        self._emit(self._part(node, is_overhead=True), query, prepared, scratch, [source, place])
        return place

    def _clear(self, node: Node, value: Value, place: Location) -> None:
        wanted = Wanted(value.spec, like=place.layout)
        query, (_, scratch), prepared = self._lower(creation.set(0), [], (wanted,))
        self._emit(self._part(node, is_overhead=True), query, prepared, scratch, [place])

    def _seek(self, node: Node, loop: Loop, whole: Location, spec: Spec, counter: int) -> Location:
        row = self._new_registers(1)
        layout = self._layout_of(RowQuery(whole.layout, loop.length), spec.shape[1:], spec)
        self._control(
            node, lib.NNC_SEEK, whole, counter=counter, row=row, is_reversed=loop.is_reversed
        )
        return Location(Row(row), 0, layout)

    def _control(
        self, node: Node, action: int, operand: Location | None = None, **fields: Any
    ) -> None:
        query = ControlQuery(action, operand and operand.layout, **fields)
        number, _, _ = self._ask(query, ())
        self._append(self._part(node, is_overhead=True), number, [None, operand])

    def _place_for(self, value: Value) -> Location:
        """Where a node's result goes: where the function around it wants it, or in a new block."""
        if (position := self._output_positions.get(value)) is not None:
            return Location(position, 0, self._dense(value.spec))
        return self._new_block(value.spec)

    def _new_block(self, spec: Spec) -> Location:
        layout = self._dense(spec)
        block = self._allocate(layout, _FOREVER)
        block.scope = None  # so that no body overwrites it
        return Location(block, 0, layout)

    def _dense(self, spec: Spec) -> int:
        return self._layout_of(DenseQuery(spec), spec.shape, spec)

    def _layout_of(self, query: DenseQuery | RowQuery, shape: Sequence[Size], like: Spec) -> int:
        _, recorded, _ = self._ask(query, [Wanted(Spec(tuple(shape), like.dtype))])
        (layout,) = recorded.defines
        assert layout is not None
        return layout

    def _new_labels(self, count: int) -> int:
        self._labels += [0] * count
        return len(self._labels) - count

    def _new_registers(self, count: int) -> int:
        self._register_count += count
        return self._register_count - count


def _predicates_of_sizes(nodes: Sequence[Node]) -> dict[Value, Size]:
    """The scalars that hold an expression in named sizes."""
    return {
        node.results[0]: node.operation.value
        for node in nodes
        if isinstance(node.operation, creation.set)
        and isinstance(node.operation.value, Dim)
        and not node.results[0].shape
    }

"""Templates: schedules that serve many shapes, so that a new shape is cheap.

The scheduler makes many small decisions for each node, and they come out the same for nearly all
sizes. A template records those decisions, with the distinct queries that they rest on. A network of
30 layers has no more distinct queries than one of 2.

To instantiate a template for new shapes is to ask its queries again, and to check, as the guards of
a tracing compiler do, that each answer has the recorded structure. The arena is then resized, and
the new steps are linked. If a guard fails, the caller schedules the function afresh. Commands are
always lowered for their exact layouts, so results never depend on which shapes came earlier.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnc.backends.base import Backend
from nnc.backends.program import Branching, LinkedSubprogram, Program
from nnc.compiler.arena import ArenaPlanner
from nnc.compiler.control_queries import Control
from nnc.compiler.executable import Constant, Executable, Path, Task
from nnc.compiler.linker import link
from nnc.compiler.preparation import prepare
from nnc.compiler.queries import LOWERED, Answer, CommandQuery, Query, Sizes, Viewed
from nnc.compiler.tracing import Tracer, tracer_for
from nnc.core.dtypes import Array
from nnc.core.errors import Error
from nnc.core.layout import Layout
from nnc.ir.nodes import Node
from nnc.ir.values import Value


class Recorded:
    """A query, with the numbers of the layouts that it defines and with its latest answer."""

    __slots__ = ("_latest", "_names", "_query", "_reads", "_tracer", "defines", "structure")

    def __init__(
        self, query: Query, layouts: Sequence[Layout], sizes: Sizes, backend: Backend
    ) -> None:
        self._query, self._reads, self._names = query, query.reads, query.size_names
        self._latest: tuple[object, Answer | None] = (None, None)
        self._tracer: Tracer | None = None
        self.structure = self.answer(layouts, sizes, backend).structure
        self.defines: list[int | None] = []

    def answer(self, layouts: Sequence[Layout], sizes: Sizes, backend: Backend) -> Answer:
        """Most of a decoder does not depend on the length of its KV cache, and is not redone."""
        key = [layouts[number] for number in self._reads], [sizes[name] for name in self._names]
        known, answer = self._latest
        if answer is not None and key == known:
            return answer
        if not isinstance(query := self._query, CommandQuery):
            answer = query.answer(layouts, sizes, backend)
        else:
            request = query.request(layouts, sizes, backend)
            # The first answer is for the scheduler, which needs more than a replay gives.
            if answer is not None and not self._tracer:
                specs = tuple(each and each.spec for each in query.outputs)
                self._tracer = tracer_for(request, query.command, specs)
            answer = self._tracer.prepare(request) if self._tracer else prepare(request)
        self._latest = key, answer
        return answer


class Part(NamedTuple):
    """One use of a subprogram."""

    title: str
    node: Node
    path: Path = ()
    is_overhead: bool = False


class Bindings(NamedTuple):
    """Where the buffers of each part lie. The arrays, but for `first`, run through all parts."""

    first: Array
    """For each part, the index of its first buffer in the other arrays."""
    buffers: Array
    blocks: Array
    """The number of a block in the arena, or -1 for a buffer outside it."""
    views: Array
    """The number of the view offset to add."""


@dataclasses.dataclass(frozen=True, eq=False)
class Template:
    backend: Backend
    layouts: Sequence[Layout]
    """The table of layouts, as it was for the shapes that were scheduled."""
    arguments: Mapping[Value, int]
    constant_layouts: Sequence[int]
    queries: Sequence[Recorded]
    same_size: Sequence[tuple[int, int]]
    """Pairs of layouts, of which one has taken over the other's block."""
    view_offsets: Sequence[tuple[int, int]]
    """Offset 0 is zero. Each further one is an earlier offset plus that of a view's query."""
    arena: ArenaPlanner
    parts: Sequence[Part]
    uses: Array
    """For each part, the position of its query among those whose answers have steps."""
    stoppable_parts: int
    bindings: Bindings
    outputs: Sequence[int]
    aliases: Sequence[int]
    constants: Sequence[Constant]
    labels: Sequence[int]
    """For each label of the control steps, the part at which it stands."""
    buffer_count: int
    register_count: int

    def instantiate(self, arguments: Mapping[Value, Layout], sizes: Sizes) -> Executable | None:
        """Returns the executable for these arguments, or None if a guard fails."""
        try:
            replayed = self._replay(arguments, sizes)
        except Error:
            return None  # the scheduler will raise this again, with the name of the node
        return replayed and self._link(*replayed)

    def _replay(
        self, arguments: Mapping[Value, Layout], sizes: Sizes
    ) -> tuple[list[Layout], list[Answer]] | None:
        if arguments.keys() != self.arguments.keys():
            return None
        layouts, defined, answers = list(self.layouts), set(self.constant_layouts), []

        def define(number: int, layout: Layout) -> bool:
            """Values that shared a layout must do so again."""
            if number in defined:
                return layouts[number] == layout
            defined.add(number)
            layouts[number] = layout
            return True

        if not all(define(self.arguments[value], layout) for value, layout in arguments.items()):
            return None
        for query in self.queries:
            answers.append(answer := query.answer(layouts, sizes, self.backend))
            if answer.structure != query.structure:
                return None
            for number, layout in zip(query.defines, answer.layouts, strict=True):
                if layout and number is not None and not define(number, layout):
                    return None
        if any(layouts[a].nbytes != layouts[b].nbytes for a, b in self.same_size):
            return None
        return layouts, answers

    def _link(self, layouts: Sequence[Layout], answers: Sequence[Answer]) -> Executable:
        view_offsets = [0]
        for earlier, query in self.view_offsets:
            viewed = answers[query]
            assert isinstance(viewed, Viewed)
            view_offsets.append(view_offsets[earlier] + viewed.offset)
        placement = self.arena.place([layout.nbytes for layout in layouts])
        first, buffers, blocks, views = self.bindings
        offsets = np.append(placement.offsets, 0)[blocks] + np.array(view_offsets)[views]
        lowered = [answer for answer in answers if isinstance(answer, LOWERED)]
        codes = [each.code for each in lowered]
        code, step_counts, operand_counts = link(codes, self.uses, first, buffers, offsets)
        branching = None
        if self.labels:
            starts = [np.cumsum([0, *counts]).tolist() for counts in (step_counts, operand_counts)]
            labels = [(starts[0][part], starts[1][part]) for part in self.labels]
            branching = Branching(labels, self.buffer_count, self.register_count)

        def list_parts() -> list[LinkedSubprogram]:
            bindings = list(zip(buffers.tolist(), offsets.tolist(), strict=True))
            ends = [*first[1:], len(bindings)]
            return [
                LinkedSubprogram(part.title, lowered[use].subprogram, bindings[start:end])
                for part, use, start, end in zip(self.parts, self.uses, first, ends, strict=False)
            ]

        def list_tasks() -> list[Task]:
            calls = [None if isinstance(each, Control) else each.call for each in lowered]
            return [
                Task(part.node, calls[use], lowered[use].layouts[:-1], part.path, part.is_overhead)
                for part, use in zip(self.parts, self.uses, strict=True)
            ]

        stoppable = int(step_counts[: self.stoppable_parts].sum())
        return Executable(
            Program(code, list_parts, stoppable_steps=stoppable, branching=branching),
            placement,
            list(self.arguments),
            [layouts[number] for number in self.outputs],
            [layouts[number] for number in self.aliases],
            self.constants,
            list_tasks,
        )

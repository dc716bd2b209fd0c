"""Lowers one command for given operand layouts, and caches the result.

All plans share the cache, so a shape that any of them has met lately is not lowered again.
"""

from __future__ import annotations

import functools
from typing import NamedTuple, TypeAlias

from nnc.backends.base import Backend, on_new_implementation
from nnc.backends.builder import Subprogram
from nnc.backends.program import Code, assemble
from nnc.commands.framework.base import Call, Command
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.core.shapes import Spec, concrete

Layouts: TypeAlias = tuple[Layout | None, ...]


class Request(NamedTuple):
    """A command to lower, with its operands."""

    backend: Backend
    command: Command
    inputs: Layouts
    constants: tuple[int, ...]
    """The positions of the inputs that may be packed ahead of time."""
    outputs: tuple[Layout | Spec | None, ...]
    """Where there is only a spec, the backend chooses the layout."""
    is_in_place: bool


class Lowered(NamedTuple):
    call: Call
    layouts: Layouts
    """The layouts of the outputs, followed by that of the scratch memory."""
    subprogram: Subprogram
    in_place: tuple[frozenset[int], ...]
    """For each output, the inputs that it may overwrite."""


class Prepared(NamedTuple):
    """The fields of `Lowered`, and what follows from those."""

    call: Call
    layouts: Layouts
    subprogram: Subprogram
    in_place: tuple[frozenset[int], ...]
    code: Code
    unused: frozenset[int]
    """The buffers of operands and packs that no step touches."""
    structure: object
    """Equal for two lowerings of a command if either can take the other's place in a schedule."""


def lower(request: Request) -> Lowered:
    backend, command, inputs, constants, outputs, is_in_place = request
    wanted = [output.spec if isinstance(output, Layout) else output for output in outputs]
    call = command.resolve([layout and layout.spec for layout in inputs], wanted)

    ranks = {output.rank for output in outputs if isinstance(output, Spec)}
    orders = {rank: backend.preferred_order(command, inputs, rank) for rank in ranks}

    def chosen(spec: Spec) -> Layout:
        return Layout.dense(concrete(spec.shape), spec.dtype, orders[spec.rank])

    layouts = tuple(chosen(output) if isinstance(output, Spec) else output for output in outputs)
    subprogram = backend.prepare(call, inputs, layouts, constants, is_in_place)
    in_place = tuple(
        frozenset(
            position
            for position in allowed
            if layout and (source := inputs[position]) and layout.same_places(source)
        )
        for layout, allowed in zip(layouts, call.in_place_inputs(), strict=True)
    )
    scratch = Layout((subprogram.scratch_bytes,), (1,), DType.UINT8)
    return Lowered(call, (*layouts, scratch), subprogram, in_place)


# A larger cache lengthens the pauses of Python's garbage collector: to 80 ms at 4,096 entries.
@functools.lru_cache(maxsize=1024)
def prepare(request: Request) -> Prepared:
    _, _, subprogram, in_place = lowered = lower(request)
    count = len(request.inputs) + len(request.outputs) + len(subprogram.packs)
    touched = {region.buffer for step in subprogram.steps for region in step.operands if region}
    unused = frozenset(range(1, 1 + count)) - touched
    structure = unused, in_place, [(pack.source, pack.key) for pack in subprogram.packs]
    return Prepared(*lowered, assemble(subprogram), unused, structure)


on_new_implementation(prepare.cache_clear)

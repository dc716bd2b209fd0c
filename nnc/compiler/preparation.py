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


class Prepared(NamedTuple):
    call: Call
    layouts: Layouts
    """The layouts of the outputs, followed by that of the scratch memory."""
    subprogram: Subprogram
    code: Code
    unused: frozenset[int]
    """The buffers of operands and packs that no step touches."""
    in_place: tuple[frozenset[int], ...]
    """For each output, the inputs that it may overwrite."""
    structure: object
    """Equal for two lowerings of a command if either can take the other's place in a schedule."""


# A larger cache lengthens the pauses of Python's garbage collector: to 80 ms at 4,096 entries.
@functools.lru_cache(maxsize=1024)
def prepare(
    backend: Backend,
    command: Command,
    inputs: Layouts,
    constants: tuple[int, ...],
    outputs: tuple[Layout | Spec | None, ...],
    is_in_place: bool,
) -> Prepared:
    """Lowers `command`, whose inputs at the positions `constants` may be packed ahead of time.

    Where `outputs` has only a spec, the backend chooses the layout.
    """
    wanted = [output.spec if isinstance(output, Layout) else output for output in outputs]
    call = command.resolve([layout and layout.spec for layout in inputs], wanted)

    ranks = {output.rank for output in outputs if isinstance(output, Spec)}
    orders = {rank: backend.preferred_order(command, inputs, rank) for rank in ranks}

    def chosen(spec: Spec) -> Layout:
        return Layout.dense(concrete(spec.shape), spec.dtype, orders[spec.rank])

    layouts = tuple(chosen(output) if isinstance(output, Spec) else output for output in outputs)
    subprogram = backend.prepare(call, inputs, layouts, constants, is_in_place)
    buffers = frozenset(range(1, 1 + len(inputs) + len(outputs) + len(subprogram.packs)))
    touched = {region.buffer for step in subprogram.steps for region in step.operands if region}
    in_place = tuple(
        frozenset(
            position
            for position in allowed
            if layout and (source := inputs[position]) and layout.same_places(source)
        )
        for layout, allowed in zip(layouts, call.in_place_inputs(), strict=True)
    )
    unused, scratch = buffers - touched, Layout((subprogram.scratch_bytes,), (1,), DType.UINT8)
    structure = unused, in_place, [(pack.source, pack.key) for pack in subprogram.packs]
    code = assemble(subprogram)
    return Prepared(call, (*layouts, scratch), subprogram, code, unused, in_place, structure)


on_new_implementation(prepare.cache_clear)

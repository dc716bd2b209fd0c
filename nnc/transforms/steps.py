"""Steps: what a tape must know about a call, worked out once for each command and layouts."""

from __future__ import annotations

import dataclasses
import functools
from typing import TypeAlias

from nnc import cmd
from nnc.commands.communication import Communication
from nnc.commands.framework.base import Command
from nnc.compiler.gradients import autodiff, tangents
from nnc.core.dtypes import DType
from nnc.core.errors import Error
from nnc.core.layout import Layout
from nnc.core.shapes import Shape, Spec, concrete
from nnc.ir.nodes import Node
from nnc.ir.values import Value
from nnc.ir.view_matching import views_between
from nnc.ir.views import IDENTITY, Reshape, View
from nnc.transforms import regions

Layouts: TypeAlias = tuple[Layout | None, ...]


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Step:
    """A node without its values. Positions count the inputs first, and then the outputs."""

    operation: Command | View
    inputs: tuple[Spec | None, ...]
    outputs: tuple[Spec | None, ...]
    recorded: tuple[int, ...] = (0,)
    """The outputs that carry a gradient."""
    saved: tuple[int, ...] = ()
    """The positions of the operands that the backward reads."""
    layouts: Layouts = ()
    """The row-major layouts of the outputs."""
    added: tuple[int, ...] = ()
    """The outputs that only the backward needs, such as dropout's mask."""
    has_gaps: bool = False
    """True unless the outputs that the caller gets are simply the first ones."""
    may_cross_devices: bool = False
    is_copy: bool = False
    """True if the output holds the same value as the input, and so needs no entry."""
    backend: str | None = None


# A step, and the number of the value in each of its input slots.
Entry: TypeAlias = tuple[Step, tuple[int, ...]]
CONSTANT = -1
"""Stands for the number of an operand that is not recorded."""


@functools.lru_cache(maxsize=4096)
def argument_step(layout: Layout) -> Step:
    return Step(IDENTITY, (), (layout.spec,))


@functools.lru_cache(maxsize=4096)
def view_steps(base: Layout, layout: Layout, offset: int) -> tuple[Step, ...]:
    found, source = [], base.spec
    for view in views_between(base, layout, offset):
        result = Spec(view.shape_of(source, {}), source.dtype)
        found.append(Step(view, (source,), (result,)))
        source = result
    return tuple(found)


@functools.lru_cache(maxsize=1024)
def reshaping_step(source: Spec, shape: Shape) -> Step:
    return Step(Reshape(shape), (source,), (Spec(shape, source.dtype),))


@functools.lru_cache(maxsize=1024)
def overwriting_step(base: Layout, count: int) -> Step:
    """Replaces `count` elements of a vector."""
    inputs = base.spec, Spec((count,), DType.INT64), Spec((count,), base.dtype)
    return Step(regions.OVERWRITE, inputs, (base.spec,), saved=(1,))


@functools.lru_cache(maxsize=4096)
def command_step(
    command: Command,
    backend: str | None,
    outputs: Layouts | None,
    *operands: tuple[Layout, bool] | None,
) -> Step | None:
    """Takes each input's layout, and whether that input is recorded.

    Returns None if no gradient can pass from the outputs to a recorded input.
    """
    inputs = tuple(x and x[0] for x in operands)
    is_recorded = [x and x[1] for x in operands]
    call = command.resolve(_specs(inputs), None if outputs is None else _specs(outputs))
    sources, results = (tuple(s and Value("", s) for s in specs) for specs in call[3:])
    node = Node(command, sources, results)
    carriers, carried = autodiff.differentiable(node)
    active = [
        i for i, (x, flag) in enumerate(zip(carriers, is_recorded, strict=False)) if x and flag
    ]
    recorded = tuple(i for i, y in enumerate(carried) if y and y.dtype.is_float)
    if not (active and recorded):
        return None

    read: list[int] = []
    if command.is_backward:
        read = [i for i, x in enumerate(sources) if x]
    elif backward := _backward_of(command):
        call = autodiff.with_saved_outputs(call)
        names = {slot.name for slot in backward.reads} - {*command.forward.ignored_by_backward()}
        slots = zip(call.input_slots + call.output_slots, call.inputs + call.outputs, strict=True)
        read = [i for i, (slot, spec) in enumerate(slots) if spec and slot.name in names]
        read = [i for i in read if not _is_read_for_its_shape(command, i, active)]
    added = tuple(i for i, y in enumerate(results) if call.outputs[i] and not y)
    return Step(
        command,
        call.inputs,
        call.outputs,
        recorded,
        tuple(read),
        tuple(y and Layout.dense(concrete(y.shape), y.dtype) for y in call.outputs),
        added,
        bool(added) or not all(results[: len(node.results)]),
        isinstance(command.forward, Communication),
        command is cmd.data_transfer() and len(sources) == 1,
        backend,
    )


def _is_read_for_its_shape(command: Command, position: int, active: list[int]) -> bool:
    """Whether an input that the backward takes has no effect on the gradients that are wanted."""
    if isinstance(command, tangents.PRODUCTS):
        return [i for i in active if i < 2] in ([position], [])
    return isinstance(command, cmd.concat)


def _backward_of(command: Command) -> Command | None:
    """A command without a backward is an error only if a gradient reaches it."""
    try:
        return command.backward
    except Error:
        return None


def _specs(layouts: Layouts) -> list[Spec | None]:
    return [layout and layout.spec for layout in layouts]

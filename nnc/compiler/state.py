"""Decides where a run writes the next value of each state.

There are three ways, of which the first that applies is taken:

- An append is a `concat` onto the state. The growing axis is outermost in the state's memory, so
  the old contents stay where they are, and only the new part is written behind them. A
  scatter into the longer state may follow, under the conditions of an overwrite.
- An overwrite happens in the state's own memory. It needs a command that can work in place, and
  nothing may read the old contents later. No later node may be able to refuse its input, since a
  refused run must leave the state as it was.
- Any other update becomes an extra output of the function, which then replaces the state.

In a function that runs in stages, any stage may append. Only the last may overwrite, since each
stage's sizes can still be refused.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from nnc import cmd
from nnc.backends.base import Backend
from nnc.commands.framework.base import Command, is_built_in
from nnc.commands.indexing import Scatter
from nnc.compiler.stages import host_operands, split_into_stages
from nnc.core.layout import Layout
from nnc.ir.control import ControlFlow
from nnc.ir.emitter import NameSupply
from nnc.ir.function import Function
from nnc.ir.nodes import Node, last_uses, view_roots
from nnc.ir.states import State
from nnc.ir.values import Value


class StateSlot(NamedTuple):
    """A state, and where a run leaves its next value. At most one position is set."""

    state: State
    output: int | None = None
    """The position of the update among the function's outputs."""
    alias: int | None = None
    """The position of the update among the function's aliases."""
    growing_axis: int | None = None
    is_overwritten: bool = False
    """True if a run may change the old contents in their place."""

    def layout(self, shape: Sequence[int]) -> Layout:
        order = sorted(range(len(shape)), key=lambda axis: axis != self.growing_axis)
        return Layout.dense(shape, self.state.value.dtype, order)


def lower_states(function: Function, backend: Backend) -> tuple[Function, list[StateSlot]]:
    """Turns the updates of states into aliases and outputs, which the scheduler understands."""
    if not function.states:
        return function, []
    function = _with_updates_last(function)
    candidates = _InPlace(function, backend)
    outputs, aliases, slots = dict(function.outputs), dict(function.aliases), []
    names = NameSupply(outputs)
    for name, state in function.states.items():
        value, _, update = state
        if update is None or update is value:
            slots.append(StateSlot(state))
            continue
        grown = candidates.grown_before_scatter(value, update) or update
        axis = candidates.growing_axis(value, grown)
        is_free = aliases.keys().isdisjoint((grown, update))
        if is_free and (axis is not None or candidates.may_overwrite(value, update)):
            aliases |= {grown: value, update: value}
            is_overwritten = axis is None or grown is not update
            slots.append(StateSlot(state, None, len(aliases) - 1, axis, is_overwritten))
        else:
            slots.append(StateSlot(state, output=len(outputs)))
            outputs[names.fresh(name)] = update
    return dataclasses.replace(function, outputs=outputs, aliases=aliases), slots


def can_check_late(function: Function, slots: Sequence[StateSlot]) -> bool:
    """True if a run may go on after a bad index, since it then only wastes its work.

    Its outputs are dropped, and an append writes only behind a state's contents. But an overwrite
    cannot be undone, and a loop might never end.
    """
    appended = {slot.state.value for slot in slots if not slot.is_overwritten}
    return appended.issuperset(function.aliases.values()) and not any(
        isinstance(node.operation, ControlFlow) or any(value.variable for value in node.results)
        for node in function.nodes
    )


def keeps_first_input(node: Node, aliases: Mapping[Value, Value]) -> bool:
    """True if `node` would begin by copying a state onto itself."""
    result = node.outputs[0]
    if result is None or result not in aliases:
        return False
    is_copy = isinstance(node.operation, cmd.concat | Scatter)
    return is_copy and aliases.get(node.operands[0], node.operands[0]) is aliases[result]


def _with_updates_last(function: Function) -> Function:
    """Delays the nodes that only update states, until all others have read the old contents."""
    read = {value for node in function.nodes for value in node.inputs}
    updates = {state.update for state in function.states.values()} - read
    body = sorted(function.body, key=lambda node: updates.issuperset(node.results))
    return function.with_nodes([*body, *function.updates])


class _InPlace:
    """Tells which updates can be written in their state's memory."""

    def __init__(self, function: Function, backend: Backend) -> None:
        self._nodes, self._roots = function.nodes, view_roots(function.nodes)
        self._last_uses = last_uses(function.nodes, function.results)
        self._last_refusal = _last_refusal(function.nodes)
        stages = split_into_stages(function)[:-1]
        self._early = {v for stage in stages for node in stage.function.nodes for v in node.results}
        # A loop that the host drives may hand on a state's own tensor as its result.
        self._early.update(v for s in stages for node in s.then for v in host_operands(node))
        self._producers = {
            value: index
            for index, node in enumerate(function.nodes)
            if not node.operation.is_view and _is_our_own(node.operation, backend)
            for value in node.results
        }

    def growing_axis(self, state: Value, update: Value) -> int | None:
        if update not in self._producers:
            return None
        operation, inputs, _ = self._nodes[self._producers[update]]
        if isinstance(operation, cmd.concat) and inputs[0] is state:
            return operation.axis % state.ndim
        return None

    def grown_before_scatter(self, state: Value, update: Value) -> Value | None:
        """Returns the append to `state` that `update` scatters into, if both can be in place."""
        index = self._producers.get(update)
        if index is None or not isinstance(self._nodes[index].operation, Scatter):
            return None
        grown = self._nodes[index].operands[0]
        is_last_reader = self._last_uses.get(state, -1) < index and state not in self._early
        is_append = self.growing_axis(state, grown) is not None
        return grown if is_append and is_last_reader and self.may_overwrite(grown, update) else None

    def may_overwrite(self, state: Value, update: Value) -> bool:
        index = self._producers.get(update, -1)
        if index < max(self._last_refusal, 0) or self._last_uses.get(state, -1) != index:
            return False
        if state in self._early or update in self._early:
            return False
        node = self._nodes[index]
        return state.spec == update.spec and all(
            value is state and node.call().may_share(node.outputs.index(update), position)
            for position, value in enumerate(node.inputs)
            if self._roots.get(value, value) is state
        )


def _is_our_own(command: Command, backend: Backend) -> bool:
    """False if another package's kernel may take the call. It may not cope with overlap."""
    declaration = type(command.forward)
    kernels = backend.candidates(declaration, command.is_backward)
    return is_built_in(declaration) and len(kernels) == 1


def _last_refusal(nodes: Sequence[Node]) -> int:
    """Returns the index of the last node that may refuse the values that it is given, or -1.

    The layers of a decoder all scatter to the same positions, which only the first can refuse.
    """
    last = -1
    checked: set[Hashable] = set()
    for index, node in enumerate(nodes):
        operation = node.operation
        if operation.is_view:
            continue
        if is_built_in(type(operation.forward)) and not operation.forward.checks_values:
            continue
        if isinstance(operation, Scatter):
            table, indices, _ = node.operands
            if (check := (operation, table.shape, indices)) in checked:
                continue
            checked.add(check)
        last = index
    return last

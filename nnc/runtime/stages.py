"""Runs the stages of a function that has computed dimensions, and the host's work between them.

Each stage has executables of its own, which also depend on the sizes that earlier ones computed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from nnc import cmd
from nnc.backends.base import Backend
from nnc.backends.streams import Stream
from nnc.compiler.executable import Executable
from nnc.compiler.stages import Stage
from nnc.compiler.state import StateSlot
from nnc.core.errors import ShapeError
from nnc.core.tensor import Tensor
from nnc.ir.control import ControlFlow
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Value
from nnc.runtime.host_control import HostControl, Runner
from nnc.runtime.specialisation import MOST_SPECIALISATIONS, Specialisation, Specialiser
from nnc.runtime.states import make_room

Tensors: TypeAlias = dict[Value, Tensor]
Launch: TypeAlias = Callable[[Specialisation, Tensors, list[int], Stream | None], list[Tensor]]


class HostWork(NamedTuple):
    """A branch or a loop that the host has driven."""

    results: Sequence[Tensor]
    repeat: Callable[..., object]
    """Does the work again. It takes the `observe` of `HostControl.run`."""


class StageRunner:
    def __init__(
        self,
        stages: Sequence[Stage],
        appends: Mapping[Value, Value],
        device: str,
        compile_body: Callable[[Function], Runner],
    ) -> None:
        """`appends` has the states that grow in place, with their updates."""
        self._stages, self._appends = stages, appends
        self._controls = {
            node.results[0]: HostControl(node, device, compile_body)
            for stage in stages
            for node in stage.then
            if isinstance(node.operation, ControlFlow)
        }

    def forget_executables(self, states: Sequence[StateSlot], backend: Backend) -> None:
        cache = functools.lru_cache(MOST_SPECIALISATIONS)
        self._specialisations = [
            cache(Specialiser(stage.function, () if stage.then else states, backend).specialise)
            for stage in self._stages
        ]

    def run(
        self,
        launch: Launch,
        arguments: Tensors,
        sizes: dict[str, int],
        stream: Stream | None,
        rehearsed: dict[Value, HostWork] | None = None,
    ) -> tuple[list[Tensor], Executable]:
        """Returns the results, and the executable that needed the most working memory.

        `sizes` gains the computed dimensions. A rehearsal leaves out the last stage, which is the
        only one with effects, and notes each branch and loop under its first result.
        """
        known, results, executables = dict(arguments), [], []
        stages = self._stages if rehearsed is None else self._stages[:-1]
        for stage, specialisations in zip(stages, self._specialisations, strict=False):
            tensors = arguments | {value: known[value] for value in stage.carried}
            chosen = specialisations(
                *[(value, tensor.layout) for value, tensor in tensors.items()],
                computed=tuple([(name, sizes[name]) for name in stage.uses]),
            )
            executables.append(chosen.executable)
            grown = make_room(tensors, self._appends, stage.function.aliases, chosen.executable)
            arguments = arguments | {state: tensors[state] for state in self._appends}
            results = launch(chosen, tensors, [x.address for x in tensors.values()], stream)
            if not stage.then:
                results += [grown[update] for update in self._appends.values()]
                break
            if stream is not None:
                stream.synchronize()
            known.update(zip(stage.function.outputs.values(), results, strict=True))
            known.update(grown)
            for node in stage.then:
                if (control := self._controls.get(first := node.results[0])) is None:
                    sizes.update(_read_dimension(node, known[first]))
                    continue
                made = control.run(known, sizes)
                if rehearsed is not None:
                    rehearsed[first] = HostWork(
                        made, functools.partial(control.run, {**known}, sizes)
                    )
                known.update(zip(node.results, made, strict=True))
            for value in stage.released:
                known.pop(value, None)
        return results, max(executables, key=lambda executable: executable.arena_bytes)


def _read_dimension(node: Node, number: Tensor) -> dict[str, int]:
    (name,) = node.operation.defined_dimensions
    if (size := int(number.item())) < 0:
        raise ShapeError(f"{node.title}: dimension {name!r} must not be negative, found {size}")
    return {name: size}


def with_host_work_done(
    function: Function, rehearsed: Mapping[Value, HostWork]
) -> tuple[Function, Tensors]:
    """Has `function` copy what the host has computed from new arguments, which it also returns."""
    nodes: list[Node] = []
    arguments, read = {}, set(function.results)
    for node in reversed(function.nodes):
        if work := rehearsed.get(node.results[0]):
            for value, tensor in [*zip(node.results, work.results, strict=True)][::-1]:
                arguments[source := Value(value.name, value.spec)] = tensor
                nodes.append(Node(cmd.data_transfer(), (source,), (value,)))
        # The scheduler expects each view to be read, and only the host may have read this one.
        elif not node.operation.is_view or node.results[0] in read:
            nodes.append(node)
            read.update(node.operands)
    return function.with_nodes(nodes[::-1]), arguments

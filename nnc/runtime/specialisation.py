"""Finds or makes the executable for arguments of given layouts."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from nnc.backends.base import Backend
from nnc.compiler.control_scheduler import schedule
from nnc.compiler.executable import Executable
from nnc.compiler.state import StateSlot
from nnc.compiler.template import Template
from nnc.core.layout import Layout
from nnc.core.tensor import Tensor
from nnc.ir.function import Function
from nnc.ir.values import Kind, Value
from nnc.runtime.inputs import InputSizes
from nnc.runtime.states import check_updates

# How many executables a plan keeps. The least recently used one is dropped first.
MOST_SPECIALISATIONS = 64
# A model needs a few templates, since sizes of 0 and 1 and the choice of kernels change a schedule.
_MOST_TEMPLATES = 16

# The names and values of computed dimensions, in a form that a cache can take as a key.
ComputedSizes: TypeAlias = tuple[tuple[str, int], ...]


@dataclass(slots=True)
class BoundConstants:
    """The constants of a template, which all its executables share."""

    current: tuple[object, list[Tensor], list[int]] = (None, [], [])
    """The pool's keys when the constants were fetched, their tensors, and their addresses."""


class Specialisation(NamedTuple):
    executable: Executable
    constants: BoundConstants


class _Entry(NamedTuple):
    template: Template
    size_kinds: list[int]
    constants: BoundConstants


class Specialiser:
    def __init__(self, function: Function, states: Sequence[StateSlot], backend: Backend) -> None:
        self._function, self._states, self._backend = function, states, backend
        self._origins = {
            str(size): value
            for value in function.arguments
            for size in value.shape
            if not isinstance(size, int)
        }
        self._templates: deque[_Entry] = deque(maxlen=_MOST_TEMPLATES)

    def sizes(self, layouts: Mapping[Value, Layout]) -> InputSizes:
        return InputSizes(self._origins, layouts)

    def specialise(
        self, *arguments: tuple[Value, Layout], computed: ComputedSizes = ()
    ) -> Specialisation:
        """For a stage, the arguments include results of earlier stages, which need no check."""
        layouts = dict(arguments)
        sizes = self.sizes({v: each for v, each in arguments if v.kind is not Kind.COMPUTED})
        of_inputs = sizes.of_inputs
        sizes.update(computed)
        # Sizes of 0 and 1 change a schedule the most, so templates that agree on those come first.
        kinds = [min(size, 2) for size in sizes.values()]
        for entry in sorted(self._templates, key=lambda entry: entry.size_kinds != kinds):
            if executable := entry.template.instantiate(layouts, sizes):
                break
        else:
            template = schedule(self._function, layouts, sizes, self._backend)
            executable = template.instantiate(layouts, sizes)
            assert executable, "a template fits the shapes that it was made for"
            self._templates.appendleft(entry := _Entry(template, kinds, BoundConstants()))
        check_updates(self._states, executable, layouts, of_inputs)
        return Specialisation(executable, entry.constants)

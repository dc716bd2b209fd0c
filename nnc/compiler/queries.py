"""The questions that the scheduler asks about a node, whose answers depend on sizes.

A query refers to layouts by their numbers in a table, so all layers of a network that do the same
share one query. An answer has the layouts of the node's outputs, and a `structure`, which sums up
everything else that the scheduler's decisions rest on.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from nnc.backends.base import Backend
from nnc.commands.framework.base import Command
from nnc.compiler.control_queries import (
    BranchQuery,
    Control,
    ControlQuery,
    DenseQuery,
    Laid,
    RowQuery,
)
from nnc.compiler.preparation import Prepared, Request
from nnc.compiler.tracing import Replayed
from nnc.core import dims, shapes
from nnc.core.errors import ShapeError
from nnc.core.layout import Layout
from nnc.core.shapes import Spec
from nnc.ir.views import View

Sizes: TypeAlias = Mapping[str, int]


class Wanted(NamedTuple):
    """What the scheduler requires of an output. By default, the backend chooses its layout."""

    spec: Spec
    row_major: bool = False
    strides_of: int | None = None
    """The number of a layout whose strides the output must have."""
    like: int | None = None
    """The number of the very layout that the output must have."""

    def resolve(self, layouts: Sequence[Layout], sizes: Sizes) -> Layout | Spec:
        shape, dtype = dims.substitute(self.spec.shape, sizes), self.spec.dtype
        if self.like is not None:
            if shape != (place := layouts[self.like]).shape:
                raise ShapeError(
                    "every branch and round must give the same shapes, but "
                    f"{Spec(shape, dtype)} would take the place of {place.spec}"
                )
            return place
        if self.strides_of is not None:
            return Layout(shape, layouts[self.strides_of].strides, dtype)
        if self.row_major:
            return Layout.dense(shapes.concrete(shapes.checked(shape)), dtype)
        return Spec(shape, dtype)


class CommandQuery(NamedTuple):
    """Asks for the steps of a command."""

    command: Command
    inputs: tuple[int | None, ...]
    constants: tuple[int, ...]
    """The positions of the inputs that may be packed ahead of time."""
    outputs: tuple[Wanted | None, ...]
    is_in_place: bool = False
    """Whether the first output starts where the first input does."""

    @property
    def reads(self) -> list[int]:
        wanted = [each for each in self.outputs if each]
        numbers = [*self.inputs, *(n for each in wanted for n in (each.strides_of, each.like))]
        return [number for number in numbers if number is not None]

    @property
    def size_names(self) -> frozenset[str]:
        shapes = tuple(each.spec.shape for each in self.outputs if each)
        return self.command.size_names | dims.names(shapes)

    def request(self, layouts: Sequence[Layout], sizes: Sizes, backend: Backend) -> Request:
        inputs = tuple([None if number is None else layouts[number] for number in self.inputs])
        outputs = tuple([each and each.resolve(layouts, sizes) for each in self.outputs])
        command = self.command.sized(sizes)
        return Request(backend, command, inputs, self.constants, outputs, self.is_in_place)


class Viewed(NamedTuple):
    layouts: tuple[Layout, ...]
    """The view's layout. Empty if strides cannot express the view, so that it needs a copy."""
    offset: int
    """In bytes."""
    structure: object


@dataclasses.dataclass(frozen=True, slots=True)
class ViewQuery:
    """Asks for the layout and offset of a view."""

    view: View = dataclasses.field(compare=False)
    text: str
    source: int

    @property
    def reads(self) -> list[int]:
        return [self.source]

    @property
    def size_names(self) -> frozenset[str]:
        return self.view.size_names

    def answer(self, layouts: Sequence[Layout], sizes: Sizes, backend: Backend) -> Viewed:
        if not (viewed := self.view.apply(layouts[self.source], sizes)):
            return Viewed((), 0, None)
        layout, start = viewed
        return Viewed((layout,), start * layout.dtype.itemsize, start == 0)


Query: TypeAlias = CommandQuery | ViewQuery | DenseQuery | RowQuery | ControlQuery | BranchQuery
Answer: TypeAlias = Prepared | Replayed | Viewed | Laid | Control
# The answers that have steps.
LOWERED = (Prepared, Replayed, Control)

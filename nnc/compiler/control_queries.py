"""The queries that only control flow asks. `queries` says what a query is."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from nnc.backends.base import Backend
from nnc.backends.builder import Subprogram
from nnc.backends.control import control_step
from nnc.backends.program import Code, assemble
from nnc.commands.framework.operation import Sizes
from nnc.core import dims, shapes
from nnc.core.dims import Size
from nnc.core.errors import ShapeError
from nnc.core.layout import Layout
from nnc.core.shapes import Spec
from nnc.ir.control import row_of
from nnc.native import lib

NO_BOUND = 2**63 - 1


class Laid(NamedTuple):
    layouts: tuple[Layout, ...]
    structure: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class DenseQuery:
    """Asks for the row-major layout of a spec."""

    spec: Spec

    @property
    def reads(self) -> list[int]:
        return []

    @property
    def size_names(self) -> frozenset[str]:
        return dims.names(self.spec.shape)

    def answer(self, layouts: Sequence[Layout], sizes: Sizes, backend: Backend) -> Laid:
        shape = shapes.concrete(shapes.checked(dims.substitute(self.spec.shape, sizes)))
        return Laid((Layout.dense(shape, self.spec.dtype),))


@dataclasses.dataclass(frozen=True, slots=True)
class RowQuery:
    """Asks for the layout of one row of a value, which must have `length` of them."""

    source: int
    length: Size

    @property
    def reads(self) -> list[int]:
        return [self.source]

    @property
    def size_names(self) -> frozenset[str]:
        return dims.names(self.length)

    def answer(self, layouts: Sequence[Layout], sizes: Sizes, backend: Backend) -> Laid:
        source = layouts[self.source]
        row_of(source.spec, dims.evaluate(self.length, sizes))
        return Laid((Layout(source.shape[1:], source.strides[1:], source.dtype),))


@dataclasses.dataclass(frozen=True, slots=True)
class BranchQuery:
    """Asks which branch the sizes choose. A template serves only those that choose alike."""

    index: Size

    @property
    def reads(self) -> list[int]:
        return []

    @property
    def size_names(self) -> frozenset[str]:
        return dims.names(self.index)

    def answer(self, layouts: Sequence[Layout], sizes: Sizes, backend: Backend) -> Laid:
        return Laid((), bool(dims.substitute(self.index, sizes)))


class Control(NamedTuple):
    """The answer to a `ControlQuery`."""

    subprogram: Subprogram
    code: Code
    layouts: tuple[Layout, ...] = ()
    structure: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class ControlQuery:
    """Asks for a control step. The fields are those of `nnc_control`."""

    action: int
    operand: int | None = None
    """The number of the operand's layout."""
    label: int = 0
    count: Size = 0
    counter: int = 0
    row: int = 0
    is_reversed: bool = False
    takes_negative: bool = False

    @property
    def reads(self) -> list[int]:
        return [] if self.operand is None else [self.operand]

    @property
    def size_names(self) -> frozenset[str]:
        return dims.names(self.count)

    def answer(self, layouts: Sequence[Layout], sizes: Sizes, backend: Backend) -> Control:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        operand = None if (number := fields.pop("operand")) is None else layouts[number]
        fields["count"] = max(dims.substitute(self.count, sizes), 0)
        if operand and self.action == lib.NNC_SEEK:
            fields["row_bytes"] = operand.strides[0] * operand.dtype.itemsize
        elif operand and operand.size != 1:
            raise ShapeError(f"a predicate, index or limit has one element, found {operand.spec}")
        subprogram = control_step(backend.builder(1), fields, operand)
        return Control(subprogram, assemble(subprogram))

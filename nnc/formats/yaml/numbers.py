"""Turns the numbers among a node's inputs into constants, of the dtype of the other inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nnc.commands.framework import slots
from nnc.commands.framework.base import Forward
from nnc.core.dtypes import DType
from nnc.formats.yaml.document import Entry
from nnc.formats.yaml.syntax import computed
from nnc.formats.yaml.weight_loader import literal
from nnc.ir.builder import Builder
from nnc.ir.emitter import NameSupply
from nnc.ir.symbols import Symbol


class Number(NamedTuple):
    """An input that has no dtype yet."""

    value: float
    entry: Entry


def as_number(entry: Entry) -> Number | None:
    value = computed(entry.value)
    return Number(value, entry) if isinstance(value, int | float) else None


class NumberPool:
    """Adds one constant to a graph for each number and dtype."""

    def __init__(self, graph: Builder) -> None:
        self._graph, self._names = graph, NameSupply(graph)
        self._constants: dict[tuple[str, DType], Symbol] = {}

    def symbols(
        self, inputs: Sequence[Symbol | Number | None], operation: object = None
    ) -> list[Symbol | None]:
        """Replaces the numbers among the inputs of `operation`, or of a block."""
        if not any(isinstance(each, Number) for each in inputs):
            return [each for each in inputs if not isinstance(each, Number)]
        # Indices and conditions have dtypes of their own, unrelated to that of the data.
        apart = _positions_without_gradient(operation, len(inputs))
        dtypes = {
            side: _common_dtype([x for i, x in enumerate(inputs) if (i in apart) == side])
            for side in (False, True)
        }
        return [
            self._constant(each, dtypes[position in apart]) if isinstance(each, Number) else each
            for position, each in enumerate(inputs)
        ]

    def _constant(self, number: Number, dtype: DType) -> Symbol:
        key = repr(number.value), dtype
        if key not in self._constants:
            with number.entry.locate_errors():
                value = literal(float(number.value) if dtype.is_float else number.value, dtype)
            name = self._names.fresh(repr(number.value))
            self._constants[key] = self._graph.constant(name, value, copy=False)
        return self._constants[key]


def _positions_without_gradient(operation: object, count: int) -> set[int]:
    if not isinstance(operation, Forward):
        return set()
    names = {slot.name for slot in slots.parse(operation.no_gradient)}
    return {i for i, slot in enumerate(operation.input_slots(count)) if slot.name in names}


def _common_dtype(inputs: Sequence[Symbol | Number | None]) -> DType:
    """Returns the dtype of the symbols, a float if there is one, or else that of the numbers."""
    if dtypes := [each.dtype for each in inputs if isinstance(each, Symbol)]:
        return next((dtype for dtype in dtypes if dtype.is_float), dtypes[0])
    kinds = {type(each.value) for each in inputs if isinstance(each, Number)}
    return DType.FLOAT32 if float in kinds else DType.INT64 if int in kinds else DType.BOOL

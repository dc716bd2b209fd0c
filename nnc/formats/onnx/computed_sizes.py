"""Turns the entries of a shape-like input that only a run can tell into computed dimensions.

Such an input is usually a list in which most entries are known, as in `[batch, 80, frames]`, and
the same number often reaches several operators by different nodes. So the list is first evaluated
symbolically, with an unknown for each number that comes from data. An entry without unknowns is
known after all, and entries with equal expressions share one dimension.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Any

import numpy as np

from nnc import cmd
from nnc.core import dims
from nnc.core.dims import Size, floats, terms
from nnc.core.dtypes import Array, DType
from nnc.core.errors import ShapeError
from nnc.core.shapes import concrete, format_shape
from nnc.expressions.dimensions import shared_dimension
from nnc.formats.onnx.constant_propagation import (
    ConstantPropagator,
    concretize,
    has_at_most,
    results_of,
)
from nnc.ir.nodes import Node
from nnc.ir.symbols import Symbol

# Beyond these limits, a tensor's entries simply count as unknowns.
_MOST_ENTRIES, _MOST_NODES_DEEP = 64, 32
# No name of a dimension can begin with this.
_UNKNOWN = "?"
# A dimension is an integer, so a float goes in fixed point. This keeps every bit of a float32 from
# 2^-17 to 2^23.
_FIXED_POINT = 2**40


class ComputedSizes:
    def __init__(self, values: ConstantPropagator) -> None:
        self._values = values
        self._expressions: dict[Symbol, Array] = {}
        self._numbers = itertools.count()
        self._last_rounds: dict[str, Size] = {}
        """The greatest value of each unknown that is the number of a loop's round."""

    def known(self, symbol: Symbol, what: str) -> list[Any]:
        """The entries of `symbol`, with None for each that only a run can tell."""
        if (array := self._values.if_known(symbol)) is None:
            if dims.mentioned(symbol.shape):
                found = format_shape(symbol.shape)
                raise ShapeError(f"{what} must have a fixed length, found shape {found}")
            array = self._evaluated(symbol, _MOST_NODES_DEEP)
        return [None if _has_unknowns(entry) else entry for entry in array.ravel().tolist()]

    def size(self, number: Symbol) -> Size:
        """One integer as a size. A run in which it is negative fails."""
        (entry,) = self._evaluated(number, _MOST_NODES_DEEP).ravel().tolist()
        if not _has_unknowns(entry):
            known: Size = entry
            return known
        # A range clamps its length at 0, and should still match the shapes made of the same number.
        return shared_dimension(number, dims.larger(entry, 0))

    def note_rounds(self, number: Symbol, count: Size) -> None:
        """Notes that the argument `number` of a loop's body counts from 0 to less than `count`."""
        (name,) = dims.names(self._evaluated(number, 0).item())
        self._last_rounds[name] = count - 1

    def window(self, starts: Symbol, ends: Symbol, entry: int, size: Size) -> Size | None:
        """The width of a slice such as `x[2*i : 2*i + 3]`, if it fits `size` in every round."""
        start, end = (self._evaluated(x, _MOST_NODES_DEEP).flat[entry] for x in (starts, ends))
        names = dims.names(start)
        unknowns = [name for name in names if name.startswith(_UNKNOWN)]
        if len(unknowns) != 1 or unknowns[0] not in self._last_rounds or _has_unknowns(end - start):
            return None
        sizes: dict[str, Size] = {name: terms.named(name) for name in names}
        first, second = (dims.evaluate(start, sizes | {unknowns[0]: i}) for i in (0, 1))
        step, width = second - first, end - start
        fits = (
            start == first + step * sizes[unknowns[0]]
            and all(dims.at_most(0, each) for each in (first, step, width))
            and dims.at_most(first + step * self._last_rounds[unknowns[0]] + width, size)
        )
        return width if fits else None

    def real(self, number: Symbol) -> Any:
        """One float that is not negative, for a parameter that accepts expressions in sizes."""
        scaled = (number.astype(DType.FLOAT64) * _FIXED_POINT).astype(DType.INT64)
        return floats.call("div", self.size(scaled), _FIXED_POINT)

    def _evaluated(self, symbol: Symbol, depth: int) -> Array:
        if value := self._values.value(symbol):
            return value.array
        if symbol not in self._expressions:
            node, found = symbol.graph.producer(symbol), []
            if node and depth and _is_followed(node):
                arrays = [self._evaluated(each, depth - 1) for each in node.operands]
                with contextlib.suppress(ShapeError):  # the expression has grown too long
                    found = results_of(node, arrays)
            self._expressions[symbol] = (
                concretize(found[0], symbol.dtype) if found else self._unknowns(symbol)
            )
        return self._expressions[symbol]

    def _unknowns(self, symbol: Symbol) -> Array:
        entries = []
        for number in itertools.islice(self._numbers, symbol.spec.size):
            entries.append(unknown := terms.named(f"{_UNKNOWN}{number}"))
            for factor in terms.factors_of(unknown):
                factor.bounds = (-math.inf, math.inf)
        return np.array(entries, object).reshape(concrete(symbol.shape))


def _is_followed(node: Node[Symbol]) -> bool:
    """Unknowns are integers, so a float is followed only where it is moved."""
    symbols = (*node.operands, *node.results)
    only_moves = node.operation.is_view or isinstance(node.operation, cmd.concat)
    return (
        len(node.results) == 1
        and all(has_at_most(_MOST_ENTRIES, each) for each in symbols)
        and (only_moves or not any(each.dtype.is_float for each in symbols))
    )


def _has_unknowns(entry: object) -> bool:
    return any(name.startswith(_UNKNOWN) for name in dims.names(entry))

"""`==` and `!=`, which compare elements, and yet let programs look for an operand in a list.

Python asks for the truth of `a == b` for each entry of the list. Where the elements cannot answer
that, the result's truth says whether `a` and `b` are the same object, whatever their shapes.
"""

from __future__ import annotations

import numbers
from typing import Any, NoReturn

from nnc.commands import logic
from nnc.commands.framework.base import Command
from nnc.core import dims
from nnc.core.errors import Error, GraphError
from nnc.core.tensor import Tensor
from nnc.expressions.dispatch import graph_of
from nnc.expressions.operators import compare, is_operand
from nnc.ir.shared import keeps_writes
from nnc.ir.symbols import PendingSymbol, Symbol


class _Equality(Tensor):
    """The result for two tensors, or a tensor and a list, unless it has just one element."""

    __slots__ = ("_truth",)

    def __init__(self, result: Tensor, truth: bool) -> None:
        super().__init__(result.storage, result.layout, result.offset, result.writable)
        self._truth = truth

    def __bool__(self) -> bool:
        return self._truth


class _Incomparable(Tensor):
    """The result for tensors whose elements cannot be compared. Any use but its truth fails."""

    __slots__ = ("_error", "_truth")

    def __init__(self, error: Error, truth: bool) -> None:
        self._error, self._truth = error, truth

    def __bool__(self) -> bool:
        return self._truth

    def __getattr__(self, name: str) -> NoReturn:
        raise self._error


def equal(self: Any, other: Any) -> Any:
    return _compare(logic.equal(), self, other, self is other)


def not_equal(self: Any, other: Any) -> Any:
    return _compare(logic.not_equal(), self, other, self is not other)


def _compare(command: Command, a: Any, b: Any, truth: bool) -> Any:
    if isinstance(b, list | tuple):
        if not _holds_numbers(b):
            return NotImplemented
    elif not isinstance(b, Tensor | Symbol):
        return compare(command, a, b) if is_operand(b) else NotImplemented
    if (graph := graph_of((a, b))) is not None:
        return PendingSymbol(graph, lambda: compare(command, a, b), lambda: _truth(a, b, truth))
    try:
        result = compare(command, a, b)
    except Error as error:
        return _Incomparable(error, truth)
    return result if result.size == 1 else _Equality(result, truth)


def _holds_numbers(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_holds_numbers, value))
    return isinstance(value, numbers.Real)


def _truth(a: Any, b: Any, by_identity: bool) -> bool:
    """A compiled function must not branch by identity where its tensors would compare values."""
    sizes = (x.size for x in (a, b) if isinstance(x, Tensor | Symbol))
    if keeps_writes() and a is not b and all(dims.equal(size, 1) for size in sizes):
        raise GraphError(
            "a compiled function is traced before its tensors have values, so Python cannot "
            "branch on `==` or `!=`: choose between results with nnc.cond or nnc.where"
        )
    return by_identity

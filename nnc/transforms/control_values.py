"""The values that go into and come out of the functions of branches and loops.

They are tensors and numbers in nested containers. A Python number has no dtype of its own: as in
arithmetic, it takes that of the tensors which it meets.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from nnc.commands.conversion import datatype_conversion
from nnc.core.dims import Dim
from nnc.core.dtypes import DType
from nnc.core.errors import DTypeError, OperandError, brief
from nnc.core.shapes import Spec
from nnc.core.tensor import Tensor
from nnc.expressions.dispatch import traced_graph
from nnc.expressions.promotion import NUMBERS, as_operand, kind_of, result_type, scalar
from nnc.ir import bodies
from nnc.ir.control import OpenBody
from nnc.ir.nodes import Node
from nnc.ir.symbols import Symbol
from nnc.ir.values import Value
from nnc.transforms import trees
from nnc.transforms.trees import Structure

T = TypeVar("T")


class _PromotedError(Exception):
    """Abandons a loop, since a number that it carries has taken another dtype."""


class Tree:
    """The tensors in nested tuples, lists and dicts. None may stand anywhere, and stays None."""

    def __init__(self, tree: Any, beside: Any = ()) -> None:
        leaves, self._structure = trees.flatten(tree)
        self._is_present = [x is not None for x in leaves]
        peers = [*leaves, *trees.flatten(beside)[0]]
        self.leaves = [x for x in leaves if x is not None]
        self._peers = [x for x in peers if isinstance(x, Tensor | Symbol)]

    @property
    def initial(self) -> list[Any]:
        return [_operand(x, self._peers) for x in self.leaves]

    def rebuilt(self, leaves: Sequence[Any]) -> Any:
        rest = iter(leaves)
        found = [next(rest) if is_present else None for is_present in self._is_present]
        return trees.unflatten(self._structure, found)

    def alike(self, tree: Any, name: str, beside: Any = ()) -> Tree:
        """Checks that `tree` has this structure. Its dicts may have their keys in any order."""
        other = Tree(trees.in_order_of(self._structure, tree), beside)
        if (expected := self.outline()) != (found := other.outline()):
            raise OperandError(f"{name} must have the structure {expected}, found {found}")
        return other

    def outline(self) -> str:
        """Lists and tuples count as the same, since functions mix them freely."""
        marks = iter(["tensor" if is_present else "None" for is_present in self._is_present])

        def text(structure: Structure | None) -> str:
            if structure is None:
                return next(marks)
            parts = list(map(text, structure.children))
            if structure.keys is None:
                return f"({', '.join(parts)})"
            return "{" + ", ".join(map("{!r}: {}".format, structure.keys, parts)) + "}"

        return text(self._structure)


class Carried(Tree):
    """The values that a loop starts with, against which each round's are checked."""

    def __init__(self, title: str, carried: Any) -> None:
        super().__init__(carried)
        self._title, self._given = title, self.leaves
        self._tried: set[tuple[int, DType]] = set()
        self.leaves = self.initial

    def settled(self, loop: Callable[[], T]) -> T:
        """Calls `loop` again if its body shows that a number, such as a sum's 0, needs a dtype."""
        while True:
            self.leaves = [
                self._from_number(given, x) if is_number(given) else x
                for given, x in zip(self._given, self.leaves, strict=True)
            ]
            with contextlib.suppress(_PromotedError):
                return loop()

    def next(self, result: Any) -> list[Any]:
        """Checks what a body has returned. A number takes the dtype of the value it replaces."""
        new = self.alike(result, f"{self._title}: the carried value that the body returns")
        found = [
            self._from_number(x, old) if _fits(x, old.dtype) else _operand(x, [old])
            for old, x in zip(self.leaves, new.leaves, strict=True)
        ]
        changed = [(i, x.dtype) for i, x in enumerate(found) if x.dtype is not self.leaves[i].dtype]
        for position, dtype in changed:
            given = self._given[position]
            if is_number(given) and _fits(given, dtype) and (position, dtype) not in self._tried:
                self._tried.add((position, dtype))
                self.leaves[position] = scalar(given, dtype, self.leaves[position])
                raise _PromotedError
        for position, dtype in changed:
            raise DTypeError(
                f"{self._title}: carried value {position} starts as "
                f"{self.leaves[position].dtype}, but the body returns {dtype}"
            )
        return found

    @staticmethod
    def _from_number(number: Any, like: Any) -> Any:
        """Where the loop runs at once, the result is writable, so that `count += 1` works."""
        x = scalar(number, like.dtype, like)
        return x.copy() if traced_graph() is None and isinstance(x, Tensor) else x


class Branches:
    """Traces the branches of one node, which must all return the structure of the first."""

    def __init__(self, graph: Any, title: str, operands: Sequence[Any]) -> None:
        self._graph, self._title, self._operands = graph, title, operands
        self._results: list[Tree] = []

    def build(self, branch: Callable[..., Any]) -> bodies.Build:
        def traced(_: list[Symbol]) -> list[Symbol]:
            # As symbols, the operands make the branch add nodes where it would compute at once.
            leaves, structure = trees.flatten(tuple(self._operands))
            given = [as_symbol(self._graph, x) if is_array(x) else x for x in leaves]
            returned, name = (
                branch(*trees.unflatten(structure, given)),
                f"{self._title}: each branch's result",
            )
            result = self._results[0].alike(returned, name) if self._results else Tree(returned)
            self._results.append(result)
            return as_symbols(self._graph, [x for x in result.leaves if not is_number(x)])

        return traced

    def complete(self, traced: Sequence[OpenBody]) -> list[OpenBody]:
        """Adds the numbers among the results, whose dtypes depend on all the branches."""
        rows = []
        for body, tree in zip(traced, self._results, strict=True):
            symbols = iter(body.results)
            rows.append([x if is_number(x) else next(symbols) for x in tree.leaves])
        columns, completed = list(zip(*rows, strict=True)), []
        for body, row in zip(traced, rows, strict=True):
            nodes = list(body.nodes)
            results = [self._promoted(*pair, nodes) for pair in zip(row, columns, strict=True)]
            completed.append(OpenBody((), nodes, results))
        return completed

    def _promoted(self, x: Any, peers: Sequence[Any], nodes: list[Node]) -> Value:
        """One branch's result, beside those of all. Only a number can change a symbol's dtype."""
        model = next((each for each in peers if not is_number(each)), None)
        numbers = list(filter(is_number, peers))
        if is_number(x):
            number = scalar(
                x, result_type(*numbers) if model is None else result_type(model, *numbers)
            )
            # Filling a larger shape would change a sum, compared with the same code on tensors.
            if model is not None and all(size == 1 for size in model.shape):
                number = number.reshape(model.shape)
            return as_symbol(self._graph, number)
        result: Value = x
        if (dtype := result_type(x, *numbers)) is not x.dtype:
            result = Value(self._graph.fresh_name("promoted"), Spec(x.shape, dtype))
            nodes.append(Node(datatype_conversion(dtype), (x,), (result,)))
        return result

    def rebuilt(self, results: Sequence[Symbol]) -> Any:
        return self._results[0].rebuilt(results)


def _fits(x: object, dtype: DType) -> bool:
    """Whether `x` is a number that takes `dtype` when it meets a tensor of that dtype."""
    return isinstance(x, NUMBERS) and kind_of(result_type(x)) <= kind_of(dtype)


def _operand(x: Any, peers: Sequence[Any]) -> Any:
    if not is_data(x):
        raise OperandError(
            "branches and loops take and return tensors and numbers, or tuples, lists and dicts "
            f"of them, found {brief(x)}"
        )
    return as_operand(x, *peers)


def as_symbol(graph: Any, x: Any) -> Symbol:
    x = _operand(x, ())
    symbol: Symbol = graph.symbol(x) if isinstance(x, Symbol) else graph.capture(x)
    return symbol


def as_symbols(graph: Any, values: Sequence[Any]) -> list[Symbol]:
    return [as_symbol(graph, x) for x in values]


def is_array(x: object) -> bool:
    return isinstance(x, Tensor | np.ndarray)


def is_number(x: object) -> bool:
    return isinstance(x, NUMBERS) and not isinstance(x, Dim)


def is_data(x: object) -> bool:
    return isinstance(x, (Tensor, Symbol, np.ndarray, *NUMBERS))

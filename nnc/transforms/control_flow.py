"""`nnc.cond`, `nnc.case`, `nnc.while_loop` and `nnc.scan`.

On tensors these are Python's own `if`, `while` and `for`, which a tape records like any others. On
symbols they trace their functions, and add one node.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nnc.commands.framework.parameters import between, checked, flag, integer, optional, or_size
from nnc.core import recording
from nnc.core.dims import Dim
from nnc.core.errors import (
    DTypeError,
    OperandError,
    ParameterError,
    ShapeError,
    brief,
    error_context,
)
from nnc.core.shapes import Spec
from nnc.core.tensor import Tensor
from nnc.expressions.control import branch_number
from nnc.expressions.creation import zeros
from nnc.expressions.dispatch import device_of, graph_for, graph_within, traced_graph
from nnc.expressions.manipulation import stack
from nnc.expressions.promotion import NUMBERS, as_operand, kind_of, result_type, scalar
from nnc.ir import bodies
from nnc.ir.control import row_of
from nnc.ir.shared import SharedTensor, tracing
from nnc.ir.symbols import Symbol
from nnc.transforms import trees
from nnc.transforms.trees import Structure

_ROUNDS = optional(or_size(between(0, 2**63 - 1, integer)))


def cond(
    predicate: Any,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    *operands: Any,
    varying_shapes: bool = False,
) -> Any:
    """`if_true(*operands)` if `predicate`, which has one element, is not zero, else `if_false`'s.

    In a graph, both must return the same structure and dtypes, and without `varying_shapes` the
    same shapes.
    """
    _require_functions(if_true=if_true, if_false=if_false)
    graph = _graph_of(predicate, operands)
    if graph is None or _is_number(predicate):
        is_true = _number(predicate, "cond: the predicate")
        result = (if_true if is_true else if_false)(*operands)
        if (graph := _graph_to_follow(predicate, result)) is None:
            return _result_of(result, operands)
    branches = _Branches(graph, "cond", operands)
    with _tracing(graph):
        chooser = _symbol(graph, predicate)
        _require_one_element(chooser, "cond: the predicate")
        first, second = map(branches.build, (if_true, if_false))
        results = bodies.add_cond(graph, chooser, first, second, varying=bool(varying_shapes))
    return branches.rebuilt(results)


def case(
    index: Any, branches: Sequence[Callable[..., Any]], *operands: Any, varying_shapes: bool = False
) -> Any:
    """`branches[index](*operands)`. A negative index returns the operands, or the only one.

    An index past the last branch is an error.
    """
    if not isinstance(branches, list | tuple) or not branches:
        raise ParameterError(f"branches must be a list of functions, found {brief(branches)}")
    _require_functions(**{f"branch {number}": each for number, each in enumerate(branches)})
    unchanged = operands[0] if len(operands) == 1 else operands
    graph = _graph_of(index, operands)
    if graph is None or _is_number(index):
        if isinstance(number := _number(index, "case: the index"), float):
            raise DTypeError(f"case: the index must be a whole number, found {number}")
        with error_context("case"):
            number = branch_number(int(number), len(branches), True)
        result = unchanged if number < 0 else branches[number](*operands)
        if (graph := _graph_to_follow(index, result)) is None:
            return _result_of(result, operands)
    traced = _Branches(graph, "case", operands)
    with _tracing(graph):
        leaves = [x for x in trees.flatten(unchanged)[0] if x is not None]
        default = [_symbol(graph, x) for x in leaves] if all(map(_is_data, leaves)) else None
        builds = list(map(traced.build, branches))
        results = bodies.add_case(
            graph, _symbol(graph, index), builds, default, varying=bool(varying_shapes)
        )
    return traced.rebuilt(results)


def while_loop(
    test: Callable[[Any], Any],
    body: Callable[[Any], Any],
    carried: Any,
    max_rounds: Any = None,
    *,
    varying_shapes: bool = False,
) -> Any:
    """Repeats `carried = body(carried)` while `test(carried)`, and at most `max_rounds` times.

    In a graph, the loop has a gradient only with `max_rounds`, which may be a named size.
    With `varying_shapes`, the carried values may change their sizes from round to round.
    """
    _require_functions(test=test, body=body)
    max_rounds = checked("max_rounds", max_rounds, _ROUNDS)
    values = _Carried("while_loop", carried)
    graph = _graph_of(max_rounds, carried)
    if graph is None:
        current = values.initial
        for _ in itertools.count() if max_rounds is None else range(max_rounds):
            verdict = test(values.rebuilt(current))
            if (graph := graph_within(verdict)) is not None:
                break
            if not _number(verdict, "while_loop: the test's result"):
                break
            result = body(values.rebuilt(current))
            if (graph := graph_within(result)) is not None:
                break
            current = values.next(result)
        if graph is None:
            return values.rebuilt(current)
    # Either an operand is a symbol, or the functions have turned out to use one from outside.

    def build_test(arguments: list[Symbol]) -> list[Symbol]:
        return [_symbol(graph, test(values.rebuilt(arguments)))]

    def build_body(arguments: list[Symbol]) -> list[Symbol]:
        return _symbols(graph, values.next(body(values.rebuilt(arguments))))

    with _tracing(graph):
        initial = _symbols(graph, values.initial)
        results = bodies.add_loop(
            graph,
            build_body,
            initial,
            test=build_test,
            length=max_rounds,
            varying=bool(varying_shapes),
        )
    return values.rebuilt(results)


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    carried: Any,
    xs: Any = None,
    *,
    length: Any = None,
    reverse: bool = False,
    varying_shapes: bool = False,
) -> tuple[Any, Any]:
    """Does `carried, y = body(carried, x)` for each `x` along the first axis of `xs`.

    Returns the last `carried`, and the `y` of all rounds stacked along a new first axis. Without
    `xs` there are `length` rounds. With `reverse` they go from the last row to the first.
    """
    _require_functions(body=body)
    length = checked("length", length, _ROUNDS)
    reverse = checked("reverse", reverse, flag)
    values, scanned = _Carried("scan", carried), _Tree(xs, carried)
    if length is None and not scanned.initial:
        raise OperandError("scan: there is nothing to scan over: pass xs, or a length")
    stacked: list[_Tree] = []

    def one_round(current: Sequence[Any], rows: Sequence[Any]) -> list[Any]:
        pair = body(values.rebuilt(current), scanned.rebuilt(rows))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise OperandError(f"scan: the body must return (carried, y), found {brief(pair)}")
        stacked[1:] = [y := _Tree(pair[1], current)]
        stacked[0].require_alike(y, "scan: each round's y")
        return [*values.next(pair[0]), *y.initial]

    count, graph = len(values.initial), _graph_of(length, (carried, xs))
    results = None
    if graph is None:
        results = _scan_at_once(one_round, values.initial, scanned.initial, length, reverse)
        graph = graph_within(results)
    if graph is not None:
        with _tracing(graph):
            results = bodies.add_loop(
                graph,
                lambda given: _symbols(graph, one_round(given[:count], given[count:])),
                _symbols(graph, values.initial),
                _symbols(graph, scanned.initial),
                length=length,
                is_reversed=reverse,
                varying=bool(varying_shapes),
            )
    assert results is not None
    return values.rebuilt(results[:count]), stacked[0].rebuilt(results[count:])


def _scan_at_once(
    one_round: Callable[[Sequence[Any], Sequence[Any]], list[Any]],
    carried: list[Any],
    scanned: list[Any],
    length: int | None,
    reverse: bool,
) -> list[Any]:
    """Gives up, and returns a round's results, if the body turns out to use symbols."""
    count = len(carried)
    length = next((x.shape[0] for x in scanned if x.ndim), 0) if length is None else length
    with error_context("scan"):
        specs = [row_of(Spec(x.shape, x.dtype), length) for x in scanned]
    if not length:
        # Only the body knows the shapes of its results, so it sees one row of zeros.
        with recording.using(None):
            results = one_round(carried, [zeros(*each, device_of(scanned)) for each in specs])
        if graph_within(results) is not None:
            return results
        return [*carried, *(zeros((0, *y.shape), y.dtype, y.device) for y in results[count:])]
    order, rounds = slice(None, None, -1 if reverse else 1), []
    for row in range(length)[order]:
        results = one_round(carried, [x[row] for x in scanned])
        if graph_within(results) is not None:
            return results
        carried = results[:count]
        rounds.append(results[count:])
    with error_context("scan"):
        return [*carried, *(stack(list(rows)) for rows in zip(*rounds[order], strict=True))]


class _Tree:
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

    def require_alike(self, other: _Tree, name: str) -> None:
        if self._outline() != other._outline():
            expected, found = (each._outline() for each in (self, other))  # noqa: SLF001
            raise OperandError(f"{name} must have the structure {expected}, found {found}")

    def _outline(self) -> str:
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


class _Carried(_Tree):
    def __init__(self, title: str, carried: Any) -> None:
        super().__init__(carried)
        self._title = title
        self.leaves = self.initial

    def next(self, result: Any) -> list[Any]:
        """Checks what a body has returned. A number takes the dtype of the value it replaces."""
        new = _Tree(result)
        self.require_alike(new, f"{self._title}: the carried value that the body returns")
        found = []
        for position, (old, x) in enumerate(zip(self.leaves, new.leaves, strict=True)):
            if isinstance(x, NUMBERS) and kind_of(result_type(x)) <= kind_of(old.dtype):
                x = scalar(x, old.dtype, old)
            found.append(x := _operand(x, [old]))
            if x.dtype is not old.dtype:
                raise DTypeError(
                    f"{self._title}: carried value {position} starts as {old.dtype}, but the body "
                    f"returns {x.dtype}"
                )
        return found


class _Branches:
    """Traces the branches of one node, which must all return the structure of the first."""

    def __init__(self, graph: Any, title: str, operands: Sequence[Any]) -> None:
        self._graph, self._title, self._operands = graph, title, operands
        self._results: list[_Tree] = []

    def build(self, branch: Callable[..., Any]) -> bodies.Build:
        def traced(_: list[Symbol]) -> list[Symbol]:
            # As symbols, the operands make the branch add nodes where it would compute at once.
            leaves, structure = trees.flatten(tuple(self._operands))
            given = [_symbol(self._graph, x) if _is_array(x) else x for x in leaves]
            self._results.append(result := _Tree(branch(*trees.unflatten(structure, given))))
            self._results[0].require_alike(result, f"{self._title}: each branch's result")
            return _symbols(self._graph, result.leaves)

        return traced

    def rebuilt(self, results: Sequence[Symbol]) -> Any:
        return self._results[0].rebuilt(results)


def _result_of(result: Any, operands: Any) -> Any:
    """Turns a branch's numbers and arrays into tensors, as a graph would."""
    tree = _Tree(result, operands)
    return tree.rebuilt(tree.initial)


def _graph_to_follow(chooser: object, result: object) -> Any:
    """A parameter may change, so a graph whose symbols the branches use must ask it in each run."""
    return graph_within(result) if isinstance(chooser, SharedTensor) else None


def _graph_of(size: Any, operands: Any) -> Any:
    found = (graph_within((size, operands)), traced_graph())
    graph = next((each for each in found if each is not None), None)
    return graph_for([size]) if graph is None and isinstance(size, Dim) else graph


@contextlib.contextmanager
def _tracing(graph: Any) -> Iterator[None]:
    """Has expressions of parameters and random numbers become nodes of the bodies."""
    own = contextlib.nullcontext() if traced_graph() is graph else tracing(graph)
    with own, graph.all_or_nothing():
        yield


def _operand(x: Any, peers: Sequence[Any]) -> Any:
    if not _is_data(x):
        raise OperandError(
            "branches and loops take and return tensors and numbers, or tuples, lists and dicts "
            f"of them, found {brief(x)}"
        )
    return as_operand(x, *peers)


def _symbol(graph: Any, x: Any) -> Symbol:
    x = _operand(x, ())
    symbol: Symbol = graph.symbol(x) if isinstance(x, Symbol) else graph.capture(x)
    return symbol


def _symbols(graph: Any, values: Sequence[Any]) -> list[Symbol]:
    return [_symbol(graph, x) for x in values]


def _is_array(x: object) -> bool:
    return isinstance(x, Tensor | np.ndarray)


def _is_number(x: object) -> bool:
    return isinstance(x, NUMBERS) and not isinstance(x, Dim)


def _is_data(x: object) -> bool:
    return isinstance(x, (Tensor, Symbol, np.ndarray, *NUMBERS))


def _number(x: Any, name: str) -> Any:
    if _is_number(x):
        return x.item() if isinstance(x, np.generic) else x
    if not _is_array(x):
        raise OperandError(f"{name} must be a tensor or a number, found {brief(x)}")
    _require_one_element(x, name)
    return x.item()


def _require_one_element(x: Any, name: str) -> None:
    if any(isinstance(size, int) and size != 1 for size in x.shape):
        raise ShapeError(
            f"{name} must have one element, found {Spec(x.shape, x.dtype)}: reduce it with any() "
            "or all(), or choose by element with nnc.where"
        )


def _require_functions(**functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise ParameterError(f"{name} must be a function, found {brief(function)}")

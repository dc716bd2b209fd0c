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
from nnc.expressions.promotion import result_type, scalar
from nnc.ir import bodies
from nnc.ir.control import row_of
from nnc.ir.shared import SharedTensor, tracing
from nnc.ir.symbols import Symbol
from nnc.transforms import trees
from nnc.transforms.control_values import (
    Branches,
    Carried,
    Tree,
    as_symbol,
    as_symbols,
    is_array,
    is_data,
    is_number,
)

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
    same shapes. A number there takes the dtype of the other branch's result.
    """
    _require_functions(if_true=if_true, if_false=if_false)
    graph = _graph_of(predicate, operands)
    if graph is None or is_number(predicate):
        is_true = _number(predicate, "cond: the predicate")
        result = (if_true if is_true else if_false)(*operands)
        if (graph := _graph_to_follow(predicate, result)) is None:
            return _result_of(result, operands)
    branches = Branches(graph, "cond", operands)
    with _tracing(graph):
        chooser = as_symbol(graph, predicate)
        _require_one_element(chooser, "cond: the predicate")
        first, second = map(branches.build, (if_true, if_false))
        results = bodies.add_cond(
            graph, chooser, first, second, varying=bool(varying_shapes), complete=branches.complete
        )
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
    if graph is None or is_number(index):
        if isinstance(number := _number(index, "case: the index"), float):
            raise DTypeError(f"case: the index must be a whole number, found {number}")
        with error_context("case"):
            number = branch_number(int(number), len(branches), True)
        result = unchanged if number < 0 else branches[number](*operands)
        if (graph := _graph_to_follow(index, result)) is None:
            return _result_of(_like_operand(result, unchanged), operands)
    traced = Branches(graph, "case", operands)
    with _tracing(graph):
        leaves = [x for x in trees.flatten(unchanged)[0] if x is not None]
        default = [as_symbol(graph, x) for x in leaves] if all(map(is_data, leaves)) else None
        builds = list(map(traced.build, branches))
        results = bodies.add_case(
            graph,
            as_symbol(graph, index),
            builds,
            default,
            varying=bool(varying_shapes),
            complete=traced.complete,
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
    values = Carried("while_loop", carried)
    return values.settled(lambda: _while_loop(test, body, values, max_rounds, bool(varying_shapes)))


def _while_loop(
    test: Callable[[Any], Any],
    body: Callable[[Any], Any],
    values: Carried,
    max_rounds: Any,
    varying: bool,
) -> Any:
    graph = _graph_of(max_rounds, values.leaves)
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
        return [as_symbol(graph, test(values.rebuilt(arguments)))]

    def build_body(arguments: list[Symbol]) -> list[Symbol]:
        return as_symbols(graph, values.next(body(values.rebuilt(arguments))))

    with _tracing(graph):
        initial = as_symbols(graph, values.initial)
        results = bodies.add_loop(
            graph, build_body, initial, test=build_test, length=max_rounds, varying=varying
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
    values, scanned = Carried("scan", carried), Tree(xs, carried)
    if length is None and not scanned.initial:
        raise OperandError("scan: there is nothing to scan over: pass xs, or a length")
    return values.settled(
        lambda: _scan(body, values, scanned, length, reverse, bool(varying_shapes))
    )


def _scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    values: Carried,
    scanned: Tree,
    length: Any,
    reverse: bool,
    varying: bool,
) -> tuple[Any, Any]:
    stacked: list[Tree] = []

    def one_round(current: Sequence[Any], rows: Sequence[Any]) -> list[Any]:
        pair = body(values.rebuilt(current), scanned.rebuilt(rows))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise OperandError(f"scan: the body must return (carried, y), found {brief(pair)}")
        if not stacked:
            stacked.append(Tree(pair[1]))
        y = stacked[0].alike(pair[1], "scan: each round's y", current)
        return [*values.next(pair[0]), *y.initial]

    count, graph = len(values.initial), _graph_of(length, (values.leaves, scanned.leaves))
    results = None
    if graph is None:
        results = _scan_at_once(one_round, values.initial, scanned.initial, length, reverse)
        graph = graph_within(results)
    if graph is not None:
        with _tracing(graph):
            results = bodies.add_loop(
                graph,
                lambda given: as_symbols(graph, one_round(given[:count], given[count:])),
                as_symbols(graph, values.initial),
                as_symbols(graph, scanned.initial),
                length=length,
                is_reversed=reverse,
                varying=varying,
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
        # The next round may write to a carried value in place, as in `total += x`.
        writable = [x.storage for x in carried]
        rounds.append([y.copy() if y.storage in writable else y for y in results[count:]])
    with error_context("scan"):
        return [*carried, *(stack(list(rows)) for rows in zip(*rounds[order], strict=True))]


def _result_of(result: Any, operands: Any) -> Any:
    """Turns a branch's numbers and arrays into tensors, as a graph would."""
    tree = Tree(result, operands)
    return tree.rebuilt(tree.initial)


def _like_operand(result: Any, operand: Any) -> Any:
    """Promotes a number with the operand, if a negative index could return that in its place."""
    if is_number(result) and isinstance(operand, Tensor) and operand.size == 1:
        return scalar(result, result_type(operand, result), operand).reshape(operand.shape)
    return result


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


def _number(x: Any, name: str) -> Any:
    if is_number(x):
        return x.item() if isinstance(x, np.generic) else x
    if not is_array(x):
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

"""Adds branches and loops to a graph that is being built.

A body is traced in the graph itself, so that it can use all of the graph's symbols and add
parameters to it. Its nodes are then taken out again, and become a function.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from nnc.commands import creation
from nnc.commands.conversion import datatype_conversion
from nnc.commands.elementwise import clamp
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import DTypeError, GraphError, OperandError, error_context
from nnc.core.shapes import Spec
from nnc.ir.builder import Builder
from nnc.ir.control import (
    Case,
    Cond,
    ControlFlow,
    Loop,
    OpenBody,
    row_of,
    with_bodies,
    with_carried,
)
from nnc.ir.node_list import Out
from nnc.ir.nodes import Node
from nnc.ir.symbols import Symbol
from nnc.ir.values import Value
from nnc.ir.varying_shapes import Varying, branch_results, trace_loop, with_named_sizes

# Adds a body's nodes to the graph. It takes the body's arguments, and returns its results.
Build: TypeAlias = Callable[[list[Symbol]], Sequence[Symbol]]
# Amends the traced branches of one node, for results that depend on the other branches.
Complete: TypeAlias = Callable[[Sequence[OpenBody]], list[OpenBody]]


def trace_body(graph: Builder, build: Build, arguments: Sequence[Spec] = ()) -> OpenBody:
    with graph.separate_nodes() as nodes:
        symbols = [_argument(graph, spec) for spec in arguments]
        results = [graph.symbol(each) for each in build(list(symbols))]
    return OpenBody(symbols, nodes[len(symbols) :], results)


def _argument(graph: Builder, spec: Spec) -> Symbol:
    """Until the body is taken out, each argument is the result of a node that stands in for it."""
    out = {"name": graph.fresh_name("argument"), **spec._asdict()}
    argument: Symbol = graph.add(creation.set(), [], out)
    return argument


def add_cond(
    graph: Builder,
    predicate: Symbol,
    if_true: Build,
    if_false: Build,
    out: Sequence[Out] | None = None,
    varying: Varying = False,
    complete: Complete = list,
) -> list[Symbol]:
    """Adds a node that runs one of two branches. A number is true unless it is zero."""
    with graph.all_or_nothing():
        operands = [_converted(graph, predicate, DType.BOOL)]
        outer = set(graph.dimensions)
        bodies = complete([trace_body(graph, if_true), trace_body(graph, if_false)])[::-1]
        operation = Cond(**branch_results(graph, bodies, outer, varying))
        return add_control(graph, operation, operands, bodies, out)


def add_case(
    graph: Builder,
    index: Symbol,
    branches: Sequence[Build],
    default: Build | Sequence[Symbol] | None = None,
    out: Sequence[Out] | None = None,
    varying: Varying = False,
    complete: Complete = list,
) -> list[Symbol]:
    """Adds a node that runs one of `branches`, or `default` if the index is negative.

    Symbols as the default are the results themselves, provided that they are like the branches'.
    Without a default, a negative index fails the run.
    """
    if not branches:
        raise OperandError("case: there must be a branch")
    with graph.all_or_nothing():
        operands = [_whole_number(graph, index, "case: the index")]
        outer = set(graph.dimensions)
        bodies = complete([trace_body(graph, branch) for branch in branches])
        if callable(default):
            bodies.insert(0, trace_body(graph, default))
        elif default is not None and _are_alike(default, bodies[0].results, bool(varying)):
            bodies.insert(0, OpenBody((), (), [graph.symbol(each) for each in default]))
        results = branch_results(graph, bodies, outer, varying)
        operation = Case(has_default=len(bodies) > len(branches), **results)
        return add_control(graph, operation, operands, bodies, out)


def add_loop(
    graph: Builder,
    body: Build,
    carried: Sequence[Symbol],
    scanned: Sequence[Symbol] = (),
    *,
    test: Build | None = None,
    limit: Symbol | None = None,
    length: Size | None = None,
    is_reversed: bool = False,
    out: Sequence[Out] | None = None,
    varying: Varying = False,
    rounds: str | None = None,
) -> list[Symbol]:
    """Adds a `Loop`. Its length is by default the first size of the scanned values.

    `rounds` names a new dimension for the number of rounds, which the stacks then have as rows.
    """
    with graph.all_or_nothing():
        if length is None:
            lengths = [x.spec.shape[0] for x in scanned if x.ndim]
            length = next((n for n in lengths if isinstance(n, int)), next(iter(lengths), None))
        elif not isinstance(length, int):
            length = dims.evaluate(length, graph.dimensions)
        limits = [] if limit is None else [_whole_number(graph, limit, "the limit")]
        with error_context("scan"):
            rows = [row_of(x.spec, length or 0) for x in scanned]

        def verdict(arguments: list[Symbol]) -> list[Symbol]:
            assert test
            return [_converted(graph, each, DType.BOOL) for each in test(arguments)]

        outer = set(graph.dimensions)

        def build(arguments: list[Symbol]) -> list[Symbol]:
            results = [graph.symbol(each) for each in body(arguments)]
            named = (with_named_sizes(graph, row, outer) for row in results[len(carried) :])
            return [*results[: len(carried)], *named]

        def trace(specs: Sequence[Spec]) -> list[OpenBody]:
            tests = [trace_body(graph, verdict, specs)] if test else []
            return [trace_body(graph, build, [*specs, *rows]), *tests]

        bodies, fresh = trace_loop(graph, trace, [x.spec for x in carried], varying)
        loop = Loop(
            carried=len(carried),
            length=length,
            has_limit=bool(limits),
            is_reversed=is_reversed,
            fresh=fresh,
        )
        if rounds is not None:
            loop = loop.replace(rounds=graph.new_dimension(rounds), fresh=(*fresh, rounds))
        return add_control(graph, loop, [*limits, *carried, *scanned], bodies, out)


def add_control(
    graph: Builder,
    operation: ControlFlow,
    operands: Sequence[Symbol],
    bodies: Sequence[OpenBody],
    out: Sequence[Out] | None = None,
) -> list[Symbol]:
    """Adds `operation` with traced bodies. `out` names the first outputs, or some of them."""
    count = len(bodies[0].results)
    closed, inputs = operation.closed([graph.symbol(each) for each in operands], bodies)
    if out is not None and len(out) > count:
        raise OperandError(f"{closed.title}: expected at most {count} outputs, found {len(out)}")
    writes = [graph.writes_in(body.nodes) for body in bodies]
    written = list(dict.fromkeys(old for each in writes for old in each))
    node = Node(closed, inputs, (None,) * count)
    if written:
        node, bodies = _with_writes(node, bodies, written, writes), ()
    if not node.outputs and not any(each.results for each in bodies if isinstance(closed, Case)):
        return []
    names = iter(out or ())
    entries: list[Any] = [(next(names, None) or {}) if y is None else {} for y in node.outputs]
    graph.add(node.operation, list(node.inputs), entries if out else None)  # type: ignore[arg-type]
    results = []
    for old, symbol in zip(node.outputs, graph.last_node.results, strict=True):
        if isinstance(old, Symbol):
            graph.note_write(old, symbol)
        else:
            results.append(symbol)
    return results


def _with_writes(
    node: Node,
    bodies: Sequence[OpenBody],
    written: Sequence[Symbol],
    writes: Sequence[Mapping[Symbol, Symbol]],
) -> Node:
    """Has `node` return what its bodies overwrite. The old values mark those outputs."""
    if isinstance(node.operation, Case):
        longer = [
            body._replace(results=[*body.results, *(own.get(old, old) for old in written)])
            for body, own in zip(bodies, writes, strict=True)
        ]
        return with_bodies(node._replace(outputs=(*node.outputs, *written)), longer)
    if any(writes[1:]):
        raise GraphError("while_loop: the test cannot write to a tensor from outside")
    arguments: dict[Value, Value] = {old: Value(old.name, old.spec) for old in written}
    added = [(old, arguments[old], writes[0][old], old) for old in written]
    return with_carried(node, [body.renamed(arguments) for body in bodies], added)


def _are_alike(values: Sequence[Any], others: Sequence[Any], may_vary: bool) -> bool:
    return len(values) == len(others) and all(
        (a.dtype, a.ndim) == (b.dtype, b.ndim)
        and (may_vary or not any(map(dims.differ, a.shape, b.shape)))
        for a, b in zip(values, others, strict=True)
    )


def _whole_number(graph: Builder, x: Symbol, name: str) -> Symbol:
    if x.dtype.is_float:
        raise DTypeError(f"{name} must be a whole number, found {x.dtype}")
    if x.dtype is DType.UINT64:  # which must not wrap around to a negative number
        x = graph.add(clamp(max=2**63 - 1), [x])
    return _converted(graph, x, DType.INT64)


def _converted(graph: Builder, x: Symbol, dtype: DType) -> Symbol:
    return x if x.dtype is dtype else graph.add(datatype_conversion(dtype), [x])

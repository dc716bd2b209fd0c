"""Branches and loops. A scan is a Loop too, since only that operator can stop early."""

from __future__ import annotations

from collections.abc import Sequence

from nnc.core import dims
from nnc.core.dtypes import DType
from nnc.core.shapes import Shape, Spec
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxGraph, OnnxValue
from nnc.ir.control import Case, Cond, Loop, OpenBody
from nnc.ir.values import Value


@converts(Case, Cond, widens=False)
def _case(op: Op, case: Case, inputs: list[OnnxValue]) -> list[OnnxValue]:
    bodies, outputs = case.opened(op.current.inputs), op.current.outputs
    index = op.reshape(inputs[0], ())
    results = list(bodies[-1].results)
    for position, spec in enumerate(case.results):
        results[position] = Value("", spec)
    if index.dtype is DType.BOOL and len(bodies) == 2 and not case.has_default:
        conditions = [index]
    else:
        index, count = index.to(DType.INT64), len(bodies)
        moved = op("Where", index < 0, 0 if case.has_default else count, index + case.has_default)
        # The lookup makes the runtime refuse an index that has no branch.
        chosen = op("Gather", op.tensor(list(range(count))), moved)
        conditions = [chosen.equals(number) for number in range(1, count)]

    def branch(number: int, with_earlier: bool) -> OnnxGraph:
        with op.body() as graph:
            graph.outputs = choose(number) if with_earlier else op.inline(bodies[number], [])
        return graph

    def choose(last: int) -> list[OnnxValue]:
        """Runs the one of the bodies up to `last` that is chosen."""
        if last == 0:
            return op.inline(bodies[0], [])
        branches = {"then_branch": branch(last, False), "else_branch": branch(last - 1, True)}
        made = op.node("If", [conditions[last - 1]], [y.dtype for y in results], **branches)
        return [y.shaped(like.shape) for y, like in zip(made, results, strict=True)]

    return choose(len(bodies) - 1)[: len(outputs)]


@converts(Loop, widens=False)
def _loop(op: Op, loop: Loop, inputs: list[OnnxValue]) -> list[OnnxValue]:
    limits, carried, scanned, _ = loop.split(inputs)
    body, *tests = loop.opened(op.current.inputs)
    bounds = [op("Max", op.reshape(limit, ()), 0) for limit in limits]
    bounds += [] if loop.length is None else [op.tensor(loop.length)]
    trips = op("Min", *bounds) if bounds[1:] else next(iter(bounds), None)
    specs = [value.spec for value in body.arguments[: loop.carried]]

    def call(called: OpenBody, arguments: Sequence[OnnxValue]) -> list[OnnxValue]:
        """Gives the sizes that vary their values for this round."""
        pairs = zip(arguments, called.arguments, strict=True)
        own = [
            x if x.known_shape == like.shape else op.copy(x).shaped(like.shape) for x, like in pairs
        ]
        op.read_dimensions(own, loop.fresh)
        return op.inline(called, own)

    def verdict(state: Sequence[OnnxValue]) -> OnnxValue | None:
        return op.reshape(call(tests[0], state)[0], ()) if tests else None

    # Only the loop itself knows how many rounds a test lets it run.
    counter = [op.tensor(0)] if tests and _needs_rounds(loop, body) else []
    first = verdict(carried)
    scalars = [Spec((), dtype) for dtype in (DType.INT64, DType.BOOL, DType.INT64)]
    with op.body([*scalars[: 2 + len(counter)], *specs]) as graph:
        number, goes_on, *state = graph.inputs
        counted = [(each + 1).shaped(()) for each in state[: len(counter)]]
        row = trips - 1 - number if trips and loop.is_reversed else number
        rows = [op("Gather", x, row).shaped(x.shape[1:]) for x in scanned]
        results = call(body, [*state[len(counter) :], *rows])
        graph.outputs = [verdict(results[: loop.carried]) or goes_on, *counted, *results]
    dtypes = [y.dtype for y in graph.outputs[1:]]
    made = op.node("Loop", [trips, first, *counter, *carried], dtypes, body=graph)
    rounds, made = made[0] if counter else trips, made[len(counter) :]
    finals = [y.shaped(spec.shape) for y, spec in zip(made, specs, strict=False)]
    op.read_dimensions(finals, loop.fresh)
    if rounds and loop.rounds is not None:
        op.dimensions[str(loop.rounds)] = rounds
    stacks = zip(made[loop.carried :], body.results[loop.carried :], strict=True)
    return [*finals, *(_stack(op, loop, y, like.shape, rounds) for y, like in stacks)]


def _needs_rounds(loop: Loop, body: OpenBody) -> bool:
    return loop.rounds is not None or len(body.results) > loop.carried


def _stack(op: Op, loop: Loop, y: OnnxValue, row: Shape, rounds: OnnxValue | None) -> OnnxValue:
    """Puts a stack's rows in order, and fills in zeros for those that no round has reached."""
    assert rounds
    # After no rounds, only a reshape gives a stack the sizes of its rows.
    if dims.mentioned(row) and dims.names(row).isdisjoint(loop.fresh):
        y = op("Reshape", y, [rounds, *row], allowzero=1)
    y = op.flip(y, 0) if loop.is_reversed else y
    if loop.may_stop_early and loop.rounds is None:
        return op.pad(y, [(0, op.tensor(loop.length) - rounds), *[(0, 0)] * len(row)])
    return y

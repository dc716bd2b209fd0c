"""The gradients of branches and loops, which are branches and loops themselves.

The backward of a case is a case on the same index. Its branches compute their forward again, so
that they need no memory in between. Only what would come out otherwise, such as a dropout's mask,
is a residual: an extra result of the forward node.

The backward of a loop visits the same rounds in the opposite order. The forward loop stacks the
residuals of each round, which are all that the backward nodes read, apart from views and from
values that are the same in every round. A loop therefore needs a length to have a gradient.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from nnc import cmd
from nnc.core.dtypes import DType
from nnc.core.errors import GraphError
from nnc.core.shapes import Spec
from nnc.ir.control import Case, ControlFlow, Loop, OpenBody, all_nodes, with_bodies
from nnc.ir.emitter import Emitter, NameSupply
from nnc.ir.nodes import Node
from nnc.ir.values import Value
from nnc.ir.views import Reshape

Seeds = Sequence[tuple[Value, Value | None]]
"""Pairs of a result and its gradient, where None stands for ones."""


class Pullback(NamedTuple):
    forward: list[Node]
    """The given nodes, with the optional outputs that the backward needs."""
    backward: list[Node]
    gradients: list[Value]


class Autodiff(Protocol):
    """What these rules need of reverse mode, which in turn calls them."""

    def pull_back(self, nodes: Sequence[Node], seeds: Seeds, wrt: Sequence[Value]) -> Pullback: ...

    def downstream(self, nodes: Sequence[Node], wrt: Iterable[Value]) -> set[Value]: ...


class Reversed(NamedTuple):
    forward: Node
    """The node, with its residuals as further outputs."""
    backward: list[Node]
    gradients: list[tuple[Value, Value]]
    """Pairs of an input and a term of its gradient."""


def reverse(
    node: Node,
    incoming: Sequence[Value | None],
    active: Collection[Value],
    autodiff: Autodiff,
    names: NameSupply,
) -> Reversed:
    """`incoming` has the gradient of each output, and `active` the inputs that want one."""
    operation, outer = node.operation, Emitter((), names)
    assert isinstance(operation, ControlFlow)
    if operation.fresh:
        raise GraphError(f"{operation.title} has no gradient if its sizes change as it runs")
    if isinstance(operation, Loop):
        return _reverse_loop(node, operation, incoming, active, autodiff, outer)
    assert isinstance(operation, Case)
    return _reverse_case(node, operation, incoming, active, autodiff, outer)


def _reverse_case(
    node: Node,
    case: Case,
    incoming: Sequence[Value | None],
    active: Collection[Value],
    autodiff: Autodiff,
    outer: Emitter,
) -> Reversed:
    index, *captures = node.operands
    wrt = [value for value in dict.fromkeys(captures) if value in active]
    forwards, backwards = [], []
    owners: list[tuple[int, Value]] = []
    saved: list[Value] = []
    for number, body in enumerate(case.opened(node.inputs)):
        seeds = [(y, dy) for y, dy in zip(body.results, incoming, strict=True) if dy]
        pulled = autodiff.pull_back(body.nodes, seeds, wrt)
        again = [each for each in pulled.forward if _is_pure(each)]
        backward = OpenBody((), [*again, *pulled.backward], pulled.gradients).without_dead_nodes()
        own = {value for each in pulled.forward for value in each.results}
        residuals = {v: outer.value("saved", v.spec) for v in backward.captures if v in own}
        owners += [(number, value) for value in residuals]
        saved += residuals.values()
        forwards.append(body._replace(nodes=pulled.forward))
        backwards.append(backward.renamed(residuals))
    for number, body in enumerate(forwards):
        inner = Emitter(body.nodes, outer.names)
        extra = [v if owner == number else _filled(inner, v.spec, 0) for owner, v in owners]
        forwards[number] = OpenBody((), inner.nodes, [*body.results, *extra])
    gradients = tuple(outer.value(f"d{value.name}", value.spec) for value in wrt)
    return Reversed(
        with_bodies(node._replace(outputs=(*node.outputs, *saved)), forwards),
        [Node(*case.closed([index], backwards), gradients)],
        list(zip(wrt, gradients, strict=True)),
    )


def _reverse_loop(
    node: Node,
    loop: Loop,
    incoming: Sequence[Value | None],
    active: Collection[Value],
    autodiff: Autodiff,
    outer: Emitter,
) -> Reversed:
    if loop.length is None:
        raise GraphError(
            "in a graph, a while_loop needs max_rounds to have a gradient, since each round "
            "leaves values for it"
        )
    limit, initial, scanned, _ = loop.split(node.inputs)
    body, *test = loop.opened(node.inputs)
    count = loop.carried
    sources = dict(zip(body.arguments, [*initial, *scanned], strict=True))
    captures = [value for value in body.captures if value in active]
    moving = _active_arguments(body, count, sources, active, captures, autodiff)
    carried = [i for i in range(count) if body.arguments[i] in moving]
    rows = [value for value in body.arguments[count:] if value in moving]
    stacked = [(y, dy) for y, dy in zip(body.results[count:], incoming[count:], strict=True) if dy]

    # The arguments of the backward's body are the gradients of the results, and the sums so far.
    d_carried = [outer.value("dy", body.arguments[i].spec) for i in carried]
    d_rows = [outer.value("dy", y.spec) for y, _ in stacked]
    sums = [outer.value("sum", value.spec) for value in captures]
    results = [*(body.results[i] for i in carried), *(y for y, _ in stacked)]
    pulled = autodiff.pull_back(
        body.nodes,
        list(zip(results, [*d_carried, *d_rows], strict=True)),
        [*(body.arguments[i] for i in carried), *captures, *rows],
    )
    inner = Emitter(
        [*_cheap_to_repeat(pulled.forward, body.arguments), *pulled.backward], outer.names
    )
    gradients = list(pulled.gradients)
    for position, total in enumerate(sums, len(carried)):
        gradients[position] = inner.apply(cmd.add(), total, gradients[position])
    backward = OpenBody((), inner.nodes, gradients).without_dead_nodes()

    own = {*body.arguments[:count], *(v for each in pulled.forward for v in each.results)}
    read = backward.captures
    residuals = [value for value in read if value in own]
    reread = [value for value in body.arguments[count:] if value in read]
    forward = Emitter(pulled.forward, outer.names)
    # The stack of these ones has zeros for the rounds that did not happen, so its sum counts them.
    tally = [_filled(forward, Spec((), DType.INT64), 1)] if test else []
    existing = dict(zip(body.results[count:], node.results[count:], strict=True))
    added = {
        value: outer.value("saved", Spec((loop.length, *value.shape), value.dtype))
        for value in (*residuals, *tally)
        if value not in existing
    }
    stacks = existing | added
    if tally:
        limit = [outer.apply(Reshape(()), outer.apply(cmd.reduce_sum(), stacks[tally[0]]))]

    operands = [
        *limit,
        *(incoming[i] or _filled(outer, node.results[i].spec, 0) for i in carried),
        *(_filled(outer, value.spec, 0) for value in captures),
        *(dy for _, dy in stacked),
        *(stacks[value] for value in residuals),
        *(sources[value] for value in reread),
    ]
    backward = backward._replace(arguments=[*d_carried, *sums, *d_rows, *residuals, *reread])
    opposite = Loop(
        carried=len(carried) + len(captures),
        length=loop.length,
        has_limit=bool(limit),
        is_reversed=not loop.is_reversed,
    )
    targets = [*(initial[i] for i in carried), *captures, *(sources[value] for value in rows)]
    outputs = tuple(outer.value(f"d{value.name}", value.spec) for value in targets)
    if outputs:
        outer.nodes.append(Node(*opposite.closed(operands, [backward]), outputs))
    extended = OpenBody(body.arguments, forward.nodes, [*body.results, *added])
    return Reversed(
        with_bodies(node._replace(outputs=(*node.outputs, *added.values())), [extended, *test]),
        outer.nodes,
        [(x, dx) for x, dx in zip(targets, outputs, strict=True) if x in active],
    )


def _active_arguments(
    body: OpenBody,
    carried: int,
    sources: dict[Value, Value],
    active: Collection[Value],
    captures: Sequence[Value],
    autodiff: Autodiff,
) -> set[Value]:
    """The arguments that depend on an active input in some round."""
    found = {argument for argument, source in sources.items() if source in active}
    while True:
        reached = autodiff.downstream(body.nodes, [*found, *captures])
        pairs = zip(body.arguments[:carried], body.results, strict=False)
        if not (new := {x for x, y in pairs if y in reached and x not in found}):
            return found
        found |= new


def _cheap_to_repeat(nodes: Sequence[Node], arguments: Sequence[Value]) -> list[Node]:
    """The views, and the loop-invariant nodes, which the optimiser hoists."""
    varying, found = set(arguments), []
    for node in nodes:
        is_invariant = _is_pure(node) and varying.isdisjoint(node.inputs)
        if not is_invariant:
            varying.update(node.results)
        if is_invariant or node.operation.is_view:
            found.append(node)
    return found


def _is_pure(node: Node) -> bool:
    return all(
        each.operation.is_pure or isinstance(each.operation, ControlFlow)
        for each in all_nodes([node])
    )


def _filled(emitter: Emitter, spec: Spec, number: int) -> Value:
    value = emitter.value("set", spec)
    emitter.nodes.append(Node(cmd.set(number), (), (value,)))
    return value

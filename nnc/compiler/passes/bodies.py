"""The passes that move work into and out of the bodies of branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator

from nnc.compiler.passes.constant_folding import constant_values
from nnc.compiler.passes.dead_code import live_nodes
from nnc.ir.control import Case, ControlFlow, Loop, OpenBody, with_bodies
from nnc.ir.dimensions import definitions
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Value


def has_bodies(function: Function) -> bool:
    return any(isinstance(node.operation, ControlFlow) for node in function.nodes)


def drop_dead_results(function: Function) -> Function:
    """Dead-code elimination for the results of branches and the stacks of loops."""
    sizes = (value for node in definitions(function.nodes).values() for value in node.results)
    live: set[Value | None] = {*function.results, *sizes}
    kept = []
    for node in reversed(function.nodes):
        if not live.isdisjoint(node.results):
            if isinstance(node.operation, ControlFlow):
                node = _with_live_results(node, node.operation, live)
            live.update(node.inputs)
            kept.append(node)
    return function.with_nodes(kept[::-1])


def _with_live_results(node: Node, operation: ControlFlow, live: Container[Value | None]) -> Node:
    if operation.fresh:
        return node
    carried = operation.carried if isinstance(operation, Loop) else 0
    wanted = [i for i, value in enumerate(node.outputs) if i < carried or value in live]
    bodies = []
    for position, body in enumerate(operation.opened(node.inputs)):
        if isinstance(operation, Case) or position == 0:
            body = body._replace(results=[body.results[i] for i in wanted])
        bodies.append(OpenBody.of(drop_dead_results(body.function())))
    return with_bodies(node._replace(outputs=tuple(node.outputs[i] for i in wanted)), bodies)


def hoist_invariants(function: Function) -> Function:
    """Loop-invariant code motion: computes what is the same in every round before the loop."""
    return function.with_nodes(each for node in function.nodes for each in _hoisted(node))


def _hoisted(node: Node) -> Iterator[Node]:
    operation = node.operation
    if not isinstance(operation, ControlFlow) or operation.fresh:
        yield node
        return
    bodies = []
    for body in operation.opened(node.inputs):
        varying, kept = set(body.arguments), []
        for each in hoist_invariants(body.function()).nodes:
            if isinstance(operation, Loop) and _may_move(each) and varying.isdisjoint(each.inputs):
                yield each
            else:
                varying.update(each.results)
                kept.append(each)
        bodies.append(body._replace(nodes=kept))
    yield with_bodies(node, bodies)


def _may_move(node: Node) -> bool:
    """A node that may refuse its values stays, since the loop may have no round."""
    operation = node.operation
    return node.is_pure and (operation.is_view or not operation.forward.checks_values)


def transform_bodies(
    function: Function, transform: Callable[[Function], Function], on_host: bool = False
) -> Function:
    """Applies a pass to each body, as a function that reads the variables directly.

    Each body also gets a copy of the nodes that derive its captures from weights. The pass can then
    fold or fuse those as it would if there were no control flow. `on_host` chooses the nodes whose
    shapes vary, in place of the others.
    """
    constant = constant_values(function, decoded=True)
    derivations = [node for node in function.nodes if not constant.isdisjoint(node.outputs)]

    def transformed(body: OpenBody) -> OpenBody:
        before = live_nodes(derivations, body.captures)
        copies = {v: Value(v.name, v.spec) for node in before for v in node.results}
        whole = body._replace(nodes=[*before, *body.nodes]).renamed(copies)
        return OpenBody.of(transform(whole.function()))

    return function.with_nodes(
        with_bodies(node, list(map(transformed, node.operation.opened(node.inputs))))
        if isinstance(node.operation, ControlFlow) and bool(node.operation.fresh) == on_host
        else node
        for node in function.nodes
    )

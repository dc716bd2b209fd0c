"""Threads what a training step adds to a model through its branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from nnc import cmd
from nnc.commands.framework.base import Forward
from nnc.commands.random import keyed
from nnc.core.dtypes import DType
from nnc.core.shapes import Spec
from nnc.ir.control import ControlFlow, Loop, OpenBody, with_bodies, with_carried
from nnc.ir.emitter import Emitter, NameSupply
from nnc.ir.nodes import Node
from nnc.ir.values import Value

# Maps each running statistic to its latest value.
Latest: TypeAlias = dict[Value, Value]
# Has a body's batch norms move the statistics in `Latest`, which it updates.
Track: TypeAlias = Callable[[OpenBody, Latest], OpenBody]


def with_random_key(
    nodes: Sequence[Node], key: Value, first_stream: int, names: NameSupply
) -> list[Node]:
    """Gives each random node a stream of its own under `key`, so that a step can be repeated.

    A branch or a loop draws a key of its own from its stream, and each round draws the next's.
    """
    emitter = Emitter((), names)
    for stream, node in enumerate(nodes, first_stream):
        command = node.operation
        if isinstance(command, ControlFlow) and command.is_random:
            node = _with_own_key(node, command, _drawn_key(emitter, key, stream), names)
        elif isinstance(command, Forward) and command.is_random:
            node = Node(keyed(command, stream), (key, *node.inputs), node.outputs)
        emitter.nodes.append(node)
    return emitter.nodes


def _with_own_key(node: Node, control: ControlFlow, key: Value, names: NameSupply) -> Node:
    current = Value(names.fresh("key"), key.spec) if isinstance(control, Loop) else key
    bodies, stream = [], 1
    for body in control.opened(node.inputs):
        bodies.append(body._replace(nodes=with_random_key(body.nodes, current, stream, names)))
        stream += len(body.nodes)
    if not isinstance(control, Loop):
        return with_bodies(node, bodies)
    inner = Emitter(bodies[0].nodes, names)
    following = _drawn_key(inner, current, 0)
    bodies[0] = bodies[0]._replace(nodes=inner.nodes)
    return with_carried(node, bodies, [(key, current, following, inner.value("key", key.spec))])


def _drawn_key(emitter: Emitter, key: Value, stream: int) -> Value:
    numbers = emitter.value("key", Spec(key.shape, DType.FLOAT64))
    draw = keyed(cmd.random_uniform(-(2.0**62), 2.0**62), stream)
    emitter.nodes.append(Node(draw, (key,), (numbers,)))
    return emitter.apply(cmd.datatype_conversion(key.dtype), numbers)


def with_statistics(node: Node, latest: Latest, track: Track, names: NameSupply) -> Node:
    """Has a branch or loop also return the running statistics that it moves, and notes those."""
    control = node.operation
    assert isinstance(control, ControlFlow)
    bodies = control.opened(node.inputs)
    moving = bodies[:1] if isinstance(control, Loop) else bodies
    after = [dict(latest) for _ in moving]
    tracked = list(map(track, moving, after))
    moved = {
        statistic: latest.get(statistic, statistic)
        for each in after
        for statistic, value in each.items()
        if latest.get(statistic) is not value
    }
    if not moved:
        return node
    latest |= {statistic: Value(names.fresh("new"), statistic.spec) for statistic in moved}
    if not isinstance(control, Loop):
        branches = [
            body._replace(results=[*body.results, *(each.get(s, s) for s in moved)])
            for body, each in zip(tracked, after, strict=True)
        ]
        return with_bodies(
            node._replace(outputs=(*node.outputs, *map(latest.get, moved))), branches
        )
    arguments = {statistic: Value(names.fresh("old"), statistic.spec) for statistic in moved}
    bodies[0] = track(bodies[0], results := dict(arguments))
    carried = [(first, arguments[s], results[s], latest[s]) for s, first in moved.items()]
    return with_carried(node, bodies, carried)

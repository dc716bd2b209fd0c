"""Control flow: the operations that hold functions, which are their bodies.

A body is closed. Whatever it uses from outside, parameters included, is a capture: one of the last
inputs of the node, and one of the last arguments of each of the node's bodies. A pass therefore
sees all that such a node reads, and need not look inside. One that wants to takes the node apart
with `opened`, and puts it together again with `closed`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Self

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.operation import Sizes, Wanted
from nnc.commands.framework.parameters import unchecked
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.dtypes import EVERY_DTYPE, DType
from nnc.core.errors import DTypeError, OperandError, ShapeError
from nnc.core.shapes import Spec
from nnc.ir.dimensions import definitions
from nnc.ir.function import Function
from nnc.ir.nodes import Node, needed_nodes
from nnc.ir.values import Kind, Value


class OpenBody(NamedTuple):
    """A body whose nodes still read the values around it. It has no arguments for those."""

    arguments: Sequence[Value]
    nodes: Sequence[Node]
    results: Sequence[Value]

    @property
    def captures(self) -> list[Value]:
        own = {*self.arguments, *(value for node in self.nodes for value in node.results)}
        read = (*(value for node in self.nodes for value in node.operands), *self.results)
        return [value for value in dict.fromkeys(read) if value not in own]

    def without_dead_nodes(self) -> OpenBody:
        # A node may use the size that a `dimension` node defines, without reading its result.
        sizes = (value for node in definitions(self.nodes).values() for value in node.results)
        return self._replace(nodes=needed_nodes(self.nodes, [*self.results, *sizes]))

    def renamed(self, replacements: Mapping[Value, Value]) -> OpenBody:
        return OpenBody.of(self.function().clone(lambda value: replacements.get(value, value)))

    def function(self) -> Function:
        """This body as a function for a pass, to which its captures are like variables."""
        inputs, outputs = (
            {str(position): value for position, value in enumerate(values)}
            for values in (self.arguments, self.results)
        )
        return Function(inputs, (), self.nodes, outputs, {}, {}, {})

    @staticmethod
    def of(function: Function) -> OpenBody:
        return OpenBody([*function.inputs.values()], function.nodes, [*function.outputs.values()])


class ControlFlow(Forward):
    bodies: Annotated[tuple[Function, ...], unchecked] = ()
    captures: Annotated[int, unchecked] = 0
    """How many of the node's inputs are captures."""
    fresh: Annotated[tuple[str, ...], unchecked] = ()
    """The named dimensions that get their sizes only as this node runs."""
    inputs = "x..."
    outputs = "y..."
    accepted_dtypes = EVERY_DTYPE
    checks_values = True

    @property
    def roles(self) -> Sequence[str]:
        """What messages and drawings call each body."""
        raise NotImplementedError

    @property
    def defined_dimensions(self) -> Sequence[str]:
        return self.fresh

    @property
    def settings(self) -> dict[str, Any]:
        """The parameters other than the bodies, where they differ from their defaults."""
        return {name: value for name, value in self.explicit_params.items() if name != "bodies"}

    @functools.cached_property
    def is_random(self) -> bool:
        return any(node.operation.is_random for body in self.bodies for node in body.nodes)

    @functools.cached_property
    def size_names(self) -> frozenset[str]:
        names = set(dims.names(tuple(self.settings.values())))
        for body in self.bodies:
            values = (*body.arguments, *(value for node in body.nodes for value in node.results))
            names.update(dims.names(tuple(value.shape for value in values)))
            names.update(*(node.operation.size_names for node in body.nodes))
        return frozenset(names.difference(self.fresh))

    @functools.cached_property
    def names_sizes(self) -> bool:
        return bool(self.size_names)

    def sized(self, sizes: Sizes) -> Self:
        if not self.size_names:
            return self
        sizes = {**sizes, **{name: dims.parse(name) for name in self.fresh}}

        def resized(value: Value) -> Value:
            spec = Spec(dims.substitute(value.shape, sizes), value.dtype)
            return Value(value.name, spec, value.kind)

        changed = self._with_operations(lambda operation: operation.sized(sizes))
        return self.replace(
            bodies=tuple(body.clone(resized) for body in changed),
            **{name: dims.substitute(value, sizes) for name, value in self.settings.items()},
        )

    def in_mode(self, training: bool) -> Self:
        return self.replace(bodies=self._with_operations(lambda each: each.in_mode(training)))

    def infer_node(
        self, inputs: Specs, outputs: Wanted | None, sizes: Sizes
    ) -> tuple[Specs, Specs]:
        call = self.resolve(inputs, outputs)
        return call.inputs, call.outputs

    def opened(self, inputs: Sequence[Any]) -> list[OpenBody]:
        """Copies of the bodies, which read the captures among a node's `inputs` directly."""
        captured = inputs[len(inputs) - self.captures :]

        def open_body(body: Function) -> OpenBody:
            count = len(body.inputs) - self.captures
            outer = dict(zip(body.arguments[count:], captured, strict=True))
            copy = body.clone(lambda v: outer[v] if v in outer else Value(v.name, v.spec))
            return OpenBody.of(copy)._replace(arguments=copy.arguments[:count])

        return list(map(open_body, self.bodies))

    def operands(self, inputs: Sequence[Any]) -> list[Any]:
        """A node's inputs without its captures."""
        return list(inputs[: len(inputs) - self.captures])

    def closed(
        self, operands: Sequence[Value], bodies: Sequence[OpenBody]
    ) -> tuple[Self, tuple[Value, ...]]:
        """This operation with other bodies, and the inputs of its node: `operands` and captures."""
        bodies = [body.without_dead_nodes() for body in bodies]
        captures = list(dict.fromkeys(value for body in bodies for value in body.captures))

        def close(body: OpenBody) -> Function:
            whole = body._replace(arguments=[*body.arguments, *captures])
            kinds = dict.fromkeys(whole.arguments, Kind.INPUT)
            return whole.function().clone(lambda v: Value(v.name, v.spec, kinds.get(v, v.kind)))

        nodes = [node for body in bodies for node in body.nodes]
        operation = self.replace(
            bodies=tuple(map(close, bodies)),
            captures=len(captures),
            fresh=tuple(dict.fromkeys([*self.fresh, *definitions(nodes)])),
        )
        return operation, (*operands, *captures)

    def _with_operations(self, change: Callable[[Any], Any]) -> tuple[Function, ...]:
        def changed(body: Function) -> Function:
            nodes = [node._replace(operation=change(node.operation)) for node in body.nodes]
            return body if nodes == list(body.nodes) else body.with_nodes(nodes)

        return tuple(map(changed, self.bodies))


class Case(ControlFlow):
    """Runs one of its bodies, the branches, and gives its results. Branches have only captures.

    The first input chooses. It is an int64, or a bool that counts as 0 or 1.
    """

    name = "case"
    has_default: Annotated[bool, unchecked] = False
    """Whether the first body is for negative indices, so that the second is for index 0."""
    results: Annotated[tuple[Spec, ...], unchecked] = ()
    """The specs of the outputs if they have fresh sizes. Otherwise they are the last branch's."""

    @property
    def roles(self) -> Sequence[str]:
        numbered = (f"branch {index}" for index in range(len(self.bodies) - self.has_default))
        return ["negative"] * self.has_default + list(numbered)

    def sized(self, sizes: Sizes) -> Self:
        known = {**sizes, **{name: dims.parse(name) for name in self.fresh}}
        specs = tuple(Spec(dims.substitute(each.shape, known), each.dtype) for each in self.results)
        return super().sized(sizes).replace(results=specs)

    def infer(self, x: list[Spec]) -> Specs:
        _require_scalar("the index", x[0], DType.INT64, DType.BOOL)
        specs = [*self.results, *_result_specs(self.bodies[-1])[len(self.results) :]]
        for role, body in zip(self.roles, self.bodies, strict=True):
            _require_specs(f"{role}: input", x[1:], [value.spec for value in body.arguments])
            _require_specs(f"{role}: result", _result_specs(body), specs)
        return specs


class Cond(Case):
    """A case of two branches, the first for false, and the second for true."""

    name = "cond"

    @property
    def roles(self) -> Sequence[str]:
        return ("else", "then")


class Loop(ControlFlow):
    """Runs its first body in rounds, for as long as the second, if there is one, gives true.

        inputs   limit, if it has one; carried values; scanned values; captures
        body     (carried values, a row of each scanned value, captures) -> (carried values, rows)
        test     (carried values, captures) -> bool
        outputs  the last carried values; the body's rows, stacked along a new first axis

    The limit is an int64. A stack has `length` rows, and zeros in those that no round has reached.
    """

    name = "loop"
    carried: Annotated[int, unchecked] = 0
    length: Annotated[Any, unchecked] = None
    """The most rounds, which is also the first size of the scanned values. None means no bound."""
    has_limit: Annotated[bool, unchecked] = False
    is_reversed: Annotated[bool, unchecked] = False
    """Whether the rounds take the rows from the last, or from the one before the limit, to 0."""
    rounds: Annotated[Any, unchecked] = None
    """A fresh dimension for the number of rounds. The stacks then have only that many rows."""

    @property
    def title(self) -> str:
        return "while_loop" if self.has_test else "scan"

    @property
    def roles(self) -> Sequence[str]:
        return ("body", "test")[: len(self.bodies)]

    @property
    def has_test(self) -> bool:
        return len(self.bodies) > 1

    @property
    def may_stop_early(self) -> bool:
        return self.has_test or self.has_limit

    def split(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any], list[Any]]:
        """Divides a node's inputs into limit (one or none), carried, scanned and captures."""
        first, end = int(self.has_limit), len(inputs) - self.captures
        middle = first + self.carried
        return [*inputs[:first]], [*inputs[first:middle]], [*inputs[middle:end]], [*inputs[end:]]

    def infer(self, x: list[Spec]) -> Specs:
        limit, carried, scanned, captures = self.split(x)
        for each in limit:
            _require_scalar("the limit", each, DType.INT64)
        rows = [row_of(each, self.length) for each in scanned]
        arguments = [value.spec for value in self.bodies[0].arguments]
        _require_specs("input", [*carried, *rows, *captures], arguments)
        results, kept = _result_specs(self.bodies[0]), arguments[: self.carried]
        _require_specs("the body's carried value", results[: self.carried], kept)
        if self.has_test:
            if self.is_reversed:
                raise OperandError("a loop with a test cannot run in reverse")
            if len(verdicts := _result_specs(self.bodies[1])) != 1:
                raise OperandError(f"the test must have one result, found {len(verdicts)}")
            _require_scalar("the test's result", verdicts[0], DType.BOOL)
        length = self.length if self.rounds is None else self.rounds
        if length is None and (results[self.carried :] or not self.may_stop_early):
            raise OperandError("this loop needs max_rounds, or values to scan")
        return [*kept, *(Spec((length, *y.shape), y.dtype) for y in results[self.carried :])]


def row_of(scanned: Spec, length: Size) -> Spec:
    if not scanned.shape:
        raise ShapeError(f"a scanned value needs a first axis, found {scanned}")
    if dims.differ(scanned.shape[0], length):
        raise ShapeError(f"every scanned value must have {length} rows, found {scanned}")
    return Spec(scanned.shape[1:], scanned.dtype)


def with_bodies(node: Node, bodies: Sequence[OpenBody]) -> Node:
    """A control-flow node with other bodies, and with the captures that those need."""
    operation = node.operation
    assert isinstance(operation, ControlFlow)
    return Node(*operation.closed(operation.operands(node.inputs), bodies), node.outputs)


def with_carried(
    node: Node, bodies: Sequence[OpenBody], added: Sequence[tuple[Value, Value, Value, Value]]
) -> Node:
    """A loop with other bodies, which carry more values.

    Each comes as the node's input, the bodies' argument, the body's result and the node's output.
    """
    loop = node.operation
    assert isinstance(loop, Loop)

    def inserted(values: Sequence[Any], column: int, position: int = loop.carried) -> list[Any]:
        return [*values[:position], *(each[column] for each in added), *values[position:]]

    body, *tests = (each._replace(arguments=inserted(each.arguments, 1)) for each in bodies)
    operands = inserted(loop.operands(node.inputs), 0, loop.has_limit + loop.carried)
    longer = loop.replace(carried=loop.carried + len(added))
    closed = longer.closed(operands, [body._replace(results=inserted(body.results, 2)), *tests])
    return Node(*closed, tuple(inserted(node.outputs, 3)))


def inside_bodies(node: Node, change: Callable[[Sequence[Node]], Sequence[Node]]) -> Node:
    """Applies `change` to the nodes of each opened body, if `node` has any."""
    if not isinstance(node.operation, ControlFlow):
        return node
    bodies = node.operation.opened(node.inputs)
    return with_bodies(node, [body._replace(nodes=change(body.nodes)) for body in bodies])


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yields each node after those of its opened bodies, to any depth."""
    for node in nodes:
        if isinstance(node.operation, ControlFlow):
            for body in node.operation.opened(node.inputs):
                yield from all_nodes(body.nodes)
        yield node


def _result_specs(body: Function) -> list[Spec]:
    return [value.spec for value in body.outputs.values()]


def _require_scalar(name: str, found: Spec, *dtypes: DType) -> None:
    if any(dims.differ(size, 1) for size in found.shape):
        raise ShapeError(f"{name} must have one element, found {found}")
    if found.dtype not in dtypes:
        raise DTypeError(f"{name} must be {' or '.join(dtypes)}, found {found.dtype}")


def _require_specs(name: str, found: Sequence[Spec], expected: Sequence[Spec]) -> None:
    if len(found) != len(expected):
        raise OperandError(f"{name}s: expected {len(expected)}, found {len(found)}")
    for position, pair in enumerate(zip(found, expected, strict=True)):
        rules.require_spec(f"{name} {position}", *pair)

"""Reverse-mode differentiation: a pass that appends each command's own backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from nnc import cmd
from nnc.commands import slots
from nnc.commands.base import Command
from nnc.core import shapes
from nnc.core.errors import DTypeError, Error, GraphError
from nnc.graph.symbols import Node, Symbol
from nnc.graph.views import WHOLE, Expand, Permute, Reshape, Slice, Strided, View


def differentiate(
    nodes: Sequence[Node], loss: Symbol, wrt: Sequence[Symbol], name: Callable[[str], str]
) -> tuple[list[Node], list[Symbol]]:
    """`nodes` followed by their backward, and for each of `wrt` the gradient of the loss's sum.

    `name` turns a stem into an unused name.
    """
    for role, symbol in (("the loss", loss), *(("wrt", symbol) for symbol in wrt)):
        if not symbol.dtype.is_float:
            raise DTypeError(f"{role} {symbol.name!r} must be a float, found {symbol.dtype}")
    active = _downstream(nodes, wrt) & upstream(nodes, loss)
    tape, forward = _Tape(loss, active, name), list(nodes)
    for index, node in reversed(list(enumerate(nodes))):
        sources, results = _carriers(node)
        if not (active.isdisjoint(sources) or active.isdisjoint(results)):
            try:
                forward[index] = tape.reverse(node)
            except Error as error:
                raise error.within(f"the gradient of {loss.name!r} needs {node.title}") from None
    gradients = tape.gradients(wrt)
    return forward + tape.nodes, gradients


def upstream(nodes: Sequence[Node], loss: Symbol, auxiliary: bool = True) -> set[Symbol]:
    """The symbols that a gradient can reach from `loss`, through masks and labels or not."""
    reached = {loss}
    for sources, results in (_carriers(node, auxiliary) for node in reversed(nodes)):
        if not reached.isdisjoint(results):
            reached.update(filter(None, sources))
    return reached


def _downstream(nodes: Sequence[Node], wrt: Iterable[Symbol]) -> set[Symbol]:
    reached = set(wrt)
    for sources, results in map(_carriers, nodes):
        if not reached.isdisjoint(sources):
            reached.update(filter(None, results))
    return reached


def _carriers(
    node: Node, auxiliary: bool = True
) -> tuple[Sequence[Symbol | None], Sequence[Symbol | None]]:
    """A node's inputs and outputs, with None in the slots that carry no gradient."""
    command = node.operation
    if isinstance(command, View) or command.is_backward:
        return node.inputs, node.outputs
    declared = command.forward.no_gradient + ("" if auxiliary else f" {command.forward.auxiliary}")
    if not (inert := {slot.name for slot in slots.parse(declared)}):
        return node.inputs, node.outputs
    call = node.call()
    sources, results = (
        [None if slot.name in inert else symbol for slot, symbol in zip(*side, strict=True)]
        for side in ((call.input_slots, node.inputs), (call.output_slots, node.outputs))
    )
    return sources, results


class _Tape:
    """The backward nodes so far, and the sum of the gradients that have reached each symbol."""

    def __init__(self, loss: Symbol, active: set[Symbol], name: Callable[[str], str]) -> None:
        self.nodes: list[Node] = []
        self._active = active
        self._name = name
        self._sums: dict[Symbol | None, Symbol] = {}
        if loss in active:
            self._sums[loss] = self._emit(cmd.set(1), (), loss)

    def gradients(self, wrt: Iterable[Symbol]) -> list[Symbol]:
        """A symbol of its own for each, since plans tell their outputs apart by name."""
        found: dict[Symbol, None] = {}
        for symbol in wrt:
            gradient = self._sums.get(symbol) or self._emit(cmd.set(0), (), symbol)
            found[self._emit(WHOLE, [gradient], symbol) if gradient in found else gradient] = None
        return list(found)

    def reverse(self, node: Node) -> Node:
        """Pass gradients from outputs to inputs. Returns `node` as its backward needs it."""
        operation = node.operation
        if isinstance(operation, View):
            (source,), (result,) = node.inputs, node.outputs
            if source and result in self._sums:
                self._accumulate(source, self._unview(operation, source, self._sums[result]))
            return node
        if operation.is_backward or operation.forward.backward_reads is None:
            raise GraphError(f"{operation.title} has no backward")
        sources, results = _carriers(node)
        wanted = [s if s and s in self._active and s.dtype.is_float else None for s in sources]
        incoming = [self._sums.get(result) for result in results]
        if any(incoming) and isinstance(operation, cmd.add):
            wanted = self._pass_through(operation, wanted, incoming)
        if any(incoming) and any(wanted):
            node = self._with_by_products(node, operation.backward)
            self._add_backward(node, operation.backward, incoming, wanted)
        return node

    def _pass_through(
        self, add: cmd.add, wanted: list[Symbol | None], incoming: list[Symbol | None]
    ) -> list[Symbol | None]:
        """A plain term of a sum has the sum's gradient, uncopied. Returns the other terms."""
        (dy,), rest = incoming, list(wanted)
        for position, (term, factor) in enumerate(zip(wanted, (add.alpha, add.beta), strict=True)):
            if term and dy and factor == 1 and term.spec == dy.spec:
                self._accumulate(term, dy)
                rest[position] = None
        return rest

    def _with_by_products(self, node: Node, backward: Command) -> Node:
        """Adds optional outputs, such as dropout's mask, that the backward cannot do without."""
        call, graph = node.call(), next(filter(None, node.outputs)).graph
        required = _required(backward)
        wanted = [
            spec or (slot.name in required or None)
            for slot, spec in zip(call.output_slots, call.outputs, strict=True)
        ]
        if True not in wanted:
            return node
        call = call.command.resolve(call.inputs, wanted)
        outputs = (
            symbol or (spec and Symbol(graph, self._name(slot.name), spec))
            for symbol, slot, spec in zip(
                node.outputs, call.output_slots, call.outputs, strict=True
            )
        )
        return node._replace(outputs=tuple(outputs))

    def _add_backward(
        self,
        node: Node,
        backward: Command,
        incoming: list[Symbol | None],
        wanted: list[Symbol | None],
    ) -> None:
        required = _required(backward)
        for position, (slot, result) in enumerate(
            zip(node.call().output_slots, node.outputs, strict=True)
        ):
            if result and not incoming[position] and f"d{slot.name}" in required:
                incoming[position] = self._emit(cmd.set(0), (), result)
        sources = [None] * len(node.inputs) if backward.forward.fans_out else node.inputs
        offered = (*incoming, *sources, *node.outputs)
        outputs = tuple(source and self._gradient(source) for source in wanted)
        call = Node(backward, offered, outputs).call()
        # What the backward does not read must not be kept alive for it.
        inputs = tuple(spec and s for s, spec in zip(offered, call.inputs, strict=True))
        self.nodes.append(Node(backward, inputs, outputs))
        for source, gradient in zip(wanted, outputs, strict=True):
            if source and gradient:
                self._accumulate(source, gradient)

    def _unview(self, view: View, source: Symbol, dy: Symbol) -> Symbol:
        if view.keeps_all(source.spec):
            return dy
        if isinstance(view, Permute):
            order = shapes.permutation(view.axes, source.ndim)
            return self._emit(Permute(list(map(order.index, range(source.ndim)))), [dy], source)
        if isinstance(view, Reshape):
            return self._emit(Reshape(source.shape), [dy], source)
        if isinstance(view, Expand):
            # The backward of a sum adds up over the axes along which a term was broadcast.
            gradient = self._gradient(source)
            self.nodes.append(Node(cmd.add().backward, (dy, None, None, None), (gradient, None)))
            return gradient
        assert isinstance(view, Slice | Strided)
        scatter = cmd.strided_copy(dy.shape, *view.placement(source.shape)).backward
        return self._emit(scatter, [dy, None, None], source)

    def _accumulate(self, symbol: Symbol, gradient: Symbol) -> None:
        """Adds at once, so that only one partial sum is alive, and it can be updated in place."""
        if earlier := self._sums.get(symbol):
            gradient = self._emit(cmd.add(), [earlier, gradient], symbol)
        self._sums[symbol] = gradient

    def _emit(
        self, operation: Command | View, inputs: Sequence[Symbol | None], of: Symbol
    ) -> Symbol:
        gradient = self._gradient(of)
        self.nodes.append(Node(operation, tuple(inputs), (gradient,)))
        return gradient

    def _gradient(self, of: Symbol) -> Symbol:
        return Symbol(of.graph, self._name(f"d{of.name}"), of.spec)


def _required(backward: Command) -> set[str]:
    ignored = backward.forward.ignored_by_backward()
    return {slot.name for slot in backward.reads if not slot.optional and slot.name not in ignored}

"""Reverse-mode automatic differentiation, as a transform that appends backward nodes.

The nodes are visited last to first. Each one passes the gradients of its outputs to its inputs,
through its command's own backward. A value with several readers gets the sum of their gradients.
Only active values take part: those that depend on `wrt` and on which the loss depends.
A backward node is differentiated again by the rules in `tangents`, and a branch or loop by those in
`control_flow`.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

from nnc import cmd
from nnc.commands.framework import slots
from nnc.commands.framework.base import Call, Command
from nnc.compiler.gradients import control_flow, straight_through, tangents
from nnc.compiler.gradients.control_flow import Pullback, Seeds
from nnc.core import dims, shapes
from nnc.core.errors import DTypeError, Error, GraphError, ShapeError
from nnc.core.shapes import Shape, Spec
from nnc.ir.control import Case, ControlFlow, Loop
from nnc.ir.emitter import Emitter, NameSupply
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Value
from nnc.ir.views import IDENTITY, Expand, Permute, Reshape, Slice, Strided, View

# To decide when to scatter the gradients of slices, sizes are compared with each named dimension
# set to these numbers, which stand for a batch and for a long sequence.
_NOMINAL_SIZES = (32, 2**16)


def differentiate(
    function: Function, loss: Value, wrt: Sequence[Value], names: NameSupply
) -> tuple[Function, list[Value]]:
    """Appends the backward pass, and returns the gradient of the loss's sum for each of `wrt`."""
    for role, value in (("the loss", loss), *(("wrt", value) for value in wrt)):
        if not value.dtype.is_float:
            raise DTypeError(f"{role} {value.name!r} must be a float, found {value.dtype}")
    reverse_mode = _ReverseMode(function.dimensions, names, f"the gradient of {loss.name!r} needs ")
    forward, backward, gradients = reverse_mode.pull_back(function.body, [(loss, None)], wrt)
    return function.with_nodes([*forward, *backward, *function.updates]), gradients


@dataclass(frozen=True)
class _ReverseMode:
    dimensions: Iterable[str]
    names: NameSupply
    context: str = ""

    def pull_back(self, nodes: Sequence[Node], seeds: Seeds, wrt: Sequence[Value]) -> Pullback:
        nodes = list(nodes)
        active = _downstream(nodes, wrt) & _upstream(nodes, [result for result, _ in seeds])
        backward = _Backward(self, seeds, active, _repeated_views(nodes, active - set(wrt)))
        for index, node in reversed(list(enumerate(straight_through.bypassed(nodes)))):
            if backward.is_active(node):
                try:
                    if node is nodes[index]:
                        nodes[index] = backward.reverse(node)
                    else:
                        backward.reverse_rounding(nodes[index], node.operands[0])
                except Error as error:
                    raise error.within(self.context + node.title) from None
        gradients = backward.gradients(wrt)
        return Pullback(nodes, backward.nodes, gradients)

    def downstream(self, nodes: Sequence[Node], wrt: Iterable[Value]) -> set[Value]:
        return _downstream(nodes, wrt)


def upstream(nodes: Sequence[Node], loss: Value, auxiliary: bool = True) -> set[Value]:
    """The values that the gradient of `loss` reaches. Masks and labels count if `auxiliary`."""
    return _upstream(nodes, [loss], auxiliary)


def _upstream(nodes: Sequence[Node], losses: Iterable[Value], auxiliary: bool = True) -> set[Value]:
    reached, nodes = set(losses), straight_through.bypassed(nodes)
    for sources, results in (differentiable(node, auxiliary) for node in reversed(nodes)):
        if not reached.isdisjoint(results):
            reached.update(filter(None, sources))
    return reached


def _downstream(nodes: Sequence[Node], wrt: Iterable[Value]) -> set[Value]:
    reached = set(wrt)
    for sources, results in map(differentiable, straight_through.bypassed(nodes)):
        if not reached.isdisjoint(sources):
            reached.update(value for value in results if value and value.dtype.is_float)
    return reached


def differentiable(
    node: Node, auxiliary: bool = True
) -> tuple[Sequence[Value | None], Sequence[Value | None]]:
    """A node's inputs and outputs, with None in the slots that carry no gradient."""
    command = node.operation
    if command.is_view:
        return node.inputs, node.outputs
    if isinstance(command, ControlFlow):
        return _differentiable_inputs(command, node, auxiliary), node.outputs
    if command.is_backward and tangents.has_no_curvature(command.forward):
        names = (slot.name for slot in node.call().input_slots)
        pairs = zip(names, node.inputs, strict=False)
        return [value if name == "dy" else None for name, value in pairs], node.outputs
    declared = command.forward.no_gradient + ("" if auxiliary else f" {command.forward.untrained}")
    if not (inert := {slot.name for slot in slots.parse(declared)}):
        return node.inputs, node.outputs
    call = node.call()
    sources, results = (
        [None if slot.name in inert else value for slot, value in zip(*side, strict=False)]
        for side in ((call.input_slots, node.inputs), (call.output_slots, node.outputs))
    )
    return sources, results


def _differentiable_inputs(control: ControlFlow, node: Node, auxiliary: bool) -> list[Value | None]:
    """Leaves out what only decides, such as an index and what a loop's test reads."""
    reached: set[int] = set()
    for body in control.bodies if isinstance(control, Case) else control.bodies[:1]:
        floats = [value for value in body.outputs.values() if value.dtype.is_float]
        found = _upstream(body.nodes, floats, auxiliary)
        first = len(node.inputs) - len(body.inputs)
        reached.update(i for i, value in enumerate(body.arguments, first) if value in found)
    if isinstance(control, Loop):  # without a round, the carried values are the results
        reached.update(control.split(range(len(node.inputs)))[1])
    return [value if i in reached else None for i, value in enumerate(node.inputs)]


def with_saved_outputs(call: Call) -> Call:
    """Adds optional outputs, such as dropout's mask, that the backward cannot do without."""
    required = _required(call.command.backward)
    wanted = [
        spec or (slot.name in required or None)
        for slot, spec in zip(call.output_slots, call.outputs, strict=True)
    ]
    return call.command.resolve(call.inputs, wanted) if True in wanted else call


def _repeated_views(nodes: Sequence[Node], among: set[Value]) -> dict[Value, Value]:
    """Maps each view that repeats an earlier one to that one, which collects both gradients."""
    firsts: dict[tuple[str, Value], Value] = {}
    repeats: dict[Value, Value] = {}
    for view, inputs, outputs in nodes:
        if view.is_view and inputs[0] and outputs[0] and outputs[0] in among:
            first = firsts.setdefault((view.text, repeats.get(inputs[0], inputs[0])), outputs[0])
            if first is not outputs[0]:
                repeats[outputs[0]] = first
    return repeats


@dataclass
class _Parts:
    """The gradients of slices or rows of one value, which wait to be scattered together."""

    readers: list[tuple[Node, Value]] = field(default_factory=list)
    """Each node that took a part, with the gradient of its result."""
    sizes: tuple[int, ...] = (0,) * len(_NOMINAL_SIZES)


class _Backward(Emitter):
    """The backward nodes so far, and the sum of the gradients that have reached each value."""

    def __init__(
        self,
        mode: _ReverseMode,
        seeds: Seeds,
        active: set[Value],
        repeats: dict[Value, Value],
    ) -> None:
        super().__init__((), mode.names)
        self._mode = _ReverseMode(mode.dimensions, mode.names)
        self._active, self._repeats = active, repeats
        self._nominal = [dict.fromkeys(mode.dimensions, n) for n in _NOMINAL_SIZES]
        self._parts: defaultdict[Value, _Parts] = defaultdict(_Parts)
        self._sums: dict[Value | None, Value] = {}
        for result, gradient in seeds:
            if result in active:
                self._accumulate(result, gradient or self._emit(cmd.set(1), (), result))

    def gradients(self, wrt: Iterable[Value]) -> list[Value]:
        """Returns a distinct value for each of `wrt`, since plans tell outputs apart by name."""
        found: dict[Value, None] = {}
        for value in wrt:
            gradient = self._total(value) or self._emit(cmd.set(0), (), value)
            found[self._emit(IDENTITY, [gradient], value) if gradient in found else gradient] = None
        return list(found)

    def is_active(self, node: Node) -> bool:
        return not any(map(self._active.isdisjoint, differentiable(node)))

    def reverse(self, node: Node) -> Node:
        """Emits the backward of `node`. Returns `node`, with any outputs that this needs."""
        operation = node.operation
        if operation.is_view:
            (source,), (result,) = node.inputs, node.outputs
            if source and (dy := self._total(result)):
                if isinstance(operation, Slice | Strided) and not operation.is_identity(
                    source.spec
                ):
                    self._defer(source, node, dy)
                else:
                    self._accumulate(source, self._view_gradient(operation, source, dy))
            return node
        if operation.is_backward:
            self._reverse_backward(node)
            return node
        if isinstance(operation, ControlFlow):
            return self._reverse_control(node)
        if isinstance(operation, cmd.strided_sum):
            self._reverse_strided_sum(operation, node)
            return node
        if operation.forward.backward_reads is None:
            raise GraphError(f"{operation.title} has no backward")
        sources, results = differentiable(node)
        wanted = [s if s and s in self._active and s.dtype.is_float else None for s in sources]
        incoming = list(map(self._total, results))
        if isinstance(operation, cmd.index_select) and wanted[0] and incoming[0]:
            self._defer(wanted[0], node, incoming[0])
            return node
        if any(incoming) and isinstance(operation, cmd.add):
            wanted = self._pass_through(operation, wanted, incoming)
        if any(incoming) and any(wanted):
            node = self._with_saved_outputs(node)
            self._add_backward(node, operation.backward, incoming, wanted)
        return node

    def reverse_rounding(self, decoder: Node, x: Value) -> None:
        """Passes the gradient of a `dequantize` to `x`, from which its codes were made."""
        (y,), command = decoder.results, decoder.operation
        assert isinstance(command, cmd.dequantize)
        if dy := self._total(y):
            mask = straight_through.unsaturated(self.apply, command, x, y, decoder.operands[1])
            self._accumulate(x, self.apply(cmd.mul(), dy, mask))

    def _pass_through(
        self, add: cmd.add, wanted: list[Value | None], incoming: list[Value | None]
    ) -> list[Value | None]:
        """Gives unscaled, unbroadcast terms the sum's own gradient. Returns the other terms."""
        (dy,), rest = incoming, list(wanted)
        for position, (term, factor) in enumerate(zip(wanted, (add.alpha, add.beta), strict=True)):
            if term and dy and factor == 1 and term.spec == dy.spec:
                self._accumulate(term, dy)
                rest[position] = None
        return rest

    def _reverse_backward(self, node: Node) -> None:
        """Passes gradients through a backward node, by way of its forward's tangent."""
        incoming = list(map(self._total, node.outputs))
        if not any(incoming):
            return
        nodes, tangent = tangents.tangent(node, incoming, self.names)
        self.nodes += nodes
        dy = node.inputs[0]
        assert dy
        if dy in self._active:
            self._accumulate(dy, tangent)
        reached = _downstream(nodes, self._active.intersection(node.inputs[1:]))
        if tangent in reached:
            self._active |= reached
            self._accumulate(tangent, dy)
            for each in filter(self.is_active, reversed(nodes)):
                self.reverse(each)

    def _reverse_control(self, node: Node) -> Node:
        incoming = list(map(self._total, node.outputs))
        if not any(incoming):
            return node
        active = {
            s for s in differentiable(node)[0] if s and s in self._active and s.dtype.is_float
        }
        found = control_flow.reverse(node, incoming, active, self._mode, self.names)
        self.nodes += found.backward
        for source, gradient in found.gradients:
            self._accumulate(source, gradient)
        return found.forward

    def _reverse_strided_sum(self, operation: cmd.strided_sum, node: Node) -> None:
        if dy := self._total(node.outputs[0]):
            places = zip(node.operands, operation.offsets, operation.strides, strict=True)
            for term, offset, strides in places:
                if term in self._active:
                    part = self._emit(Strided(term.shape, offset, strides), [dy], term)
                    self._accumulate(term, part)

    def _with_saved_outputs(self, node: Node) -> Node:
        if (call := with_saved_outputs(node.call())) is node.call():
            return node
        outputs = (
            value or (spec and self.value(slot.name, spec))
            for value, slot, spec in zip(node.outputs, call.output_slots, call.outputs, strict=True)
        )
        return node._replace(outputs=tuple(outputs))

    def _add_backward(
        self,
        node: Node,
        backward: Command,
        incoming: list[Value | None],
        wanted: list[Value | None],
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
        # Operands that the backward does not read are dropped, so that they need not stay alive.
        inputs = tuple(spec and s for s, spec in zip(offered, call.inputs, strict=True))
        self.nodes.append(Node(backward, inputs, outputs))
        for source, gradient in zip(wanted, outputs, strict=True):
            if source and gradient:
                self._accumulate(source, gradient)

    def _view_gradient(self, view: View, source: Value, dy: Value) -> Value:
        if view.is_identity(source.spec):
            return dy
        if isinstance(view, Permute):
            order = shapes.permutation(view.axes, source.ndim)
            return self._emit(Permute(list(map(order.index, range(source.ndim)))), [dy], source)
        if isinstance(view, Reshape):
            return self._emit(Reshape(source.shape), [dy], source)
        assert isinstance(view, Expand)
        # The backward of a sum adds up over the axes along which a term was broadcast.
        gradient = self._gradient(source)
        self.nodes.append(Node(cmd.add().backward, (dy, None, None, None), (gradient, None)))
        return gradient

    def _defer(self, source: Value, reader: Node, dy: Value) -> None:
        """Queues the gradient of a part of `source`.

        Scattering takes a pass over all of `source`, which would make an unrolled loop quadratic.
        So the gradients are scattered together, once they add up to the size of `source`.
        """
        source = self._repeats.get(source, source)
        parts = self._parts[source]
        parts.readers.append((reader, dy))
        parts.sizes = tuple(map(operator.add, parts.sizes, self._nominal_sizes(dy)))
        if all(map(operator.ge, parts.sizes, self._nominal_sizes(source))):
            self._total(source)

    def _nominal_sizes(self, value: Value) -> list[int]:
        try:
            return [math.prod(dims.substitute(value.shape, sizes)) for sizes in self._nominal]
        except ShapeError:  # the graph cannot take such sizes
            return [0] * len(self._nominal)

    def _total(self, value: Value | None) -> Value | None:
        """The sum of all gradients that have reached `value`."""
        if value and value in self._parts:
            groups = defaultdict(list)
            for reader, dy in self._parts.pop(value).readers:
                indices = reader.inputs[-1]
                key = (reader.operation, indices and indices.dtype)
                groups[None if reader.operation.is_view else key].append((reader, dy))
            for selection, readers in groups.items():
                scatter = self._scatter_rows if selection else self._scatter_slices
                self._accumulate(value, scatter(value, readers))
        return self._sums.get(value)

    def _scatter_slices(self, source: Value, readers: list[tuple[Node, Value]]) -> Value:
        views = (cast("Slice | Strided", reader.operation) for reader, _ in readers)
        strides, offsets = zip(*(view.placement(source.shape) for view in views), strict=True)
        terms = [dy for _, dy in readers]
        if len(terms) > 1:
            return self._emit(cmd.strided_sum(source.shape, strides, offsets), terms, source)
        scatter = cmd.strided_copy(terms[0].shape, strides[0], offsets[0]).backward
        return self._emit(scatter, [terms[0], None, None], source)

    def _scatter_rows(self, source: Value, readers: list[tuple[Node, Value]]) -> Value:
        """One backward of `index_select`, on the concatenated indices and gradients of all."""
        select, (_, indices), _ = readers[0][0]
        assert isinstance(select, cmd.index_select)
        dy, axis = readers[0][1], shapes.axis_of(select.axis, source.ndim)
        if len(readers) > 1:
            lists = [
                self._reshaped(s, (dims.product(s.shape),))
                for r, _ in readers
                if (s := r.inputs[1])
            ]
            rows = [
                self._reshaped(dy, shapes.with_size(source.shape, axis, each.shape[0]))
                for each, (_, dy) in zip(lists, readers, strict=True)
            ]
            indices, dy = self.apply(cmd.concat(0), *lists), self.apply(cmd.concat(axis), *rows)
        gradient = self._gradient(source)
        self.nodes.append(Node(select.backward, (dy, None, indices, None), (gradient, None)))
        return gradient

    def _reshaped(self, x: Value, shape: Shape) -> Value:
        return self._emit(Reshape(shape), [x], Value(x.name, Spec(shape, x.dtype)))

    def _accumulate(self, value: Value, gradient: Value) -> None:
        """Adds at once, so that only one partial sum is alive, and it can be updated in place."""
        value = self._repeats.get(value, value)
        if earlier := self._sums.get(value):
            gradient = self._emit(cmd.add(), [earlier, gradient], value)
        self._sums[value] = gradient

    def _emit(self, operation: Command | View, inputs: Sequence[Value | None], of: Value) -> Value:
        gradient = self._gradient(of)
        self.nodes.append(Node(operation, tuple(inputs), (gradient,)))
        return gradient

    def _gradient(self, of: Value) -> Value:
        return self.value(f"d{of.name}", of.spec)


def _required(backward: Command) -> set[str]:
    ignored = backward.forward.ignored_by_backward()
    return {slot.name for slot in backward.reads if not slot.optional and slot.name not in ignored}

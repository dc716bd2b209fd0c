"""Reverse-mode differentiation: a pass that appends each command's own backward."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

from nnc import cmd
from nnc.commands import slots
from nnc.commands.base import Command
from nnc.core import dims, shapes
from nnc.core.errors import DTypeError, Error, GraphError, ShapeError
from nnc.core.shapes import Shape, Spec
from nnc.graph.symbols import Node, Symbol
from nnc.graph.views import WHOLE, Expand, Permute, Reshape, Slice, Strided, View

# Where sizes must be compared to save memory, a named one is tried as a batch and as a long axis.
_NOMINAL_SIZES = (32, 2**16)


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
    tape, forward = (
        _Tape(loss, active, name, _repeated_views(nodes, active - set(wrt))),
        list(nodes),
    )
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


def _repeated_views(nodes: Sequence[Node], among: set[Symbol]) -> dict[Symbol, Symbol]:
    """For each view that repeats an earlier one, that one, which then collects both gradients."""
    firsts: dict[tuple[str, Symbol], Symbol] = {}
    repeats: dict[Symbol, Symbol] = {}
    for view, inputs, outputs in nodes:
        if isinstance(view, View) and inputs[0] and outputs[0] and outputs[0] in among:
            first = firsts.setdefault((view.text, repeats.get(inputs[0], inputs[0])), outputs[0])
            if first is not outputs[0]:
                repeats[outputs[0]] = first
    return repeats


@dataclass
class _Parts:
    """The gradients of slices or rows of one symbol, which wait to be scattered together."""

    readers: list[tuple[Node, Symbol]] = field(default_factory=list)
    """Each node that took a part, with the gradient of its result."""
    sizes: tuple[int, ...] = (0,) * len(_NOMINAL_SIZES)


class _Tape:
    """The backward nodes so far, and the sum of the gradients that have reached each symbol."""

    def __init__(
        self,
        loss: Symbol,
        active: set[Symbol],
        name: Callable[[str], str],
        repeats: dict[Symbol, Symbol],
    ) -> None:
        self._repeats = repeats
        self._nominal = [dict.fromkeys(loss.graph.dimensions, n) for n in _NOMINAL_SIZES]
        self._parts: defaultdict[Symbol, _Parts] = defaultdict(_Parts)
        self.nodes: list[Node] = []
        self._active = active
        self._name = name
        self._sums: dict[Symbol | None, Symbol] = {}
        if loss in active:
            self._accumulate(loss, self._emit(cmd.set(1), (), loss))

    def gradients(self, wrt: Iterable[Symbol]) -> list[Symbol]:
        """A symbol of its own for each, since plans tell their outputs apart by name."""
        found: dict[Symbol, None] = {}
        for symbol in wrt:
            gradient = self._total(symbol) or self._emit(cmd.set(0), (), symbol)
            found[self._emit(WHOLE, [gradient], symbol) if gradient in found else gradient] = None
        return list(found)

    def reverse(self, node: Node) -> Node:
        """Pass gradients from outputs to inputs. Returns `node` as its backward needs it."""
        operation = node.operation
        if isinstance(operation, View):
            (source,), (result,) = node.inputs, node.outputs
            if source and (dy := self._total(result)):
                if isinstance(operation, Slice | Strided) and not operation.keeps_all(source.spec):
                    self._defer(source, node, dy)
                else:
                    self._accumulate(source, self._unview(operation, source, dy))
            return node
        if operation.is_backward or operation.forward.backward_reads is None:
            raise GraphError(f"{operation.title} has no backward")
        sources, results = _carriers(node)
        wanted = [s if s and s in self._active and s.dtype.is_float else None for s in sources]
        incoming = list(map(self._total, results))
        if isinstance(operation, cmd.index_select) and wanted[0] and incoming[0]:
            self._defer(wanted[0], node, incoming[0])
            return node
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
        assert isinstance(view, Expand)
        # The backward of a sum adds up over the axes along which a term was broadcast.
        gradient = self._gradient(source)
        self.nodes.append(Node(cmd.add().backward, (dy, None, None, None), (gradient, None)))
        return gradient

    def _defer(self, source: Symbol, reader: Node, dy: Symbol) -> None:
        """Scattering takes a pass over all of `source`, so parts wait until they are as large."""
        source = self._repeats.get(source, source)
        parts = self._parts[source]
        parts.readers.append((reader, dy))
        parts.sizes = tuple(map(operator.add, parts.sizes, self._nominal_sizes(dy)))
        if all(map(operator.ge, parts.sizes, self._nominal_sizes(source))):
            self._total(source)

    def _nominal_sizes(self, symbol: Symbol) -> list[int]:
        try:
            return [math.prod(dims.substitute(symbol.shape, sizes)) for sizes in self._nominal]
        except ShapeError:  # the graph cannot take such sizes
            return [0] * len(self._nominal)

    def _total(self, symbol: Symbol | None) -> Symbol | None:
        """The sum of all gradients that have reached `symbol`."""
        if symbol in self._parts:
            groups = defaultdict(list)
            for reader, dy in self._parts.pop(symbol).readers:
                indices = reader.inputs[-1]
                is_view = isinstance(reader.operation, View)
                groups[None if is_view else (reader.operation, indices and indices.dtype)].append(
                    (reader, dy)
                )
            for key, readers in groups.items():
                scatter = self._scatter_rows if key else self._scatter_slices
                self._accumulate(symbol, scatter(symbol, readers))
        return self._sums.get(symbol)

    def _scatter_slices(self, source: Symbol, readers: list[tuple[Node, Symbol]]) -> Symbol:
        views = (cast("Slice | Strided", reader.operation) for reader, _ in readers)
        strides, offsets = zip(*(view.placement(source.shape) for view in views), strict=True)
        terms = [dy for _, dy in readers]
        if len(terms) > 1:
            return self._emit(cmd.strided_sum(source.shape, strides, offsets), terms, source)
        scatter = cmd.strided_copy(terms[0].shape, strides[0], offsets[0]).backward
        return self._emit(scatter, [terms[0], None, None], source)

    def _scatter_rows(self, source: Symbol, readers: list[tuple[Node, Symbol]]) -> Symbol:
        """One backward of `index_select`, on the concatenated indices and gradients of all."""
        select, (_, indices), _ = readers[0][0]
        assert isinstance(select, cmd.index_select)
        dy, axis = readers[0][1], shapes.axis_of(select.axis, source.ndim)
        if len(readers) > 1:
            lists = [self._reshaped(s, (s.spec.size,)) for r, _ in readers if (s := r.inputs[1])]
            rows = [
                self._reshaped(dy, shapes.with_size(source.shape, axis, each.shape[0]))
                for each, (_, dy) in zip(lists, readers, strict=True)
            ]
            indices, dy = self._joined(lists, 0), self._joined(rows, axis)
        gradient = self._gradient(source)
        self.nodes.append(Node(select.backward, (dy, None, indices, None), (gradient, None)))
        return gradient

    def _reshaped(self, x: Symbol, shape: Shape) -> Symbol:
        return self._emit(Reshape(shape), [x], Symbol(x.graph, x.name, Spec(shape, x.dtype)))

    def _joined(self, parts: list[Symbol], axis: int) -> Symbol:
        spec = cmd.concat(axis).infer([part.spec for part in parts])
        return self._emit(cmd.concat(axis), parts, Symbol(parts[0].graph, parts[0].name, spec))

    def _accumulate(self, symbol: Symbol, gradient: Symbol) -> None:
        """Adds at once, so that only one partial sum is alive, and it can be updated in place."""
        symbol = self._repeats.get(symbol, symbol)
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

"""Shortens the computation of attention masks, as exporters write it.

A mask takes little time to compute, but its shape changes with each token of a decoder, so each of
its nodes is lowered again for each token. This pass turns about ten such nodes into one:

- A gather whose indices only count through the rows and first columns of a tensor is a slice.
- A scatter whose indices count through a whole tensor gives its updates.
- A causal condition and a padding mask become one `fused_mask`, with any `where` that reads them.

The nodes that computed the indices and conditions are left to dead-code elimination.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.commands.fusion import fused_mask
from nnc.compiler.affine import (
    ZERO,
    Affine,
    AffineAnalysis,
    constant_number,
    is_plainly_broadcast,
    long_axes,
)
from nnc.core import dims, shapes
from nnc.core.creation import full
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.shapes import Shape, Spec
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value
from nnc.ir.variables import Variable
from nnc.ir.views import Expand, Reshape, Slice, View

# A comparison of integers `a` and `b` holds where `sign·(a - b) - margin` is not negative.
_COMPARISONS: dict[type, tuple[int, int]] = {
    cmd.greater_equal: (1, 0),
    cmd.greater: (1, 1),
    cmd.less_equal: (-1, 0),
    cmd.less: (-1, 1),
}
# Masks have few terms. The limit keeps the pass linear on a long chain of conditions.
_MOST_TERMS = 32


def simplify_masks(function: Function) -> Function:
    if not any(isinstance(node.operation, cmd.arange) for node in function.nodes):
        return function
    return function.with_nodes(_Simplifier(function).nodes)


class _Simplifier:
    def __init__(self, function: Function) -> None:
        self.nodes: list[Node] = []
        self._sizes, self._affine = function.dimensions, AffineAnalysis(function.nodes)
        self._producers: dict[Value, Node] = {}
        for node in function.nodes:
            self._append((node.is_pure and self._simplified(node)) or node)
            if node.operation is cmd.logical_and():  # a later node may merge all of its terms
                self._producers[node.results[0]] = node

    def _simplified(self, node: Node) -> Node | None:
        match node.operation:
            case cmd.index_select(axis=0):
                return self._flat_gather(node)
            case cmd.gather_nd(batch_dims=0):
                return self._gather(node)
            case cmd.scatter_nd(reduction="none"):
                return self._scatter(node)
            case cmd.where():
                return self._where(node)
            case cmd.logical_and():
                return self._mask(node.operands, _one(), 0, node.results[0])
        return None

    def _flat_gather(self, node: Node) -> Node | None:
        """One exporter flattens the tensor, and indexes it by row-major positions."""
        (flat, indices), (y,) = node.operands, node.results
        x, found = self._unreshaped(flat), self._affine.of(indices)
        if (
            not found
            or flat.shape[0] != dims.product(x.shape)
            or not (each := _counters(x, indices.shape))
        ):
            return None
        expected = ZERO
        for axis, counter in enumerate(each):
            expected = expected.plus(counter, dims.product(x.shape[axis + 1 :]))
        return self._first_columns(x, indices.shape, y) if found == expected else None

    def _gather(self, node: Node) -> Node | None:
        (x, indices), (y,) = node.operands, node.results
        return self._first_columns(x, y.shape, y) if self._counts_through(x, indices) else None

    def _scatter(self, node: Node) -> Node | None:
        x, indices, updates = node.operands
        is_whole = x.shape == updates.shape == indices.shape[:-1]
        if is_whole and self._counts_through(x, indices):
            return Node(Reshape(x.shape), (updates,), node.outputs)
        return None

    def _counts_through(self, x: Value, indices: Value) -> bool:
        """True if the tuples of `indices` list the rows and first columns of `x` in order."""
        parts, column = self._inputs(indices, cmd.concat), (*indices.shape[:-1], 1)
        if not parts or any(part.shape != column for part in parts):
            return False
        return [self._affine.of(part) for part in parts] == _counters(x, column)

    def _first_columns(self, x: Value, gathered: Shape, y: Value) -> Node:
        """The reshape refuses an `x` that has too few columns, as the gather would."""
        count = gathered[long_axes(gathered)[-1]]
        part = x if count == x.shape[-1] else self._view(Slice((..., slice(count))), x)
        return Node(Reshape(y.shape), (part,), (y,))

    def _where(self, node: Node) -> Node | None:
        (condition, x, hidden), (y,) = node.operands, node.results
        fill = constant_number(hidden) if y.dtype.is_float else None
        if fill is None or not is_plainly_broadcast(x, y):
            return None
        return self._mask([condition], x, fill, y)

    def _mask(self, conditions: Sequence[Value], x: Value, fill: float, y: Value) -> Node | None:
        """Computes `y`, which is `x` where all `conditions` hold, and elsewhere `fill`."""
        if not all(is_plainly_broadcast(each, y) for each in conditions):
            return None
        offset: Size | None = None
        others, terms = [], list(self._conjuncts(conditions))
        for term in terms:
            slack = self._slack(term)
            if constant_number(term) or (slack and _is_never_negative(slack)):
                continue
            if slack and offset is None and _is_causal(slack, y.shape):
                offset = slack.start
            else:
                others.append(term)
        if len(others) > 1 or len(others) == len(terms) or (offset is None and not others):
            return None
        shape: Shape | None = () if offset is None else y.shape[-2:]
        for each in (x, *others):
            shape = None if shape is None else shapes.broadcast(shape, each.shape)
        assert shape is not None
        inputs = x, self._before_cast(others[0]) if others else None
        if shape == y.shape:
            return Node(fused_mask(fill, offset), inputs, (y,))
        mask = Value(f"{y.name} unexpanded", Spec(shape, y.dtype))
        self._append(Node(fused_mask(fill, offset), inputs, (mask,)))
        return Node(Expand(y.shape), (mask,), (y,))

    def _conjuncts(self, conditions: Sequence[Value]) -> Iterator[Value]:
        """Yields the terms that must all hold for `conditions` to hold."""
        found, seen = list(conditions), set(conditions)
        for each in found:
            parts = self._inputs(each, cmd.logical_and) or self._inputs(each, Expand)
            is_plain = all(is_plainly_broadcast(part, each) for part in parts)
            if parts and is_plain and len(found) < _MOST_TERMS:
                found += [part for part in dict.fromkeys(parts) if part not in seen]
                seen.update(parts)
            else:
                yield each

    def _slack(self, condition: Value) -> Affine | None:
        """Returns a tensor that is negative exactly where `condition` is false."""
        node = self._producers.get(condition)
        comparison = node and _COMPARISONS.get(type(node.operation))
        if not (node and comparison and (pair := self._affine.operands(node))):
            return None
        sign, margin = comparison
        return Affine(-margin, {}).plus(pair[0], sign).plus(pair[1], -sign)

    def _before_cast(self, keep: Value) -> Value:
        """Returns the integers that `keep` was converted from, in the same view, or else `keep`."""
        views, source = [], keep
        while (node := self._producers.get(source)) and isinstance(node.operation, View):
            views.append((node.operation, source.shape))
            earlier = self._unreshaped(source)
            source = node.operands[0] if earlier is source else earlier
        numbers = next(iter(self._inputs(source, cmd.datatype_conversion)), None)
        if not numbers or numbers.dtype.is_float:
            return keep
        for view, shape in reversed(views):
            numbers = self._view(view, numbers, shape)
        return numbers

    def _unreshaped(self, value: Value) -> Value:
        """Looks past the reshapes that are valid for all sizes."""
        count = dims.product(value.shape)
        while (source := self._inputs(value, Reshape)) and dims.product(source[0].shape) == count:
            (value,) = source
        return value

    def _inputs(self, value: Value, kind: type[Command | View]) -> Sequence[Value]:
        """Returns the inputs of the node that makes `value`, or () if it is of another kind."""
        node = self._producers.get(value)
        return node.operands if node and type(node.operation) is kind else ()

    def _view(self, view: View, x: Value, shape: Shape | None = None) -> Value:
        shape = view.shape_of(x.spec, self._sizes) if shape is None else shape
        y = Value(f"{x.name} {view.name}", Spec(shape, x.dtype))
        self._append(Node(view, (x,), (y,)))
        return y

    def _append(self, node: Node) -> None:
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(node.results, node))


def _one() -> Value:
    """A float, since the formulas of masks do not exist for integers."""
    tensor = full((), 1, DType.FLOAT32).read_only()
    return Value("one", tensor.layout.spec, Kind.CONSTANT, Variable(tensor))


def _counters(x: Value, gathered: Shape) -> list[Affine] | None:
    """For each axis of `x`, its index at each element of `x[..., :n].reshape(gathered)`.

    Returns None if no `n` fits.
    """
    own, others = long_axes(x.shape), long_axes(gathered)
    if -1 not in own or len(own) != len(others):
        return None
    pairs = dict(zip(own, others, strict=True))
    if any(x.shape[axis] != gathered[pairs[axis]] for axis in own[:-1]):
        return None
    return [Affine(0, {pairs[axis]: 1}) if axis in pairs else ZERO for axis in range(-x.ndim, 0)]


def _is_never_negative(slack: Affine) -> bool:
    return all(dims.at_most(0, each) for each in (slack.start, *slack.steps.values()))


def _is_causal(slack: Affine, shape: Shape) -> bool:
    """True if `slack` is `start + row - column`."""
    return len(shape) >= 2 and slack.steps == ({-1: -1} if shape[-2] == 1 else {-2: 1, -1: -1})

"""Finds a function's weights behind the views, conversions and dequantisations that nodes read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from nnc import cmd
from nnc.commands.convolution import ConvolutionBase
from nnc.core import shapes
from nnc.ir.control import all_nodes
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value
from nnc.ir.views import Permute


class Use(NamedTuple):
    """A value that has the elements of a weight, or some of them."""

    weight: Value
    is_transposed: bool | None
    """Whether it is the matrix's transpose. None if it is neither that nor the whole weight."""
    producer: Node | None
    """The view or conversion that has made it of another use."""


class WeightUses:
    def __init__(self, function: Function) -> None:
        self.names = dict(_weights(function))
        """The names by which a pattern may choose each weight."""
        self.uses = {weight: Use(weight, False, None) for weight in self.names}
        self.output_axes: dict[Value, int] = {}
        """For each weight of a product or convolution, the axis of the first one's outputs."""
        for node in all_nodes(function.nodes):
            self.follow(node)
            for value, axis in _multiplied(node):
                if use := self.uses.get(value):
                    is_flipped = use.is_transposed is not None and use.is_transposed != axis
                    self.output_axes.setdefault(use.weight, int(is_flipped))

    def follow(self, node: Node) -> None:
        """Notes a use that `node` makes. A body has new values each time that it is opened."""
        if self.is_derivation(node):
            self.uses.setdefault(node.results[0], _derived(self.uses[node.operands[0]], node))

    def views_to(self, value: Value) -> list[Node]:
        """The views that lead from a weight to this use of it, in their order."""
        if (node := self.uses[value].producer) is None:
            return []
        before = self.views_to(node.operands[0])
        return [*before, node] if node.operation.is_view else before

    def is_derivation(self, node: Node) -> bool:
        """True for a view of a use, and for its conversion to another float dtype."""
        is_conversion = isinstance(node.operation, cmd.datatype_conversion)
        is_copy = node.operation.is_view or (is_conversion and node.results[0].dtype.is_float)
        return is_copy and node.operands[0] in self.uses


def _weights(function: Function) -> Iterator[tuple[Value, tuple[str, ...]]]:
    """Yields the stored and the dequantised float tensors that have at least two axes."""
    # The body of a branch or a loop reads variables without declaring any.
    read = (value for node in function.nodes for value in node.operands if value.variable)
    stored = {
        value: value for value in (*function.variables, *read) if value.kind is not Kind.BOUND
    }
    for node in function.nodes:
        if isinstance(node.operation, cmd.dequantize) and node.operands[0].variable:
            (codes, *others), (weight,) = node.operands, node.results
            stored[weight] = codes
            for part in others:
                stored.pop(part, None)
    for weight, source in stored.items():
        if weight.dtype.is_float and weight.ndim > 1 and source.variable:
            yield weight, (weight.name, source.name, *source.variable.aliases)


def _derived(source: Use, node: Node) -> Use:
    operation, (x,) = node.operation, node.operands
    if not operation.is_view or operation.is_identity(x.spec):
        return source._replace(producer=node)
    if isinstance(operation, Permute) and x.ndim == 2 and source.is_transposed is not None:
        swaps = shapes.permutation(operation.axes, 2)[0] == 1
        return Use(source.weight, source.is_transposed != swaps, node)
    return Use(source.weight, None, node)


def _multiplied(node: Node) -> Iterator[tuple[Value, int]]:
    """Yields the factors of a product, each with the axis along which its outputs lie."""
    operation = node.operation
    if isinstance(operation, cmd.gemm):
        a, b, *_ = node.operands
        yield from ((b, int(not operation.transpose_b)), (a, int(operation.transpose_a)))
    elif isinstance(operation, ConvolutionBase):
        yield node.operands[1], 0

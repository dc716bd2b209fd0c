"""Finds a function's weights behind the views, conversions and dequantisations that nodes read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from nnc import cmd
from nnc.commands.convolution import ConvolutionBase
from nnc.core import shapes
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
        for node in function.nodes:
            if self.is_derivation(node):
                source = self.uses[node.operands[0]]
                self.uses.setdefault(node.results[0], _derived(source, node))
            for value, axis in _multiplied(node):
                if use := self.uses.get(value):
                    is_flipped = use.is_transposed is not None and use.is_transposed != axis
                    self.output_axes.setdefault(use.weight, int(is_flipped))

    def is_derivation(self, node: Node) -> bool:
        """True for a view of a use, and for its conversion to another float dtype."""
        is_conversion = isinstance(node.operation, cmd.datatype_conversion)
        is_copy = node.operation.is_view or (is_conversion and node.results[0].dtype.is_float)
        return is_copy and node.operands[0] in self.uses


def _weights(function: Function) -> Iterator[tuple[Value, tuple[str, ...]]]:
    """Yields the stored and the dequantised float tensors that have at least two axes."""
    stored = {v: v for v in function.variables if v.kind is not Kind.BOUND}
    for operation, inputs, outputs in function.nodes:
        if isinstance(operation, cmd.dequantize) and (codes := inputs[0]) in stored and outputs[0]:
            assert codes
            for part in inputs[1:]:
                stored.pop(part, None)  # type: ignore[arg-type]
            # Codes may be stored as a matrix, and the weight of that name is then a reshape away.
            name = codes.name.removesuffix(".codes")
            stored[function.values.get(name, outputs[0]) if name != codes.name else outputs[0]] = (
                codes
            )
    for weight, source in stored.items():
        if weight.dtype.is_float and weight.ndim > 1 and source.variable:
            yield weight, (weight.name, source.name, *source.variable.aliases)


def _derived(source: Use, node: Node) -> Use:
    operation, (x,) = node.operation, node.operands
    if not operation.is_view or operation.is_identity(x.spec):
        return source._replace(producer=node)
    is_transpose = isinstance(operation, Permute) and x.ndim == 2
    if isinstance(operation, Permute) and is_transpose and source.is_transposed is not None:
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

"""Finds the weights of products, convolutions and embeddings, and how those read them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from nnc import cmd
from nnc.commands.convolution import ConvolutionBase
from nnc.compiler.weight_uses import WeightUses
from nnc.core import shapes
from nnc.core.errors import Error
from nnc.ir.control import all_nodes
from nnc.ir.function import Function
from nnc.ir.interpreter import dense_layout
from nnc.ir.nodes import Node, producers_of
from nnc.ir.values import Kind, Value, variable_of

_STORED = (Kind.PARAMETER, Kind.CONSTANT)


class Reader(NamedTuple):
    """A node that reads a weight. The axes are those of the weight, before any views."""

    node: Node
    slot: int
    depth: int
    """The axis that a product sums over, or that holds an embedding's features."""
    channels: tuple[int, ...]
    """The axes along which the result's channels, or an embedding's entries, lie."""

    @property
    def is_lookup(self) -> bool:
        return isinstance(self.node.operation, cmd.index_select)

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.node.operation, ConvolutionBase)


@dataclasses.dataclass
class Weight:
    value: Value
    """A variable, or the result of `decoder`."""
    decoder: Node | None
    """The `dequantize` of a weight that is quantised already."""
    uses: list[Reader]
    gives_logits: bool = False
    """Whether the last product reads it, and it is an embedding or has the sizes of one."""

    @property
    def aliases(self) -> tuple[str, ...]:
        """The further names by which patterns may choose it."""
        stored = self.decoder.operands[0] if self.decoder else self.value
        return variable_of(stored).aliases

    @property
    def main_use(self) -> Reader:
        """The use that decides the format. Products are choosier than lookups."""
        return min(self.uses, key=lambda use: use.is_lookup)


def unused_name(name: str, taken: Container[str]) -> str:
    return unused_name(f"{name}'", taken) if name in taken else name


def find_weights(function: Function) -> list[Weight]:
    """The uses include those in the bodies of branches and loops, as copies of their nodes."""
    found, outermost = WeightUses(function), producers_of(function.nodes)
    weights: dict[Value, Weight] = {}
    last: Weight | None = None
    for node in all_nodes(function.nodes):
        found.follow(node)
        for slot, depth, channel in _weight_slots(node):
            if (operand := node.operands[slot]) not in found.uses:
                continue
            root, views = found.uses[operand].weight, found.views_to(operand)
            decoder = outermost.get(root)
            is_stored = root.kind in _STORED or (decoder is not None and is_decoder(decoder))
            if not (is_stored and root.spec.size):
                continue
            own_depth, own_channel = (_axis_behind(root, views, axis) for axis in (depth, channel))
            own_depth = root.ndim - 1 if own_depth is None else own_depth
            channels = tuple(axis for axis in range(root.ndim) if axis != own_depth)
            if isinstance(node.operation, ConvolutionBase):
                channels = (own_channel or 0,)
            weight = weights.setdefault(root, Weight(root, decoder, []))
            weight.uses.append(Reader(node, slot, own_depth, channels))
            last = last if weight.uses[-1].is_lookup else weight
            break
    if last:
        tables = (w.value for w in weights.values() if any(use.is_lookup for use in w.uses))
        sizes = last.value.shape, last.value.shape[::-1]
        last.gives_logits = any(table.shape in sizes for table in tables)
    # A constant that is only looked up is no embedding, but a table such as one of sines.
    return [
        weight
        for weight in weights.values()
        if weight.value.kind is not Kind.CONSTANT or not weight.main_use.is_lookup
    ]


def is_decoder(node: Node) -> bool:
    """Whether a node dequantises a stored weight."""
    is_stored = all(value.kind in _STORED for value in node.operands)
    return isinstance(node.operation, cmd.dequantize) and is_stored


def summed_axis(command: cmd.gemm, slot: int, rank: int) -> int:
    """The axis over which a matrix product sums its first or second operand."""
    is_last = rank == 1 or (command.transpose_b if slot else not command.transpose_a)
    return rank - 1 if is_last else rank - 2


def _weight_slots(node: Node) -> Iterator[tuple[int, int, int]]:
    """Yields each slot that may hold a weight, with the operand's depth and channel axes."""
    command, operands = node.operation, node.operands
    if isinstance(command, cmd.gemm):
        for slot in (1, 0):
            yield slot, summed_axis(command, slot, operands[slot].ndim), 0
    elif isinstance(command, ConvolutionBase):
        second = 1 if command.params["layout"] == "nchw" else operands[1].ndim - 1
        yield (1, second, 0) if isinstance(command, cmd.convolution) else (1, 0, second)
    elif isinstance(command, cmd.index_select) and not operands[1].dtype.is_float:
        axis, last = shapes.axis_of(command.axis, operands[0].ndim), operands[0].ndim - 1
        yield 0, 0 if axis == last else last, axis


def _axis_behind(root: Value, views: Sequence[Node], axis: int) -> int | None:
    """Returns the axis of `root` that becomes `axis` through the views, which its stride tells."""
    if not views:
        return axis
    layout = dense = dense_layout(root)
    with contextlib.suppress(Error):
        for view, _, _ in views:
            assert view.is_view
            if not (viewed := view.apply(layout, dict.fromkeys(view.size_names, 1))):
                return None
            layout = viewed[0]
        stride = abs(layout.strides[axis])
        return next((a for a, own in enumerate(dense.strides) if own <= stride), None)
    return None

"""Moves `dequantize` into the products, lookups and pools that read its result.

Constant folding leaves quantised weights alone, so they are never kept as floats. A reader that
cannot take codes gets a `dequantize` of its own just before it. Its floats then live only for that
one step, and all such readers can use the same part of the arena.
"""

from __future__ import annotations

from typing import NamedTuple

from nnc import cmd
from nnc.backends.base import Backend
from nnc.commands.framework.base import Forward
from nnc.commands.fusion import (
    QuantizedWeight,
    quantized_embedding,
    quantized_gradient,
    quantized_pool,
    quantized_product,
)
from nnc.commands.quantization import BYTES
from nnc.compiler.passes.constant_folding import constant_values, decodes_weight
from nnc.compiler.passes.dead_code import eliminate_dead_code
from nnc.core.dtypes import DType
from nnc.core.shapes import Spec
from nnc.ir.function import Function
from nnc.ir.interpreter import dense_layout
from nnc.ir.nodes import Node
from nnc.ir.values import Value
from nnc.ir.views import View

Operands = tuple[Value | None, ...]


class _Decoded(NamedTuple):
    """How a value follows from codes: by a `dequantize` node, and then by some views."""

    node: Node
    views: tuple[Node, ...]
    is_weight: bool


def fuse_dequantize(function: Function, backend: Backend) -> Function:
    if not any(isinstance(node.operation, cmd.dequantize) for node in function.nodes):
        return function
    fuser, fuses = _Fuser(constant_values(function), backend), backend.supports(quantized_product)
    for node in function.body:
        fuser.add(node, fuses)
    return eliminate_dead_code(function.with_nodes([*fuser.nodes, *function.updates]))


def has_plain_codes(node: Node) -> bool:
    """Whether a `quantize` or `dequantize` is between float32 and bytes with a zero point."""
    (x, scale, offset), (y,) = node.inputs, node.results
    assert x
    assert scale
    codes, numbers = (x, y) if isinstance(node.operation, cmd.dequantize) else (y, x)
    return (
        codes.dtype in BYTES
        and numbers.dtype is DType.FLOAT32
        and scale.dtype is not DType.FLOAT64
        and node.operation.forward.params["bits"] == 8  # type: ignore[union-attr]
        and not (offset and offset.dtype.is_float)
    )


def codes_whole_tensor(node: Node) -> bool:
    """Whether a node has plain codes, with one scale and one zero point for all of them."""
    sizes = (size for entry in node.operands[1:] for size in entry.shape)
    return has_plain_codes(node) and all(size == 1 for size in sizes)


class _Fuser:
    def __init__(self, constants: set[Value], backend: Backend) -> None:
        # A backend without pools of codes has no integer kernels, and takes only weights as codes.
        self._takes_codes = backend.supports(quantized_pool)
        self.nodes: list[Node] = []
        self._constants = constants
        self._decoded: dict[Value | None, _Decoded] = {}
        self._conversions_and_pools: dict[Value | None, Node] = {}

    def add(self, node: Node, fuses: bool) -> None:
        operation, inputs, outputs = node
        if isinstance(operation, cmd.dequantize):
            is_weight = decodes_weight(node) and self._constants.issuperset(node.operands)
            self._decoded[outputs[0]] = _Decoded(node, (), is_weight)
        elif isinstance(operation, cmd.datatype_conversion | cmd.max_pool) and (
            pool := self._takes_codes and self._pool_of_bytes(node)
        ):
            node = pool
        elif operation.is_view and (source := self._decoded.get(inputs[0])):
            self._decoded[outputs[0]] = source._replace(views=(*source.views, node))
        elif not self._decoded.keys().isdisjoint(inputs):
            operation, inputs, outputs = (fuses and self._fused(node)) or node
            node = Node(operation, tuple(map(self._decoded_afresh, inputs)), outputs)
        self.nodes.append(node)

    def _decoded_afresh(self, value: Value | None) -> Value | None:
        if not (source := self._decoded.get(value)) or not source.is_weight:
            return value
        chain = (source.node, *source.views)
        copies = {v: Value(v.name, v.spec) for node in chain for v in node.results}
        self.nodes += [node.renamed(copies) for node in chain]
        return self.nodes[-1].outputs[0]

    def _fused(self, node: Node) -> Node | None:
        operation, inputs, outputs = node
        if operation.is_view or operation.names_sizes:
            return None
        forward = operation.forward
        if isinstance(forward, cmd.gemm | cmd.convolution):
            return (self._gradient if operation.is_backward else self._product)(forward, node)
        if isinstance(operation, cmd.index_select):
            table, indices = node.operands
            takes_rows = table.ndim == 2 and operation.axis in (0, -2)
            if takes_rows and not indices.dtype.is_float and (weight := self._weight(table)):
                return Node(quantized_embedding(weight[0]), (indices, *weight[1]), outputs)
        elif self._takes_codes and _is_pool(node) and (source := self._whole_tensor(inputs[0])):
            return Node(quantized_pool(forward), (*source, None, None), outputs)
        return None

    def _pool_of_bytes(self, node: Node) -> Node | None:
        """Finds a `max_pool` of bytes that are converted to floats only for it."""
        producer = self._conversions_and_pools.get(node.inputs[0])
        self._conversions_and_pools[node.outputs[0]] = node
        first = producer and self._conversions_and_pools.get(producer.inputs[0])
        if not (producer and first and isinstance(producer.operation, cmd.max_pool)):
            return None
        x, dtype = first.operands[0], node.results[0].dtype
        if dtype not in BYTES or x.dtype is not dtype:
            return None
        return Node(quantized_pool(producer.operation, dtype), (x, *[None] * 4), node.outputs)

    def _product(self, product: Forward, node: Node) -> Node | None:
        x, w, bias = node.inputs
        source = self._source(x) if self._takes_codes else None
        weight = self._weight(w)
        if not weight and source and (other := self._source(w)):
            weight = QuantizedWeight(other[0], None), other[1]
        if not weight:
            return None
        decoder, operands = source or (None, (x, None, None))
        command = quantized_product(product, weight[0], decoder)
        inputs = (*operands, *weight[1], bias)
        return Node(command, (*inputs, *[None] * (len(command.reads) - len(inputs))), node.outputs)

    def _gradient(self, product: Forward, node: Node) -> Node | None:
        (dy, _, w, *_), (dx, dw, dbias) = node.inputs, node.outputs
        if dw or not dx or not (weight := self._weight(w)):
            return None
        return Node(quantized_gradient(product, weight[0]), (dy, *weight[1]), (dx, dbias))

    def _weight(self, value: Value | None) -> tuple[QuantizedWeight, Operands] | None:
        """Describes a float32 value that is a view of a quantised weight."""
        source = self._decoded.get(value)
        if not (value and source and source.is_weight and value.dtype is DType.FLOAT32):
            return None
        decoder, inputs, _ = source.node
        assert isinstance(decoder, cmd.dequantize)
        if source.node.operands[0].dtype not in BYTES or decoder.names_sizes:
            return None
        layout, start = dense_layout(source.node.results[0]), 0
        for view, _, _ in source.views:
            assert isinstance(view, View)
            if view.names_sizes or not (viewed := view.apply(layout, {})):
                return None
            layout, start = viewed[0], start + viewed[1]
        return QuantizedWeight(decoder, (layout, start)), inputs

    def _source(self, value: Value | None) -> tuple[cmd.dequantize, Operands] | None:
        """Describes a value that comes from plain codes, which integer sums can take."""
        if operands := self._whole_tensor(value):
            return cmd.dequantize(dtype="float32"), operands
        source = self._decoded.get(value)
        if not source or source.views or not has_plain_codes(source.node):
            return None
        assert isinstance(source.node.operation, cmd.dequantize)
        return source.node.operation, source.node.inputs

    def _whole_tensor(self, value: Value | None) -> Operands | None:
        """Returns the codes of `value`, with their one scale and zero point, if it has such."""
        source = self._decoded.get(value)
        if not (value and source and codes_whole_tensor(source.node)):
            return None
        codes, *entries = source.node.inputs
        if any(entry and entry.ndim > value.ndim for entry in entries):
            return None
        for view in source.views:
            assert codes
            (result,) = view.results
            viewed = Value(f"{result.name} as codes", Spec(result.shape, codes.dtype))
            self.nodes.append(Node(view.operation, (codes,), (viewed,)))
            codes = viewed
        return codes, *entries


def _is_pool(node: Node) -> bool:
    """Whether a node pools an image, or takes the mean of each of its channels."""
    if isinstance(node.operation, cmd.reduce_mean):
        rank = node.operands[0].ndim
        return rank in (4, 5) and node.operation.axes(rank) == tuple(range(2, rank))
    return isinstance(node.operation, cmd.max_pool | cmd.average_pool)

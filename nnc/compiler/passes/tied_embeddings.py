"""Has the lookup in a tied embedding read the output layer's packed weight.

Language models often use one matrix both as the table of their embedding and, transposed, as their
output layer. It is their largest weight, and would otherwise be in memory both plain and packed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nnc import cmd
from nnc.commands.fusion import fused, tied_embedding
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value
from nnc.ir.views import Permute


def share_tied_embeddings(function: Function) -> Function:
    tables = set(_transposed_weights(function.nodes))

    def shared(node: Node) -> Node:
        operation, inputs, outputs = node
        if (
            isinstance(operation, cmd.index_select)
            and inputs[0] in tables
            and operation.axis in (0, -2)
            and not node.operands[1].dtype.is_float
        ):
            return Node(tied_embedding(), inputs, outputs)
        return node

    return function.with_nodes(map(shared, function.nodes))


def _transposed_weights(nodes: Sequence[Node]) -> Iterator[Value]:
    """Yields the stored matrices whose rows are the columns of a product's right operand."""
    transposes: dict[Value | None, Value | None] = {}
    for operation, inputs, outputs in nodes:
        if isinstance(operation, Permute) and tuple(operation.axes) in ((1, 0), (-1, -2)):
            transposes[outputs[0]] = inputs[0]
        product = operation.product if isinstance(operation, fused) else operation
        if isinstance(product, cmd.gemm):
            weight = inputs[1] if product.transpose_b else transposes.get(inputs[1])
            if weight and weight.ndim == 2 and weight.kind in (Kind.PARAMETER, Kind.CONSTANT):
                yield weight

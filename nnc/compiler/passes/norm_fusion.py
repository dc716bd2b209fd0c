"""Fuses norms with their neighbours.

A block of a transformer ends with a GEMM, its bias, a residual and a norm. The norm can add those
two as it reads a row, and need store the sum only if another node reads it. In a convolutional
network that trains, the pass which normalises can also add the residual and apply the activation.
"""

from __future__ import annotations

from nnc import cmd
from nnc.commands.framework.base import Forward
from nnc.commands.fusion import fused, fused_batch_norm, fused_norm
from nnc.commands.normalization import NormOverAxes
from nnc.compiler.passes.epilogue_fusion import is_activation, is_plain_sum
from nnc.compiler.passes.rewriting import Rewriter, use_counts
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Value


def fuse_norms(function: Function) -> Function:
    uses = use_counts(function)
    nodes: list[Node] = []
    positions: dict[Value | None, int] = {}
    for node in function.nodes:
        position = len(nodes)
        if _is_row_norm(node) and (total := node.inputs[0]) in positions:
            product, affine = nodes[positions[total]], (*node.inputs[1:], None)[:2]
            # The fused node runs in the product's place, where the norm's operands must exist.
            is_ready = all(positions.get(value, -1) < positions[total] for value in affine)
            if is_ready and _is_sum_of_product(product):
                position = positions[total]
                outputs = node.outputs[0], total if uses[total] > 1 else None
                assert isinstance(product.operation, fused)
                assert isinstance(node.operation, Forward)
                command = fused_norm(product.operation, node.operation)
                nodes[position] = Node(command, (*product.inputs, *affine), outputs)
        if position == len(nodes):
            nodes.append(node)
        positions.update(dict.fromkeys(node.results, position))
    return function.with_nodes(nodes)


def fuse_batch_norms(function: Function) -> Function:
    rewriter, read = Rewriter(function), set[Value]()
    for node in function.nodes:
        # As for products, the latest producer is tried first, since it moves the least.
        for value in sorted(node.operands, key=rewriter.position, reverse=True):
            norm = rewriter.sole_producer(value)
            # The norm moves to the place of `node`, so nothing may have read its statistics yet.
            if (
                norm
                and read.isdisjoint(norm.results)
                and (combined := _extended(norm, value, node))
            ):
                rewriter.append(combined, replacing=norm)
                break
        else:
            rewriter.append(node)
        read.update(node.operands)
    return rewriter.result()


def _extended(producer: Node, value: Value, node: Node) -> Node | None:
    """Merges `node` into the batch norm that gives its `value`."""
    norm, inputs, follower = producer.operation, [*producer.inputs, None][:6], node.operation
    if isinstance(norm, fused_batch_norm) and norm.activation is None:
        norm = norm.norm
    if not (isinstance(norm, cmd.batch_norm) and norm.training and value is producer.outputs[0]):
        return None
    outputs = node.outputs[0], *producer.outputs[1:]
    if isinstance(follower, Forward) and is_activation(follower):
        return Node(fused_batch_norm(norm, follower), tuple(inputs), outputs)
    if is_plain_sum(node, value) and not inputs[5]:
        return Node(
            fused_batch_norm(norm), (*inputs[:5], node.inputs[node.inputs[0] is value]), outputs
        )
    return None


def _is_row_norm(node: Node) -> bool:
    if not isinstance(node.operation, NormOverAxes):
        return False
    rank = node.operands[0].ndim
    return node.operation.axes(rank) == (rank - 1,)


def _is_sum_of_product(node: Node) -> bool:
    operation = node.operation
    return (
        isinstance(operation, fused)
        and isinstance(operation.product, cmd.gemm)
        and operation.activation is None
        and any(node.inputs[2:])
    )

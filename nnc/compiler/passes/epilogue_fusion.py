"""Epilogue fusion: moves additions and an activation into the convolution or gemm before them.

The kernel then applies them to each tile of its result, which saves their passes over memory.
"""

from __future__ import annotations

from nnc import cmd
from nnc.commands.convolution import ConvolutionBase
from nnc.commands.elementwise import Unary
from nnc.commands.framework.base import Forward
from nnc.commands.framework.operation import Operation
from nnc.commands.fusion import fused
from nnc.compiler.passes.rewriting import Rewriter
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Value


def fuse_epilogues(function: Function) -> Function:
    rewriter = Rewriter(function)
    for node in function.nodes:
        # The fused node runs in the place of `node`, which keeps the producer's inputs alive for
        # longer. The latest producer is tried first, since it moves the least.
        for value in sorted(node.inputs, key=rewriter.position, reverse=True):
            product = rewriter.sole_producer(value)
            if product and (combined := _fused(product, node)):
                rewriter.append(combined, replacing=product)
                break
        else:
            rewriter.append(node)
    return rewriter.result()


def is_activation(operation: Operation) -> bool:
    """Whether an epilogue can apply this. A text parameter only selects a formula."""
    if isinstance(operation, cmd.clamp | cmd.leaky_relu | cmd.hard_sigmoid | cmd.elu):
        return not operation.names_sizes
    return isinstance(operation, Unary) and all(
        isinstance(value, str) for value in operation.params.values()
    )


def is_plain_sum(node: Node, term: Value) -> bool:
    """Whether a node adds something to `term`, without factors and without broadcasting `term`."""
    add = node.operation
    return (
        isinstance(add, cmd.add)
        and add.alpha == add.beta == 1
        and node.results[0].spec == term.spec
    )


def _fused(product: Node, node: Node) -> Node | None:
    first, follower, inputs = product.operation, node.operation, [*product.inputs, None, None][:5]
    widens = isinstance(first, fused) and first.widens
    if isinstance(first, fused) and first.activation is None:
        first = first.product
    if not isinstance(first, ConvolutionBase | cmd.gemm) or not isinstance(follower, Forward):
        return None
    if is_activation(follower):
        return Node(fused(first, follower, widens), tuple(inputs), node.outputs)
    result = product.results[0]
    if is_plain_sum(node, result) and inputs[2:].count(None) > 1:
        inputs[inputs.index(None, 3)] = node.inputs[node.inputs[0] is result]
        return Node(fused(first, None, widens), tuple(inputs), node.outputs)
    return None

"""Fuses what follows a product into it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from nnc import cmd
from nnc.commands.base import Forward
from nnc.commands.convolution import Filtering
from nnc.commands.elementwise import Unary
from nnc.commands.fusion import fused
from nnc.graph.passes.rewriting import Rewrite
from nnc.graph.symbols import Node, Symbol


def fuse(nodes: Sequence[Node], outputs: Iterable[Symbol]) -> list[Node]:
    """Move additions and activations into the convolution or matrix product before them."""
    rewrite = Rewrite(nodes, outputs)
    for node in nodes:
        # The latest producer first: moving an earlier one would keep its input alive for longer.
        for symbol in sorted(node.inputs, key=rewrite.position, reverse=True):
            product = rewrite.sole_producer(symbol)
            if product and (combined := _fused(product, node)):
                rewrite.append(combined, absorbed=product)
                break
        else:
            rewrite.append(node)
    return rewrite.result()


def _fused(product: Node, node: Node) -> Node | None:
    first, follower, inputs = product.operation, node.operation, [*product.inputs, None, None][:5]
    if isinstance(first, fused) and first.activation is None:
        first = first.product
    if not isinstance(first, Filtering | cmd.gemm) or not isinstance(follower, Forward):
        return None
    # An epilogue takes no scalars, but text only chooses among formulas.
    if isinstance(follower, Unary) and all(isinstance(v, str) for v in follower.params.values()):
        return Node(fused(first, follower), tuple(inputs), node.outputs)
    is_sum = isinstance(follower, cmd.add) and follower.alpha == follower.beta == 1
    result, total = product.outputs[0], node.outputs[0]
    if is_sum and result and total and result.spec == total.spec and inputs[2:].count(None) > 1:
        inputs[inputs.index(None, 3)] = node.inputs[node.inputs[0] is result]
        return Node(fused(first), tuple(inputs), node.outputs)
    return None

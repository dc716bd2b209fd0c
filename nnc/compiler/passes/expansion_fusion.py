"""Merges a depthwise convolution with the 1×1 convolution that expands its input.

The expanded image, which is the largest in an inverted residual block, then stays in the cache.
"""

from __future__ import annotations

from nnc import cmd
from nnc.commands.fusion import expanded_depthwise, fused
from nnc.commands.geometry import windows
from nnc.compiler.passes.rewriting import Rewriter
from nnc.core.dtypes import DType
from nnc.ir.function import Function
from nnc.ir.nodes import Node


def fuse_expansions(function: Function) -> Function:
    rewriter = Rewriter(function)
    for node in function.nodes:
        second = _convolution(node)
        producer = rewriter.sole_producer(node.inputs[0]) if second else None
        first = producer and _convolution(producer)
        if producer and first and second and _is_pair(first, producer, second, node):
            inputs = (*producer.inputs[:3], *node.inputs[1:3])
            merged = Node(expanded_depthwise(first, second), inputs, node.outputs)
            rewriter.append(merged, replacing=producer)
        else:
            rewriter.append(node)
    return rewriter.result()


def _convolution(node: Node) -> fused | None:
    """Returns a node's command, if that is a float32 convolution that adds only a bias."""
    command = node.operation
    if isinstance(command, cmd.convolution):
        command = fused(command)
    if not (isinstance(command, fused) and isinstance(command.product, cmd.convolution)):
        return None
    is_plain = not any(node.inputs[3:]) and all(x.dtype is DType.FLOAT32 for x in node.operands)
    return command if is_plain else None


def _is_pair(first: fused, producer: Node, second: fused, node: Node) -> bool:
    expansion, depthwise = first.product, second.product
    assert isinstance(expansion, cmd.convolution)
    assert isinstance(depthwise, cmd.convolution)
    (x, w), filters = producer.operands[:2], node.operands[1]
    outputs, _, kernel = windows.split(expansion.layout, w.shape)
    is_pointwise = set(kernel) == {1} and all(
        (slide.stride, slide.before, slide.after) == (1, 0, 0)
        for slide in expansion.slides((1,) * x.ndim, w.shape)
    )
    return (
        is_pointwise
        and expansion.groups == 1
        and expansion.layout == depthwise.layout
        and depthwise.groups == outputs == filters.shape[0]
    )

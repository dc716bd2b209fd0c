"""Folds an inference batch norm into the weights and bias of the convolution or gemm before it.

The pass only adds the nodes that compute the new weights. Constant folding then takes those out of
the runs, and they are evaluated again whenever a parameter changes.
"""

from __future__ import annotations

import functools

from nnc import cmd
from nnc.compiler.passes.constant_folding import constant_values
from nnc.compiler.passes.rewriting import Rewriter
from nnc.core import shapes
from nnc.core.creation import full
from nnc.core.shapes import Shape, Spec
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value
from nnc.ir.variables import Variable
from nnc.ir.views import Reshape


def fold_batch_norm(function: Function) -> Function:
    rewriter, fixed = Rewriter(function), constant_values(function)
    for node in function.nodes:
        is_norm = isinstance(node.operation, cmd.batch_norm)
        product = rewriter.sole_producer(node.inputs[0]) if is_norm else None
        if product and (folded := _folded(product, node, fixed)):
            rewriter.append(*folded, replacing=product)
            fixed.update(folded[-1].operands[1:])
        else:
            rewriter.append(node)
    return rewriter.result()


def _folded(product: Node, node: Node, fixed: set[Value]) -> list[Node]:
    norm, (y, *statistics) = node.operation, node.outputs
    assert isinstance(norm, cmd.batch_norm)
    assert y
    axes = _channel_axes(product, y)
    # 16-bit data is left alone, since folding would round its weights a second time.
    if (
        not axes
        or axes[0] != norm.axis % y.ndim
        or norm.training
        or any(statistics)
        or y.dtype.itemsize < 4
    ):
        return []
    (x, w, bias), (_, scale, shift, mean, var) = product.inputs, node.inputs
    assert w
    channels = (w.shape[axes[1]],)
    if not fixed.issuperset(filter(None, (w, bias, scale, shift, mean, var))) or (
        bias and bias.shape != channels
    ):
        return []
    spec, norm = Spec(channels, y.dtype), norm.replace(axis=0)
    spread = tuple(size if axis == axes[1] else 1 for axis, size in enumerate(w.shape))

    def filled(value: int) -> Value:
        return Value(f"{y.name} {value}s", spec, Kind.CONSTANT, _filled(spec, value))

    def made(what: str, shape: Shape) -> Value:
        return Value(f"{y.name} {what}", Spec(shape, y.dtype))

    zero, factor, factors = filled(0), made("factor", channels), made("factors", spread)
    new_w, new_bias = made("weights", w.shape), made("bias", channels)
    # The norm itself computes the factor and the bias. Planning a norm is slow, but these two
    # calls are the same for all layers of this width, and so are planned once.
    return [
        Node(norm, (filled(1), scale, zero, zero, var), (factor, None, None)),
        Node(norm, (bias or zero, scale, shift, mean, var), (new_bias, None, None)),
        Node(Reshape(spread), (factor,), (factors,)),
        Node(cmd.mul(), (w, factors), (new_w,)),
        Node(product.operation, (x, new_w, new_bias), (y,)),
    ]


@functools.lru_cache(maxsize=256)
def _filled(spec: Spec, value: int) -> Variable:
    """Plans share what they fold from the same variables, so all of them get the same one here."""
    return Variable(full(shapes.concrete(spec.shape), value, spec.dtype).read_only())


def _channel_axes(product: Node, y: Value) -> tuple[int, int] | None:
    """The channel axis of a product's result, and the matching axis of its weights."""
    command, last = product.operation, y.ndim - 1
    if isinstance(command, cmd.convolution):
        return 1 if command.layout == "nchw" else last, 0
    if isinstance(command, cmd.convolution_transpose) and command.groups == 1:
        return (1, 1) if command.layout == "nchw" else (last, last)
    if isinstance(command, cmd.gemm) and (w := product.inputs[1]) and w.ndim == 2:
        return last, 0 if command.transpose_b else 1
    return None

"""Folds an inference batch norm into the weights and bias of the convolution or gemm before it.

A frozen norm is exported as a product and a sum with one number for each channel. After a
convolution, those are folded too.

The pass only adds the nodes that compute the new weights. Constant folding then takes those out of
the runs, and they are evaluated again whenever a parameter changes.
"""

from __future__ import annotations

import functools

from nnc import cmd
from nnc.commands.convolution import ConvolutionBase
from nnc.commands.framework.base import Command
from nnc.compiler.passes.constant_folding import constant_values
from nnc.compiler.passes.rewriting import Rewriter
from nnc.core import shapes
from nnc.core.creation import full
from nnc.core.shapes import Shape, Spec
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value
from nnc.ir.variables import Variable
from nnc.ir.views import Reshape, View


def fold_batch_norm(function: Function) -> Function:
    rewriter, fixed = Rewriter(function), constant_values(function)
    for node in function.nodes:
        product, folded = None, []
        if isinstance(node.operation, cmd.batch_norm):
            product = rewriter.sole_producer(node.inputs[0])
            folded = _folded(product, node, fixed) if product else []
        elif node.operation in (cmd.mul(), cmd.add()) and not fixed.isdisjoint(node.operands):
            x, numbers = sorted(node.operands, key=fixed.__contains__)
            product = rewriter.sole_producer(x)
            folded = _folded_step(product, node, numbers, fixed) if product else []
        if folded:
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


def _folded_step(product: Node, node: Node, numbers: Value, fixed: set[Value]) -> list[Node]:
    """Folds a product or a sum with `numbers`."""
    (y,), axes = node.results, _channel_axes(product, node.results[0])
    if not (axes and isinstance(product.operation, ConvolutionBase)) or y.dtype.itemsize < 4:
        return []
    x, w, bias = product.inputs
    assert w

    def spread(along: int) -> Shape:
        return tuple(w.shape[axes[1]] if axis == along else 1 for axis in range(w.ndim))

    is_per_channel = (1,) * (w.ndim - numbers.ndim) + numbers.shape == spread(axes[0])
    if not (is_per_channel and fixed.issuperset(product.operands[1:])):
        return []
    nodes = []

    def computed(what: str, operation: Command | View, shape: Shape, *inputs: Value) -> Value:
        result = Value(f"{y.name} {what}", Spec(shape, y.dtype))
        nodes.append(Node(operation, inputs, (result,)))
        return result

    channels, weights = (w.shape[axes[1]],), w
    vector = computed("vector", Reshape(channels), channels, numbers)
    if node.operation == cmd.mul():
        factors = computed("factors", Reshape(spread(axes[1])), spread(axes[1]), numbers)
        weights = computed("weights", cmd.mul(), w.shape, w, factors)
    if bias:
        bias = computed("bias", node.operation, channels, bias, vector)
    elif node.operation == cmd.add():
        bias = vector
    return [*nodes, Node(product.operation, (x, weights, bias), (y,))]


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

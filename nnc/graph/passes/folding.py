"""Moves what depends on parameters alone out of the runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from nnc import cmd
from nnc.commands.communication import Collective
from nnc.core import shapes
from nnc.core.creation import full
from nnc.core.shapes import Shape, Spec
from nnc.graph.passes.rewriting import Rewrite
from nnc.graph.passes.selection import prune
from nnc.graph.store import Variable
from nnc.graph.symbols import Kind, Node, Symbol
from nnc.graph.views import Reshape, View


def fixed_symbols(nodes: Iterable[Node]) -> set[Symbol]:
    """The symbols that `nodes` use whose values follow from parameters and constants alone."""
    fixed: set[Symbol] = set()
    for node in nodes:
        inputs, outputs = (list(filter(None, symbols)) for symbols in node[1:])
        fixed.update(symbol for symbol in inputs if symbol.kind in (Kind.PARAMETER, Kind.CONSTANT))
        sized = all(isinstance(size, int) for symbol in outputs for size in symbol.shape)
        if inputs and fixed.issuperset(inputs) and sized and not _varies(node):
            fixed.update(outputs)
    return fixed


def _varies(node: Node) -> bool:
    """Whether the same inputs can give different results."""
    operation = node.operation if isinstance(node.operation, View) else node.operation.forward
    if isinstance(operation, View) or operation.names_sizes:
        return operation.names_sizes
    if isinstance(operation, Collective):  # other ranks have a part in it
        return True
    return node.operation is operation and operation.is_random


def fold_constants(
    nodes: Sequence[Node], outputs: Iterable[Symbol]
) -> tuple[list[Node], list[Node]]:
    """The nodes to evaluate ahead of all runs, and those that remain. Views are in both."""
    fixed = fixed_symbols(nodes)
    ahead = [node for node in nodes if not fixed.isdisjoint(node.outputs)]
    rest = [n for n in nodes if isinstance(n.operation, View) or fixed.isdisjoint(n.outputs)]
    return ahead, prune(rest, outputs)


def fold_batch_norm(nodes: Sequence[Node], outputs: Iterable[Symbol]) -> list[Node]:
    """Normalise the weights and bias of a product instead of its result."""
    rewrite, fixed = Rewrite(nodes, outputs), fixed_symbols(nodes)
    for node in nodes:
        product = isinstance(node.operation, cmd.batch_norm) and rewrite.sole_producer(
            node.inputs[0]
        )
        if product and (folded := _folded(product, node, fixed)):
            rewrite.append(*folded, absorbed=product)
            fixed.update(filter(None, folded[-1].inputs[1:]))
        else:
            rewrite.append(node)
    return rewrite.result()


def _folded(product: Node, node: Node, fixed: set[Symbol]) -> list[Node]:
    norm, (y, *statistics) = node.operation, node.outputs
    assert isinstance(norm, cmd.batch_norm)
    assert y
    axes = _channel_axes(product, y)
    # 16-bit weights would be rounded a second time.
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

    def filled(value: int) -> Symbol:
        tensor = full(shapes.concrete(channels), value, y.dtype).read_only()
        return Symbol(y.graph, f"{y.name} {value}s", spec, Kind.CONSTANT, Variable(tensor))

    def made(what: str, shape: Shape) -> Symbol:
        return Symbol(y.graph, f"{y.name} {what}", Spec(shape, y.dtype))

    zero, factor, factors = filled(0), made("factor", channels), made("factors", spread)
    new_w, new_bias = made("weights", w.shape), made("bias", channels)
    # A norm takes long to plan. These two are planned once for all layers of this width.
    return [
        Node(norm, (filled(1), scale, zero, zero, var), (factor, None, None)),
        Node(norm, (bias or zero, scale, shift, mean, var), (new_bias, None, None)),
        Node(Reshape(spread), (factor,), (factors,)),
        Node(cmd.mul(), (w, factors), (new_w,)),
        Node(product.operation, (x, new_w, new_bias), (y,)),
    ]


def _channel_axes(product: Node, y: Symbol) -> tuple[int, int] | None:
    """The channel axis of a product's result, and the matching axis of its weights."""
    command, last = product.operation, y.ndim - 1
    if isinstance(command, cmd.convolution):
        return 1 if command.layout == "nchw" else last, 0
    if isinstance(command, cmd.convolution_transpose) and command.groups == 1:
        return (1, 1) if command.layout == "nchw" else (last, last)
    if isinstance(command, cmd.gemm) and (w := product.inputs[1]) and w.ndim == 2:
        return last, 0 if command.transpose_b else 1
    return None

"""Graph-to-graph passes. Each takes nodes in order and returns new ones, in linear time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from nnc import cmd
from nnc.commands.base import Forward
from nnc.commands.communication import Collective
from nnc.commands.convolution import Filtering
from nnc.commands.elementwise import Unary
from nnc.commands.fusion import fused
from nnc.core import shapes
from nnc.core.creation import zeros
from nnc.core.shapes import Spec
from nnc.graph.store import Variable
from nnc.graph.symbols import Kind, Node, Symbol
from nnc.graph.views import View


def prune(nodes: Sequence[Node], outputs: Iterable[Symbol]) -> list[Node]:
    """Only the nodes that `outputs` depend on, without optional results that nothing reads."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.isdisjoint(node.outputs):
            continue
        needed.update(filter(None, node.inputs))
        kept.append(
            node if needed.issuperset(filter(None, node.outputs)) else _narrowed(node, needed)
        )
    return kept[::-1]


def _narrowed(node: Node, needed: Collection[Symbol]) -> Node:
    slots = node.call().output_slots
    outputs = (
        None if slot.optional and symbol not in needed else symbol
        for slot, symbol in zip(slots, node.outputs, strict=True)
    )
    return node._replace(outputs=tuple(outputs))


def in_mode(nodes: Iterable[Node], training: bool) -> list[Node]:
    """Settles `training=None`, in both directions."""

    def settled(node: Node) -> Node:
        command = node.operation
        if isinstance(command, View):
            return node
        forward = command.forward.in_mode(training)
        return node._replace(operation=forward.backward if command.is_backward else forward)

    return list(map(settled, nodes))


def bypass_identities(nodes: Iterable[Node]) -> tuple[list[Node], dict[Symbol, Symbol]]:
    """Without the nodes that change nothing, and with the symbol that replaces each result."""
    kept: list[Node] = []
    replacements: dict[Symbol, Symbol] = {}
    for node in nodes:
        operation, inputs, (result, *others) = renamed = node.renamed(replacements)
        source = inputs[0] if inputs else None
        if isinstance(operation, View):
            changes_nothing = source and operation.keeps_all(source.spec)
        else:
            changes_nothing = isinstance(operation, cmd.dropout) and not operation.training
        if source and result and changes_nothing and not any(others):
            replacements[result] = source
        else:
            kept.append(renamed)
    return kept, replacements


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


class _Rewrite:
    """Builds a node list in which a node may absorb the one that made its input."""

    def __init__(self, nodes: Sequence[Node], outputs: Iterable[Symbol]) -> None:
        self._uses = Counter(symbol for node in nodes for symbol in node.inputs)
        self._uses.update(outputs)
        self._nodes: list[Node | None] = []
        self._positions: dict[Symbol | None, int] = {}

    def position(self, symbol: Symbol | None) -> int:
        return self._positions.get(symbol, -1)

    def sole_producer(self, symbol: Symbol | None) -> Node | None:
        """The node that makes `symbol`, if just one input reads that."""
        single = self._uses[symbol] == 1 and symbol in self._positions
        return self._nodes[self._positions[symbol]] if single else None

    def append(self, *nodes: Node, absorbed: Node | None = None) -> None:
        if absorbed:
            self._nodes[self._positions[absorbed.outputs[0]]] = None
        for node in nodes:
            self._positions.update(dict.fromkeys(filter(None, node.outputs), len(self._nodes)))
            self._nodes.append(node)

    def result(self) -> list[Node]:
        return list(filter(None, self._nodes))


def fold_batch_norm(nodes: Sequence[Node], outputs: Iterable[Symbol]) -> list[Node]:
    """Normalise the weights and bias of a product instead of its result."""
    rewrite, fixed = _Rewrite(nodes, outputs), fixed_symbols(nodes)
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
    spec, nothing = Spec(channels, y.dtype), Variable(zeros(shapes.concrete(channels), y.dtype))
    zero = Symbol(y.graph, f"{y.name} zeros", spec, Kind.CONSTANT, nothing)
    new_w, new_bias = (
        Symbol(y.graph, f"{y.name} weights", w.spec),
        Symbol(y.graph, f"{y.name} bias", spec),
    )
    return [
        Node(norm.replace(axis=axes[1]), (w, scale, None, zero, var), (new_w, None, None)),
        Node(norm.replace(axis=0), (bias or zero, scale, shift, mean, var), (new_bias, None, None)),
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


def fuse(nodes: Sequence[Node], outputs: Iterable[Symbol]) -> list[Node]:
    """Move additions and activations into the convolution or matrix product before them."""
    rewrite = _Rewrite(nodes, outputs)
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

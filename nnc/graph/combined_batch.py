"""A pass that makes each rank's loss that of all ranks' samples together.

Wherever a sum or mean takes the batch away, the ranks pool their results. So sums, means, masked
means and penalties on weights each get the weight that they would have in one process.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from nnc import cmd
from nnc.commands.communication import Collective
from nnc.commands.losses import ClassLoss, Loss
from nnc.commands.replication import pooled
from nnc.core import dims
from nnc.core.dims import Dim, Size
from nnc.core.dtypes import DType
from nnc.core.shapes import Spec
from nnc.graph.passes import prune
from nnc.graph.symbols import Kind, Node, Symbol


class Batch:
    """The dimension named "batch" of what a loss reads, or else their common first one."""

    def __init__(self, nodes: Sequence[Node], loss: Symbol, named: Mapping[str, Dim]) -> None:
        read = (s for node in prune(nodes, [loss]) for s in node.inputs if s)
        inputs = [s for s in read if s.kind is Kind.INPUT and s.ndim]
        self._named = named
        self.size: Size | None = None
        """None if the inputs do not tell."""
        if any("batch" in symbol.shape for symbol in inputs):
            self.size = named["batch"]
        elif len({symbol.shape[0] for symbol in inputs}) == 1:
            self.size = inputs[0].shape[0]
        self.input = next((s for s in inputs if self.size in (*s.shape, None)), None)
        """The one whose samples are counted."""
        self.axis = self.input.shape.index(self.size) if self.input and self.size else 0

    def is_in(self, size: Size) -> bool:
        """Whether a named batch has a part in `size`."""
        return dims.evaluate(size, {**self._named, str(self.size): 1}) != size

    def is_reduced(self, x: Symbol, axes: Sequence[int]) -> bool:
        if isinstance(self.size, Dim):
            holders = {axis for axis, size in enumerate(x.shape) if self.is_in(size)}
            return bool(holders) and holders.issubset(axes)
        return 0 in axes and (len(axes) == x.ndim or x.shape[0] == self.size)


def combine(
    nodes: Sequence[Node], loss: Symbol, batch: Batch, made: Callable[[str, Spec], Symbol]
) -> list[Node]:
    """`loss` has one element. `made` gives new symbols."""
    needed = {s for node in prune(nodes, [loss]) for s in node.outputs}
    # What a graph exchanges by itself is left to it.
    terms = (s for n in nodes if isinstance(n.operation, Collective) for s in n.inputs if s)
    needed -= {s for node in prune(nodes, terms) for s in node.outputs}
    own: set[Symbol | None] = set()  # what differs from rank to rank
    combined = []
    for node in nodes:
        own.update(s for s in node.inputs if s and s.kind in (Kind.INPUT, Kind.BOUND))
        own.update(s for s in node.outputs if s and any(map(batch.is_in, s.shape)))
        if own.isdisjoint((*node.inputs, *node.outputs)) or isinstance(
            node.operation, cmd.comm_allreduce
        ):
            combined.append(node)
            continue
        result = node.outputs[0]
        pooling = _pooling(node, batch) if result in needed else None
        if not pooling and loss in node.outputs:
            # No sum or mean has taken the batch away, so the ranks' losses are averaged.
            result, pooling = loss, (pooled(averages=True), batch.input)
        own.update(filter(None, node.outputs))
        if not (result and pooling):
            combined.append(node)
            continue
        own.remove(result)
        local, share = made("local", result.spec), made("share", Spec((), DType.FLOAT64))
        combined.append(node.renamed({result: local}))
        combined.append(Node(pooling[0], (local, pooling[1]), (result, share)))
    return combined


def _pooling(node: Node, batch: Batch) -> tuple[pooled, Symbol | None] | None:
    """For a sum or mean over the batch, how to pool it, and what holds a mean's terms."""
    command = node.operation
    if not isinstance(command, Loss | cmd.reduce_sum | cmd.reduce_mean):
        return None
    x, labels = node.inputs[0], node.inputs[-1]
    assert x
    assert labels
    if isinstance(command, Loss):
        rank = 1 if isinstance(command, ClassLoss) else x.ndim
        axes, averages = tuple(range(command.kept_axes(rank), x.ndim)), command.averages
    else:
        axes, averages = command.axes(x.ndim), isinstance(command, cmd.reduce_mean)
    if not batch.is_reduced(x, axes):
        return None
    if averages and isinstance(command, ClassLoss) and not labels.dtype.is_float:
        return pooled(averages, command.ignore_index), labels
    return pooled(averages), x if averages else None

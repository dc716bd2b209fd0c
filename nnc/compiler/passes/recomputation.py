"""Activation checkpointing: the backward pass computes activations again instead of keeping them.

The forward pass is cut into segments, and only the values that cross a cut are kept. With about √n
segments for n layers, the checkpoints and one segment both take memory in proportion to √n (Chen et
al., 2016). The last segment is needed at once, and so is not computed again.

This pass comes after all others. CSE then cannot merge the copies with their originals, and each
copy is the very same fused node, which gives the same bits. Dropout draws from its key again.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from nnc import cmd
from nnc.commands.data_parallel import Milestone, pooled
from nnc.commands.random import keyed
from nnc.compiler.passes.dead_code import live_nodes
from nnc.core import dims
from nnc.core.errors import ShapeError
from nnc.ir.control import ControlFlow
from nnc.ir.emitter import NameSupply
from nnc.ir.function import Function
from nnc.ir.nodes import Node, view_roots
from nnc.ir.values import Kind, Value

# The cuts are chosen before any size is known, with each named dimension set to this number.
_NOMINAL_SIZE = 64


def recompute_activations(function: Function) -> Function:
    body = function.body
    turn = next((i for i, node in enumerate(body) if node.operation.is_backward), len(body))
    forward = _Forward(function, turn)
    producers = forward.dropped(forward.best_cuts())
    names, copies = NameSupply(function.values), dict[Value, Value]()
    nodes = list(body[:turn])
    for node in body[turn:]:
        for index in _missing(node, producers, copies, body):
            again = {v: Value(names.fresh(v.name), v.spec) for v in body[index].results}
            nodes.append(body[index].renamed(copies).renamed(again))
            copies |= {old: new for old, new in again.items() if old in producers}
        nodes.append(node.renamed(copies))
    return function.with_nodes(_without_unread([*nodes, *function.updates], function.results))


class _Forward:
    """The nodes before `turn`, and the sizes and lifetimes of their results."""

    def __init__(self, function: Function, turn: int) -> None:
        body = function.body
        self._nodes, roots = body[:turn], view_roots(function.nodes)
        self._made = {v: i for i, node in enumerate(self._nodes) for v in node.results}
        self._last_read = {
            roots.get(v, v): index for index, node in enumerate(self._nodes) for v in node.operands
        }
        # What outlives the backward pass is in memory anyway.
        late = {*function.results, *(v for node in function.updates for v in node.operands)}
        late |= {root for value in late if (root := roots.get(value))}
        self._pinned = {
            value
            for node in self._nodes
            if not (_is_repeatable(node) and late.isdisjoint(node.results))
            for value in node.results
        }
        read = {roots.get(v, v) for node in body[turn:] for v in node.operands}
        self._bytes = {v: _nominal_bytes(v) for v in self._made if v not in roots}
        saved, changes = np.zeros(turn + 1), np.zeros(turn + 2)
        for value, size in self._bytes.items():
            made = self._made[value]
            saved[made + 1] += size * (value in read and value not in self._pinned)
            changes[made + 1] += size
            changes[self._last_read.get(value, made) + 1] -= size
        self._saved = np.cumsum(saved)
        """For each position, the bytes before it that the backward pass reads."""
        self._crossing = np.cumsum(changes)
        """For each position, the bytes that a cut before it would have to keep."""

    def best_cuts(self) -> list[int]:
        """Tries budgets for a segment in a geometric series. A tie goes to the larger one."""
        counts = (1.25**power for power in itertools.count())
        tried = itertools.takewhile(lambda count: count <= max(len(self._nodes), 1), counts)
        return min((self._cuts(self._saved[-1] / count) for count in tried), key=self._cost)

    def dropped(self, cuts: Sequence[int]) -> dict[Value, int]:
        """Maps each value that the backward pass must compute again to the index of its node."""
        checkpoints = set(self._checkpoints(cuts))
        return {
            value: index
            for value, index in self._made.items()
            if cuts and index < cuts[-1] and value not in checkpoints and value not in self._pinned
        }

    def _cuts(self, budget: float) -> list[int]:
        """Cuts from the end, where the least crosses among segments of half to all the budget."""
        cuts, end = [], len(self._nodes)
        while end > 1 and self._saved[end] > budget:
            first = min(int(np.searchsorted(self._saved, self._saved[end] - budget)), end - 1)
            stop = int(np.searchsorted(self._saved, self._saved[end] - budget / 2, "right"))
            end = first + int(np.argmin(self._crossing[first : max(min(stop, end), first + 1)]))
            cuts.append(end)
        return cuts[::-1]

    def _cost(self, cuts: Sequence[int]) -> float:
        segments = np.diff(self._saved[[0, *cuts, -1]])
        return float(sum(self._bytes[value] for value in self._checkpoints(cuts)) + segments.max())

    def _checkpoints(self, cuts: Sequence[int]) -> Iterator[Value]:
        for value in self._bytes:
            made = self._made[value]
            if bisect.bisect(cuts, made) != bisect.bisect(cuts, self._last_read.get(value, made)):
                yield value


def _is_repeatable(node: Node) -> bool:
    """False for side effects, such as a message to other ranks or the naming of a size."""
    if isinstance(node.operation.forward, pooled | Milestone | cmd.dimension):
        return False
    if isinstance(node.operation, ControlFlow):
        inner = (each for body in node.operation.bodies for each in body.nodes)
        return not node.operation.fresh and all(map(_is_repeatable, inner))
    is_computed = all(value.kind is Kind.COMPUTED for value in node.results)
    return is_computed and (node.operation.is_pure or isinstance(node.operation, keyed))


def _nominal_bytes(value: Value) -> int:
    with contextlib.suppress(ShapeError):  # the graph cannot take such sizes
        sizes = dict.fromkeys(dims.names(value.shape), _NOMINAL_SIZE)
        return int(math.prod(dims.substitute(value.shape, sizes))) * value.dtype.itemsize
    return _NOMINAL_SIZE


def _missing(
    reader: Node, producers: dict[Value, int], copies: dict[Value, Value], nodes: Sequence[Node]
) -> list[int]:
    """The forward nodes that must run again before `reader`, in their order."""
    found: set[int] = set()
    wanted = reader.operands
    while wanted:
        value = wanted.pop()
        if value in producers and value not in copies and producers[value] not in found:
            found.add(producers[value])
            wanted += nodes[producers[value]].operands
    return sorted(found)


def _without_unread(nodes: Sequence[Node], results: Sequence[Value]) -> list[Node]:
    """Unlike dead-code elimination, this keeps unread outputs, which may select the kernel."""
    live = {value for node in live_nodes(nodes, results) for value in node.results}
    return [node for node in nodes if not live.isdisjoint(node.results)]

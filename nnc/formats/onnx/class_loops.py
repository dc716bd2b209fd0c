"""Turns a detector's unrolled loop over its classes into one selection for all of them.

Detectors such as SSD do this for each class, and then concatenate the results:

    keep = scores[:, label] > threshold
    best, order = scores[:, label][keep].topk(min(limit, keep.sum()))
    chosen, labels = boxes[keep][order], full_like(best, label)

Tracing repeats that some ninety times. Each copy has a size of its own that depends on the data, so
hundreds of commands would be planned again for every picture. The rewritten model has one size.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from nnc import cmd
from nnc.core import dims
from nnc.expressions import functions
from nnc.formats.onnx.converter import Op
from nnc.formats.onnx.node_passes import OnnxNode, Step, prune_and_sort
from nnc.formats.onnx.protos import TensorProto
from nnc.ir.symbols import Symbol


class _MismatchError(Exception):
    """The nodes are not those of such a loop."""


class _Round(NamedTuple):
    """One round of the loop. The strings are names in the model."""

    scores: str
    axis: int
    threshold: str
    limit: str
    label: str
    mask: str


def batch_class_loops(
    steps: list[Step], initializers: Sequence[TensorProto], outputs: Sequence[str]
) -> list[Step]:
    if sum(node.op_type == "TopK" for node, _ in steps) < 2:
        return steps
    rewriter = _Rewriter(steps, initializers)
    rewritten = [Step(new, opset) for node, opset in steps for new in rewriter.replacements(node)]
    return prune_and_sort(rewritten, outputs)


class _Rewriter:
    def __init__(self, steps: Sequence[Step], initializers: Sequence[TensorProto]) -> None:
        self._producers = {name: node for node, _ in steps for name in node.output}
        self._initializers = {tensor.name: tensor for tensor in initializers}
        self._selections: dict[tuple[_Round, ...], OnnxNode] = {}

    def replacements(self, node: OnnxNode) -> list[OnnxNode]:
        if node.operator == "Concat" and len(node.input) > 1 and _integer(node, "axis") == 0:
            for rewrite in (self._scores, self._rows, self._labels):
                try:
                    return list(rewrite(node))
                except _MismatchError:
                    continue
        return [node]

    def _scores(self, concat: OnnxNode) -> Iterator[OnnxNode]:
        added, (scores, _, _) = self._selection([self._round(name, 0) for name in concat.input])
        yield from added
        yield OnnxNode("Identity", [scores], concat.output, name=concat.name)

    def _rows(self, concat: OnnxNode) -> Iterator[OnnxNode]:
        rounds, tables = [], set()
        for name in concat.input:
            kept, order = self._made_by(name, "Gather", axis=[0]).input
            table, mask = self._masked(kept)
            rounds.append(self._round(order, 1))
            tables.add(table)
            _require(mask == rounds[-1].mask and len(tables) == 1)
        added, (_, places, _) = self._selection(rounds)
        yield from added
        yield OnnxNode("GatherND", [*tables, places], concat.output, name=concat.name)

    def _labels(self, concat: OnnxNode) -> Iterator[OnnxNode]:
        fills = [self._made_by(name, "ConstantOfShape", value=None) for name in concat.input]
        _require(all([list(each.t.dims) for each in fill.attribute] == [[1]] for fill in fills))
        shapes = (self._made_by(fill.input[0], "Shape") for fill in fills)
        added, (_, _, classes) = self._selection([self._round(s.input[0], 0) for s in shapes])
        yield from added
        *labels, table = (f"{concat.output[0]} label {i}" for i in range(len(fills) + 1))
        for label, fill in zip(labels, fills, strict=True):
            yield OnnxNode("Constant", [], [label], fill.attribute)
        yield OnnxNode("Concat", labels, [table], concat.attribute)
        yield OnnxNode("Gather", [table, classes], concat.output, name=concat.name)

    def _selection(self, rounds: Sequence[_Round]) -> tuple[list[OnnxNode], list[str]]:
        """Returns the node that selects for these rounds, if it is new, and its outputs."""
        if known := self._selections.get(tuple(rounds)):
            return [], known.output
        settings = {
            (each.scores, each.axis, self._value(each.threshold), self._value(each.limit, 1))
            for each in rounds
        }
        _require(len(settings) == 1)
        scores, axis, threshold, limit, _, mask = rounds[0]
        inputs = [scores, threshold, limit, *(each.label for each in rounds)]
        stem = f"{mask} selection {len(self._selections)}"
        outputs = [f"{stem} {part}" for part in ("scores", "places", "classes")]
        node = OnnxNode("TopK", inputs, outputs, converter=functools.partial(_select, axis))
        self._selections[tuple(rounds)] = node
        return [node], outputs

    def _round(self, name: str, output: int) -> _Round:
        """Matches the round whose TopK gives `name` as that output."""
        top_k = self._made_by(name, "TopK", axis=[0, -1], largest=[1], sorted=[1])
        _require(top_k.output.index(name) == output)
        kept, count = top_k.input
        column, mask = self._masked(kept)
        compared, threshold = self._made_by(mask, "Greater").input
        gather = self._made_by(column, "Gather", axis=None)
        scores, label = gather.input
        self._value(label)
        _require(compared == column)
        axis = _integer(gather, "axis")
        return _Round(scores, axis, threshold, self._limit(count, kept), label, mask)

    def _masked(self, name: str) -> tuple[str, str]:
        """Matches `table[mask]`, and returns those two."""
        table, places = self._made_by(name, "GatherND", batch_dims=[0]).input
        transpose = self._made_by(places, "Transpose", perm=None)
        _require(all(list(perm.ints) == [1, 0] for perm in transpose.attribute))
        return table, self._made_by(transpose.input[0], "NonZero").input[0]

    def _limit(self, count: str, vector: str) -> str:
        """Matches `min(limit, len(vector))`, and returns the limit."""
        least = self._made_by(count, "Reshape", allowzero=None).input[0]
        both = self._made_by(least, "ReduceMin", keepdims=None).input[0]
        limit, length = self._made_by(both, "Concat", axis=[0]).input
        length = self._made_by(length, "Unsqueeze", axes=None).input[0]
        shape = self._made_by(length, "Gather", axis=[0]).input[0]
        _require(self._made_by(shape, "Shape").input == [vector])
        return limit

    def _made_by(self, name: str, operator: str, **allowed: list[int] | None) -> OnnxNode:
        """Returns the producer of `name`, if its attributes are all allowed. None allows any."""
        node = self._producers.get(name)
        if not node or node.operator != operator or not _is_complete(node):
            raise _MismatchError
        for attribute in node.attribute:
            values = allowed.get(attribute.name, [])
            _require(values is None or attribute.i in values)
        return node

    def _value(self, name: str, *shape: int) -> Hashable:
        """Matches a constant of this shape. Returns a key that equal constants may share."""
        if name in self._initializers:
            _require(tuple(self._initializers[name].dims) == shape)
            return name
        attributes = self._made_by(name, "Constant", value=None).attribute
        _require([tuple(each.t.dims) for each in attributes] == [shape])
        return bytes(attributes[0].t.SerializeToString())


def _require(holds: bool) -> None:
    if not holds:
        raise _MismatchError


def _is_complete(node: OnnxNode) -> bool:
    """A node with the wrong number of inputs is left for the translator to refuse."""
    if node.op_type in ("Gather", "GatherND", "Greater", "TopK", "Concat"):
        return len(node.input) == 2
    return bool(node.input) or node.op_type == "Constant"


def _integer(node: OnnxNode, name: str) -> int:
    return next((each.i for each in node.attribute if each.name == name), 0)


def _select(
    axis: int, op: Op, scores: Symbol, threshold: Symbol, limit: Symbol, *labels: Symbol
) -> tuple[Symbol, Symbol, Symbol]:
    """Returns each chosen score, its indices among its class's scores, and its class's position."""
    chosen = op.builder.fold(functions.stack(labels), "")
    by_class = functions.moveaxis(op.apply(cmd.index_select(axis), scores, chosen), axis, 0)
    shape = by_class.shape[1:]
    rows = by_class.reshape(len(labels), dims.product(shape))
    # Scores that fail, such as NaN, must sort behind all others.
    rows = functions.where(rows > threshold, rows, threshold)
    count = dims.smaller(op.number(limit, "k"), rows.shape[1])
    best, order = functions.top_k(rows, count)
    places = functions.flatnonzero(best > threshold)
    rest, indices = functions.ravel(order)[places], []
    for size in shape[:0:-1]:
        indices.append(rest % size)
        rest //= size
    classes = places // dims.larger(count, 1)
    return functions.ravel(best)[places], functions.stack([rest, *indices[::-1]], 1), classes

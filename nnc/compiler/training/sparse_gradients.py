"""Sparse gradients of embeddings, whose cost follows the batch and not the table.

Only SGD without momentum and weight decay leaves a row unchanged when its gradient is zero. Every
other optimiser must visit all rows, and so gets the dense gradient.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from nnc import cmd
from nnc.commands.optimizers import Optimizer
from nnc.core import dims
from nnc.core.creation import tensor
from nnc.core.dtypes import DType
from nnc.core.shapes import Spec
from nnc.ir.emitter import Emitter
from nnc.ir.nodes import Node
from nnc.ir.values import Value
from nnc.ir.views import Reshape, Slice

# A batch may well have more indices than a smaller table has rows.
_FEWEST_ROWS = 1024


class RowGradient(NamedTuple):
    indices: Value
    """The rows that the batch has read, in ascending order and with repeats."""
    distinct: Value
    """The gradient of each distinct row, and then zeros. It has the dense gradient's norm."""
    positions: Value
    """For each of `indices`, its row of `distinct`."""


def row_gradients(
    step: Emitter, gradients: Mapping[Value, Value], optimizers: Mapping[Value, Optimizer]
) -> dict[Value, RowGradient]:
    """Appends the sparse form of each gradient that has one. The dense form is then dead code."""
    lookups = {
        node.outputs[0]: node
        for node in step.nodes
        if node.operation.is_backward and node.operation.forward is cmd.index_select()
    }
    return {
        table: _coalesced(step, table, lookups[gradient])
        for table, gradient in gradients.items()
        if gradient in lookups and _is_sparse(table, gradient, lookups[gradient], optimizers[table])
    }


def _is_sparse(table: Value, gradient: Value, lookup: Node, optimizer: Optimizer) -> bool:
    is_plain = isinstance(optimizer, cmd.sgd) and not (optimizer.momentum or optimizer.decay)
    # An all-reduce needs the dense gradient, and a 16-bit table has a master copy to follow.
    is_local = not gradient.variable and table.dtype.itemsize > 2
    is_large = dims.at_most(_FEWEST_ROWS, table.shape[0])
    return is_plain and is_local and is_large and not lookup.operands[1].dtype.is_float


def _coalesced(step: Emitter, table: Value, lookup: Node) -> RowGradient:
    """Sums the gradients of repeated indices, in the same order as the dense gradient does."""

    def emit(operation: Reshape | Slice, x: Value, *shape: dims.Size) -> Value:
        result = step.value(operation.name, Spec(shape, x.dtype))
        step.nodes.append(Node(operation, (x,), (result,)))
        return result

    def integer(value: object) -> Value:
        return step.capture("index", tensor(value, DType.INT64))

    dy, indices = lookup.operands
    count, (rows, *row) = dims.product(indices.shape), table.shape
    dy, indices = (
        emit(Reshape((count, *row)), dy, count, *row),
        emit(Reshape((count,)), indices, count),
    )
    indices = step.apply(cmd.datatype_conversion(DType.INT64), indices)
    indices = step.apply(cmd.mod(), indices, integer(rows))  # negative ones count from the end
    ascending, order = (step.value(name, indices.spec) for name in ("sorted", "order"))
    step.nodes.append(Node(cmd.top_k(count, largest=False), (indices,), (ascending, order)))

    # The position of a row is the number of runs of equal indices that end before it.
    following = step.apply(cmd.concat(), ascending, integer([-1]))
    following = emit(Slice(slice(1, None)), following, count)
    is_last = step.apply(cmd.not_equal(), ascending, following)
    positions = step.apply(
        cmd.cumsum(0, exclusive=True), step.apply(cmd.datatype_conversion(DType.INT64), is_last)
    )
    terms, distinct = step.apply(cmd.index_select(), dy, order), step.value("rows", dy.spec)
    step.nodes.append(Node(lookup.operation, (terms, None, positions, None), (distinct, None)))
    return RowGradient(ascending, distinct, positions)

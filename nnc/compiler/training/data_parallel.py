"""The backward pass of a data-parallel step, in which the ranks all-reduce their gradients.

Each gradient is written into a slot of a communication bucket as soon as it exists, so that the
all-reduce of one bucket overlaps with the rest of the backward pass.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nnc import cmd
from nnc.commands.convolution import ConvolutionBase
from nnc.commands.data_parallel import collected, contributed
from nnc.commands.geometry.windows import channels_last
from nnc.compiler.gradients.autodiff import differentiate
from nnc.compiler.training.global_batch import Batch, reduce_across_ranks
from nnc.core.creation import zeros
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.core.shapes import concrete
from nnc.core.tensor import Tensor
from nnc.ir.emitter import Emitter, NameSupply
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Value
from nnc.ir.views import Slice


class Exchange(NamedTuple):
    """What the runtime must supply to a data-parallel step."""

    batch: Batch
    weights: Value
    """This rank's weight in the sums of the gradients, and in those of the running statistics."""
    slots: Sequence[Value]
    """Captured tensors, which a plan places in its buckets. At first they only show a layout."""


class Gradients(NamedTuple):
    """What the updates of a step read."""

    hyperparameters: Value
    values: Mapping[Value, Value]
    """The gradient of each parameter."""
    statistics: Mapping[Value, Value]
    """The new value of each running statistic."""
    exchange: Exchange | None


def all_reduced_gradients(
    function: Function,
    loss: Value,
    wrt: Sequence[Value],
    statistics: Mapping[Value, Value],
    hyperparameters: Value,
    names: NameSupply,
) -> tuple[Function, Gradients]:
    """Appends a backward pass whose results are those of one process on all ranks' samples."""
    step = Emitter(function.nodes, names)
    if loss.ndim:
        loss = step.apply(cmd.reduce_sum(keepdims=False), loss)
    batch = Batch(step.nodes, loss, function.dimensions)
    reduce_across_ranks(step, loss, batch)
    weights = step.capture("shares", zeros(2, DType.FLOAT64))

    def weighted(x: Value, index: int) -> Value:
        weight = step.apply(Slice(index), weights)
        return step.apply(cmd.mul(), step.apply(cmd.datatype_conversion(weight.dtype), x), weight)

    terms = [weighted(new, 1) for new in statistics.values()]
    objective = weighted(loss, 0)
    function, gradients = differentiate(function.with_nodes(step.nodes), objective, wrt, names)
    owners = dict(zip((*terms, *gradients), (*statistics, *wrt), strict=True))

    # The hyperparameters pass through every exchange, which orders the updates after all of them.
    read = {value for node in function.nodes for value in node.inputs}
    slots: dict[Value, Value] = {}
    step.nodes = []
    for node in function.nodes:
        position = len(step.nodes)
        step.nodes.append(node)
        for term in filter(owners.__contains__, node.results):
            owner = owners[term]
            slot = slots[owner] = step.capture(term.name, _slot_tensor(term, owner.dtype, node))
            # Where possible the node writes straight into the slot, which saves a copy.
            if term not in read and not node.operation.is_view and slot.dtype is term.dtype:
                step.nodes[position] = step.nodes[position].renamed({term: slot})
            else:
                step.nodes.append(Node(cmd.datatype_conversion(slot.dtype), (term,), (slot,)))
            hyperparameters = step.apply(contributed(len(slots) - 1), hyperparameters, slot)
    hyperparameters = step.apply(collected(), hyperparameters, loss)
    return function.with_nodes(step.nodes), Gradients(
        hyperparameters,
        {parameter: slots[parameter] for parameter in wrt},
        {statistic: slots[statistic] for statistic in statistics},
        Exchange(batch, weights, list(slots.values())),
    )


def _slot_tensor(term: Value, dtype: DType, producer: Node) -> Tensor:
    # MPI's sums overflow in float16, and are wrong in bfloat16.
    dtype = DType.FLOAT64 if dtype is DType.FLOAT64 else DType.FLOAT32
    # All ranks must agree on the order in memory, so it follows from the graph and not the device.
    forward = producer.operation.forward
    is_filter = isinstance(forward, ConvolutionBase) and forward.params["layout"] == "nchw"
    order = channels_last(term.ndim) if is_filter and term.ndim > 2 else None
    return Tensor.allocate(Layout.dense(concrete(term.shape), dtype, order), "cpu")

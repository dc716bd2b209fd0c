"""Makes each rank's loss that of the global batch, which is all ranks' samples together.

Wherever a sum or mean reduces over the batch, an all-reduce follows it. Sums, means, masked means
and penalties on weights then each get the weight that they would have in one process.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nnc import cmd
from nnc.commands.communication import Collective
from nnc.commands.data_parallel import pooled
from nnc.commands.losses import ClassLoss, Loss
from nnc.compiler.gradients.autodiff import upstream
from nnc.compiler.passes.dead_code import live_nodes
from nnc.core import dims
from nnc.core.dims import Dim, Size
from nnc.core.dtypes import DType
from nnc.core.errors import GraphError, ShapeError
from nnc.core.shapes import Spec
from nnc.ir.control import ControlFlow
from nnc.ir.dimensions import definitions
from nnc.ir.emitter import Emitter
from nnc.ir.function import Function
from nnc.ir.nodes import Node, producers_of, specs_of
from nnc.ir.values import Kind, Value
from nnc.ir.views import Reshape

_COPIES = (cmd.dimension, cmd.datatype_conversion)


class Batch:
    """The dimension named "batch" in the inputs of a loss, or else their common first one."""

    def __init__(self, nodes: Sequence[Node], loss: Value, named: Mapping[str, Dim]) -> None:
        read = (s for node in live_nodes(nodes, [loss]) for s in node.inputs if s)
        inputs = [s for s in read if s.kind is Kind.INPUT and s.ndim]
        self._named = named
        self.size: Size | None = None
        """None if the inputs have no such dimension."""
        if any("batch" in value.shape for value in inputs):
            self.size = named["batch"]
        elif len({value.shape[0] for value in inputs}) == 1:
            self.size = inputs[0].shape[0]
        self.input = next((s for s in inputs if self.size in (*s.shape, None)), None)
        """The input whose samples are counted."""
        self.axis = self.input.shape.index(self.size) if self.input and self.size else 0
        self.counts: dict[str, Value] = {}
        """The computed dimensions that count a selection of the batch, each with its sum."""
        producers = producers_of(nodes)
        for name, node in definitions(nodes).items():
            source: Node | None = node
            while source and (source.operation.is_view or isinstance(source.operation, _COPIES)):
                source = producers.get(source.operands[0])
            if (
                source
                and isinstance(source.operation, cmd.reduce_sum)
                and _all_reduce_for(source, self)
            ):
                self.counts[name] = source.results[0]

    def is_in(self, size: Size) -> bool:
        """Whether `size` depends on the batch's named size, or on that of a selection from it."""
        ones = dict.fromkeys([str(self.size), *self.counts], 1)
        return dims.evaluate(size, {**self._named, **ones}) != size

    def is_reduced(self, x: Value, axes: Sequence[int]) -> bool:
        if isinstance(self.size, Dim):
            holders = {axis for axis, size in enumerate(x.shape) if self.is_in(size)}
            return bool(holders) and holders.issubset(axes)
        return 0 in axes and (len(axes) == x.ndim or x.shape[0] == self.size)


def reduce_across_ranks(step: Emitter, loss: Value, batch: Batch) -> None:
    """Inserts the all-reduces into the nodes of `step`. `loss` has one element."""
    nodes = step.nodes
    needed = {s for node in live_nodes(nodes, [loss]) for s in node.outputs}
    # Whatever feeds one of the graph's own collectives is left as the user wrote it.
    terms = (s for n in nodes if isinstance(n.operation, Collective) for s in n.inputs if s)
    needed -= {s for node in live_nodes(nodes, terms) for s in node.outputs}
    needed -= set(batch.counts.values())  # each rank selects from its own samples
    _refuse_sums_in_bodies(nodes, [loss], batch)
    local_values: set[Value | None] = set()  # those that differ from rank to rank
    combined = step.nodes = []
    for node in nodes:
        local_values.update(s for s in node.inputs if s and s.kind in (Kind.INPUT, Kind.BOUND))
        local_values.update(s for s in node.outputs if s and any(map(batch.is_in, s.shape)))
        if local_values.isdisjoint((*node.inputs, *node.outputs)) or isinstance(
            node.operation, cmd.comm_allreduce
        ):
            combined.append(node)
            continue
        result = node.outputs[0]
        reduction = _all_reduce_for(node, batch) if result in needed else None
        if not reduction and loss in node.outputs:
            # No sum or mean has reduced over the batch, so the ranks' losses are averaged.
            result, reduction = loss, (pooled(averages=True), batch.input)
        local_values.update(filter(None, node.outputs))
        if not (result and reduction):
            combined.append(node)
            continue
        local_values.remove(result)
        local, share = (
            step.value("local", result.spec),
            step.value("share", Spec((), DType.FLOAT64)),
        )
        combined.append(node.renamed({result: local}))
        combined.append(Node(reduction[0], (local, reduction[1]), (result, share)))


def _refuse_sums_in_bodies(
    nodes: Sequence[Node], results: Sequence[Value], batch: Batch, owner: Node | None = None
) -> None:
    """Ranks may take other branches and rounds, so a body cannot hold an all-reduce.

    Its means come out right when the ranks' losses are averaged, but its sums would not.
    """
    reached = {value for y in results if y.dtype.is_float for value in upstream(nodes, y)}
    for node in (each for each in nodes if not reached.isdisjoint(each.results)):
        if isinstance(control := node.operation, ControlFlow):
            for body in control.opened(node.inputs):
                _refuse_sums_in_bodies(body.nodes, body.results, batch, node)
        elif owner and (found := _all_reduce_for(node, batch)) and not found[0].averages:
            raise GraphError(
                f"{owner.title}: a sum over the batch inside a branch or a loop cannot span the "
                "ranks: return its terms, and add them up outside"
            )


def _all_reduce_for(node: Node, batch: Batch) -> tuple[pooled, Value | None] | None:
    """For a sum or mean over the batch, the command to follow it, and a mean's terms to count."""
    command = node.operation
    if not isinstance(command, Loss | cmd.reduce_sum | cmd.reduce_mean):
        return None
    x, labels = node.inputs[0], node.inputs[-1]
    assert x
    assert labels
    if isinstance(command, Loss):
        rank = x.ndim - 1 if isinstance(command, ClassLoss) else x.ndim
        axes, averages = tuple(range(command.kept_axes(rank), x.ndim)), command.averages
    else:
        axes, averages = command.axes(x.ndim), isinstance(command, cmd.reduce_mean)
    if not batch.is_reduced(x, axes):
        return None
    if averages and isinstance(command, ClassLoss) and not labels.dtype.is_float:
        return pooled(averages, command.ignore_index), labels
    return pooled(averages), x if averages else None


def with_named_batch(function: Function) -> Function:
    """Names the fixed first size of the inputs "batch", so that ranks can take parts of a batch."""
    fixed = {v.shape[0] for v in function.inputs.values() if isinstance(v.shape[0], int)}
    if not fixed:
        return function
    (samples,), batch = fixed, dims.parse("batch")
    specs = {v: Spec((batch, *v.shape[1:]), v.dtype) for v in function.inputs.values()}
    sizes = {str(size): size for spec in specs.values() for size in spec.shape}

    nodes = []
    for operation, inputs, outputs in function.nodes:
        given = [value and specs.get(value, value.spec) for value in inputs]
        if isinstance(operation, Reshape) and operation.shape and given[0]:
            first, *others = operation.shape
            if dims.mentioned(given[0].shape[:1]) and type(first) is int and first % samples == 0:
                operation = Reshape((first // samples * batch, *others))
        try:
            _, inferred = operation.infer_node(given, [value and True for value in outputs], sizes)
        except ShapeError:  # the inputs do not imply the outputs, so the declared shapes are used
            declared = [
                Spec((batch, *s.shape[1:]), s.dtype) if s and s.shape[:1] == (samples,) else s
                for s in specs_of(outputs)
            ]
            _, inferred = operation.infer_node(given, declared, sizes)
        specs |= {v: spec for v, spec in zip(outputs, inferred, strict=True) if v and spec}
        nodes.append(Node(operation, inputs, outputs))
    return function.with_nodes(nodes).clone(
        lambda v: Value(v.name, specs[v], v.kind) if v in specs else v
    )

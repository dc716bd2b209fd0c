"""Evaluates nodes one at a time on concrete tensors, for values that are known before any run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from nnc.core.layout import Layout
from nnc.core.shapes import concrete
from nnc.core.tensor import Tensor
from nnc.execute import cmd_exec
from nnc.ir.nodes import Node
from nnc.ir.values import Value, variable_of


def dense_layout(value: Value) -> Layout:
    return Layout.dense(concrete(value.shape), value.dtype)


def evaluate(
    node: Node,
    inputs: Sequence[Tensor | None],
    allocate: Callable[[Value], Tensor] = lambda value: Tensor.allocate(dense_layout(value), "cpu"),
    backend: str | None = None,
) -> Sequence[Tensor | None]:
    """Returns a tensor for each output of a node that names no size."""
    operation = node.operation
    if not operation.is_view:
        outputs = [value and allocate(value) for value in node.outputs]
        return cmd_exec(operation, list(inputs), outputs, backend=backend)
    (source,) = inputs
    assert source is not None
    while not (viewed := operation.apply(source.layout, {})):
        source = source.copy()  # every view applies to a row-major tensor
    layout, start = viewed
    return [source.view(layout.shape, start, layout.strides)]


def evaluate_stored(nodes: Iterable[Node]) -> dict[Value, Tensor]:
    """Returns every result of nodes that read only variables and one another."""
    tensors: dict[Value, Tensor] = {}
    for node in nodes:
        inputs = [
            x and (tensors[x] if x in tensors else variable_of(x).tensor) for x in node.inputs
        ]
        results = zip(node.outputs, evaluate(node, inputs), strict=False)
        tensors.update({y: tensor for y, tensor in results if y and tensor is not None})
    return tensors

"""The one place that tells tensors from symbols: an operation runs at once, or becomes a node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from nnc.commands.communication import data_transfer
from nnc.commands.framework.base import Command
from nnc.commands.movement import detach
from nnc.core import dims, shapes
from nnc.core.creation import as_tensor
from nnc.core.errors import GraphError, OperandError
from nnc.core.layout import Layout
from nnc.core.recording import recorders
from nnc.core.shapes import Spec, format_shape
from nnc.core.tensor import Tensor, allocator
from nnc.execute import cmd_exec
from nnc.ir.shared import SharedTensor, current_trace, mark_derived, traces
from nnc.ir.symbols import Symbol, graphs_by_last_use
from nnc.ir.views import Expand, Permute, Reshape, Slice, Strided, View

Operand: TypeAlias = "Tensor | Symbol"
OPERANDS = (Tensor, Symbol)


def apply(
    operation: Command | View,
    *operands: Any,
    out: Spec | Sequence[Spec | None] | None = None,
    like: object = None,
) -> Any:
    """Applies a command or view, and returns its result, or a tuple if there are several.

    Operands are tensors, arrays, symbols, or None for an empty slot. `out` has a spec for each
    output, or None for one to leave out, where the command cannot infer them. `like` is a tensor
    or symbol that gives the device or graph to a command that has no operands.
    """
    for operand in operands if like is None else (*operands, like):
        if isinstance(operand, Symbol):
            return _add_node(operand.graph, operation, operands, out)
    if traces and (trace := current_trace()) and any(isinstance(x, SharedTensor) for x in operands):
        return _add_node(trace.graph, operation, operands, out)
    if operation.is_view:
        return _view(operation, as_tensor(*operands))
    if out is None:
        results = cmd_exec(operation, [*operands])
    else:
        device = device_of((*operands, like))
        specs = [out] if isinstance(out, Spec) else out
        outputs = [spec and _allocator(spec, device)() for spec in specs]
        results = cmd_exec(operation, [*operands], outputs)
    if not recorders and type(operation) is not detach:
        mark_derived(operands, results)
    return results[0] if len(results) == 1 else results


def call(self: Command, *inputs: Any, **options: Any) -> Any:
    """Runs on `inputs` and returns the output, or a tuple if there are several.

    If an input is a symbol, this adds a node to its graph instead, and takes the `out` of
    `Graph.add`. Otherwise the options are those of `cmd_exec`.
    """
    if not options:
        return apply(self, *inputs)
    if (graph := graph_of(inputs)) is None:
        results = cmd_exec(self, [*inputs], **options)
        return results[0] if len(results) == 1 else results
    for name in options.keys() - {"out"}:
        raise OperandError(f"{self.title}: a call on symbols only adds a node, so has no {name!r}")
    return graph.add_expression(self, inputs, options["out"])


def graph_of(operands: Iterable[object]) -> Any:
    """Returns the graph of the first symbol among `operands`, or None."""
    for x in operands:
        if isinstance(x, Symbol):
            return x.graph
    return None


def graph_within(value: object) -> Any:
    """Returns the graph of the first symbol in nested lists, tuples and dicts, or None."""
    if isinstance(value, Symbol):
        return value.graph
    if isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            if not isinstance(each, Tensor) and (graph := graph_within(each)) is not None:
                return graph
    return None


def traced_graph() -> Any:
    """Returns the graph that this thread is tracing, or None."""
    trace = current_trace()
    return None if trace is None else trace.graph


def graph_for(sizes: Sequence[object]) -> Any:
    """Returns the graph that the named sizes among `sizes` belong to, or None if there are none.

    A named size, unlike a symbol that stands for one, does not know its graph. So this is the graph
    that is being traced, or else the one from which this thread last read a shape with those names.
    """
    if (graph := graph_of(sizes)) is not None:
        return graph
    if not (named := tuple(size for size in sizes if dims.mentioned(size))):
        return None
    for graph in (traced_graph(), *graphs_by_last_use()):
        if graph is not None and dims.names(named) <= graph.dimensions.keys():
            return graph
    raise GraphError(
        f"no graph in use has the sizes {format_shape(named)}: take them from a symbol's shape"
    )


def placed(x: Any, sizes: Sequence[object]) -> Any:
    """Returns `x`, as a symbol if it is a tensor that is to be used with named `sizes`."""
    graph = None if isinstance(x, Symbol) else graph_for(sizes)
    return x if graph is None else graph.capture(x)


def device_of(operands: Iterable[object]) -> str:
    """Returns the device of the first tensor among `operands`, or the CPU."""
    for x in operands:
        if isinstance(x, Tensor):
            return x.device
    return "cpu"


@functools.lru_cache(maxsize=1024)
def _allocator(spec: Spec, device: str) -> Callable[[], Tensor]:
    return allocator(Layout.dense(shapes.concrete(spec.shape), spec.dtype), device, recycles=True)


def _add_node(
    graph: Any,
    operation: Command | View,
    operands: Sequence[Any],
    out: Spec | Sequence[Spec | None] | None,
) -> Any:
    specs = [out] if isinstance(out, Spec) else out
    entries = None if specs is None else [spec and spec._asdict() for spec in specs]
    return graph.add_expression(operation, operands, entries)


def _view(view: View, x: Tensor) -> Tensor:
    """Takes a view with the tensor's own methods, from a copy if the strides allow none."""
    match view:
        case Permute(axes):
            return x.permute(axes)
        case Slice(index):
            return x[index]
        case Expand(shape):
            return x.expand(shape)
        case Reshape(shape):
            fits = x.is_contiguous or view.apply(x.layout, {})
            return (x if fits else _row_major_copy(x)).reshape(shape)
    assert isinstance(view, Strided)
    view.shape_of(x.layout.spec, {})  # refuses to reach beyond `x`, as it does for a symbol
    source = x if x.is_contiguous else _row_major_copy(x)
    return source.reshape(x.shape).view(view.shape, offset=view.offset, strides=view.strides)


def _row_major_copy(x: Tensor) -> Tensor:
    result: Tensor = apply(data_transfer(), x)
    return result

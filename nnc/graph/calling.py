"""Calls a graph as if it were a module: on tensors, under a tape, or inside another graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nnc.commands.dimensions import dimension
from nnc.commands.framework import rules
from nnc.commands.normalization import batch_norm
from nnc.compiler.passes.dead_code import eliminate_dead_code
from nnc.core import dims, recording
from nnc.core.creation import as_tensor, tensor
from nnc.core.dims import Size
from nnc.core.errors import GraphError, ShapeError, brief, error_context, suggestion
from nnc.core.shapes import Spec
from nnc.expressions.control import run_control
from nnc.expressions.dimensions import counted
from nnc.expressions.dispatch import apply, device_of, graph_within
from nnc.expressions.statistics import tracked_batch_norm
from nnc.graph.plan import Plan
from nnc.ir.builder import Builder
from nnc.ir.control import ControlFlow
from nnc.ir.function import Function
from nnc.ir.shared import current_trace
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Value, variable_of
from nnc.ir.varying_shapes import renamed, with_new_names
from nnc.ir.views import IDENTITY
from nnc.runtime.parameters import Buffer, Parameter


class Caller:
    """Keeps what the calls of one graph reuse, for as long as its inputs and outputs stay."""

    def __init__(self, graph: Builder, compile_for: Callable[[str], Plan]) -> None:
        self._graph, self._compile_for = graph, compile_for
        self._interface: object = None
        self._parameters: dict[str, Parameter] = {}

    def parameters(self) -> dict[str, Parameter]:
        """The graph's parameters as those of a module. They are then always in memory unpacked."""
        self._parameters = {
            name: (Parameter if symbol.trainable else Buffer).of(variable_of(symbol), name)
            for name in self._graph.parameters
            for symbol in [self._graph[name]]
        }
        return self._parameters

    def call(
        self, positional: Sequence[Any], named: Mapping[str, Any], training: bool | None
    ) -> Any:
        """Returns the one output, or a tuple. Only another graph can leave `training` open."""
        self._refresh()
        inputs = self._bound(positional, named)
        trace = current_trace()
        outer = graph_within(inputs)
        if outer is None and trace:
            outer = trace.graph
        if outer is not None:
            outputs = self._inlined(inputs, outer, training)
        elif training or recording.current():
            outputs = self._evaluated(inputs, bool(training))
        else:
            if (device := device_of(inputs.values())) not in self._plans:
                self._plans[device] = self._compile_for(device)
            outputs = list(self._plans[device].run(inputs).values())
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _refresh(self) -> None:
        graph = self._graph
        if graph.states:
            raise GraphError(
                f"a call would forget the state {next(iter(graph.states))!r}: "
                "run this graph in a session, from compile().session()"
            )
        interface = [(name, id(x)) for name, x in (*graph.inputs.items(), *graph.outputs.items())]
        if interface != self._interface:
            if not graph.outputs:
                raise GraphError("there is nothing to compute: name an output with Graph.output")
            self._function = eliminate_dead_code(graph.function())
            self._plans: dict[str, Plan] = {}
            self._interface = interface

    def _bound(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        declared = self._function.inputs
        if len(positional) > len(declared):
            raise GraphError(
                f"the graph has the inputs {list(declared)}, but got {len(positional)}"
            )
        inputs = dict(zip(declared, positional, strict=False))
        for name, value in named.items():
            if name not in declared:
                raise GraphError(f"unknown input {brief(name)}{suggestion(name, declared)}")
            if name in inputs:
                raise GraphError(f"input {name!r} is given twice, by position and by name")
            inputs[name] = value
        for name, value in inputs.items():
            with error_context(f"input {name!r}"):
                if isinstance(value, list | tuple | int | float):
                    inputs[name] = tensor(value, declared[name].dtype)
                elif not isinstance(value, Symbol):
                    inputs[name] = as_tensor(value)
        return inputs

    def _inlined(
        self, inputs: Mapping[str, Any], outer: Builder, training: bool | None
    ) -> list[Any]:
        function = self._function
        sizes = _sizes(function, inputs)
        stored = [value for value in function.variables if value.kind is not Kind.BOUND]
        known: dict[Value, Any] = {}
        # A constant's name may clash without moving the parameters to a prefix.
        for is_constant in (False, True):
            values = [value for value in stored if (value.kind is Kind.CONSTANT) == is_constant]
            known.update(zip(values, outer.share(values, "graph"), strict=True))
        for value in function.variables:
            if value.kind is Kind.BOUND:
                known[value] = outer.add(IDENTITY, [variable_of(value).tensor])
        for name, x in inputs.items():
            known[function.inputs[name]] = x if isinstance(x, Symbol) else outer.capture(x)
        return _replayed(function, known, sizes, training)

    def _evaluated(self, inputs: Mapping[str, Any], training: bool) -> list[Any]:
        function, device = self._function, device_of(inputs.values())
        sizes = _sizes(function, inputs)
        known: dict[Value, Any] = {function.inputs[name]: x for name, x in inputs.items()}
        parameters = self.parameters()
        for value in function.variables:
            is_parameter = value.kind is Kind.PARAMETER
            known[value] = (
                parameters[value.name] if is_parameter else variable_of(value).tensor
            ).to(device)
        return _replayed(function, known, sizes, training)


def _sizes(function: Function, inputs: Mapping[str, Any]) -> dict[str, Size]:
    """Checks the inputs, and maps the function's named sizes to those that they have."""
    sizes: dict[str, Size] = {}
    for name, x in inputs.items():
        declared = function.inputs[name].spec
        for size, found in zip(declared.shape, x.shape, strict=False):
            if not isinstance(size, int) and dims.differ(sizes.setdefault(str(size), found), found):
                raise ShapeError(
                    f"dimension {str(size)!r} is {sizes[str(size)]}, but {found} in input {name!r}"
                )
        shape = (
            dims.substitute(declared.shape, sizes) if x.ndim == declared.rank else declared.shape
        )
        rules.require_spec(f"input {name!r}", Spec(x.shape, x.dtype), Spec(shape, declared.dtype))
    read = {*(value for node in function.nodes for value in node.operands), *function.results}
    for name, value in function.inputs.items():
        if name not in inputs and value in read:
            raise GraphError(f"input {name!r} is missing: expected {value.spec}")
    return sizes


def _call_body(body: Function, arguments: list[Any]) -> list[Any]:
    """Calls a body whose modes are settled, and whose only named sizes are fresh ones."""
    inputs = dict(zip(body.inputs, arguments, strict=True))
    known = dict(zip(body.arguments, arguments, strict=True))
    return _replayed(body, known, _sizes(body, inputs), None)


def _replayed(
    function: Function, known: dict[Value, Any], sizes: dict[str, Size], training: bool | None
) -> list[Any]:
    """Applies each node to the tensors or symbols in `known`, which gains their results.

    `sizes` gains the computed dimensions, under new names if they are those of another graph.
    """
    like = next(iter(known.values()), None)
    outer = graph_within(list(known.values()))
    last_uses = {value: node for node in function.nodes for value in node.operands}
    kept = set(function.outputs.values())
    results: Any
    for node in function.nodes:
        with error_context(node.title):
            if isinstance(node.operation, ControlFlow) and outer is not None:
                sizes |= with_new_names(outer, node.operation)
                operation = renamed(node.operation, sizes)
            else:
                operation = node.operation.sized(sizes)
            operation = operation if training is None else operation.in_mode(training)
            operands = [value and known[value] for value in node.inputs]
            if isinstance(operation, ControlFlow) and outer is None:
                sizes |= {name: dims.parse(name) for name in operation.fresh}
            specs = [y and Spec(dims.substitute(y.shape, sizes), y.dtype) for y in node.outputs]
            if isinstance(operation, dimension):
                (results,) = operands
                sizes[operation.called] = counted(results, operation.called, None)
            elif isinstance(operation, ControlFlow) and outer is None:
                results = run_control(operation, operands, _call_body)
                for spec, result in zip(filter(None, specs), results, strict=True):
                    pairs = zip(map(str, spec.shape), result.shape, strict=True)
                    sizes.update(pair for pair in pairs if pair[0] in operation.fresh)
                results = results if specs[1:] else results[0]
            elif isinstance(operation, batch_norm) and not any(specs[1:]):
                specs, results = specs[:1], tracked_batch_norm(operation, *operands)
            else:
                results = apply(
                    operation, *operands, out=None if operation.is_view else specs, like=like
                )
        for value, result in zip(node.outputs, results if specs[1:] else [results], strict=False):
            if value:
                known[value] = result
        for value in node.operands:
            if last_uses[value] is node and value not in kept:
                known.pop(value, None)
    return [known[value] for value in function.outputs.values()]

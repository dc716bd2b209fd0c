"""Converts a whole function. It continues after a refusal, to report them all at once."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np

from nnc.compiler.passes.dead_code import remove_unused
from nnc.core import dims, shapes
from nnc.core.dtypes import Array
from nnc.core.errors import GraphError
from nnc.formats import files
from nnc.formats.onnx import own_metadata
from nnc.formats.onnx.export import commands  # noqa: F401
from nnc.formats.onnx.export.converter import Op
from nnc.formats.onnx.export.emitter import OnnxValue, Stored
from nnc.formats.onnx.export.model_writer import write_file
from nnc.formats.onnx.export.opsets import LOWEST_OPSET, needed_opset
from nnc.formats.onnx.export.serialisation import serialise
from nnc.ir.function import Function
from nnc.ir.states import State
from nnc.ir.values import Kind, Value, variable_of

_NAMES_SHOWN = 3


def export_model(function: Function, path: Path) -> None:
    if not function.outputs and not function.states:
        raise GraphError(f"{path}: an ONNX model needs an output: name one with Graph.output")
    function = remove_unused(function)
    updates = _update_names(function)
    op = _converted(function, updates, LOWEST_OPSET)
    if op.refused:
        raise GraphError(_refusal(path, op.refused))
    if (opset := needed_opset(op.graph)) > op.opset:  # some operators take another form there
        op = _converted(function, updates, opset)
    with files.attempt("write it", path):
        model, initializers = serialise(op.graph, op.opset, path.stem)
        own_metadata.record(model, function, {value.name for value in initializers}, updates)
        write_file(model, initializers, path)


def _converted(function: Function, updates: dict[str, str], opset: int) -> Op:
    op = Op(function, opset)
    for name, value in function.inputs.items():
        op.values[value] = OnnxValue(op, value.dtype, name, value.shape)
    for name, state in function.states.items():
        value = state.value
        op.values[value] = OnnxValue(op, value.dtype, name, value.shape, _default(state))
    op.graph.inputs = [op.values[value] for value in function.arguments]
    op.read_dimensions(op.graph.inputs, dims.names(tuple(x.shape for x in function.arguments)))
    for value in function.variables:
        stored = Stored(shapes.concrete(value.shape), functools.partial(_contents, value))
        op.values[value] = op.initializer(value.name, value.dtype, stored)
    op.convert(node._replace(operation=node.operation.in_mode(False)) for node in function.nodes)
    for value in function.aliases:
        op.refused.setdefault("a write to a parameter", []).append(value.name)
    results = dict(function.outputs)
    results |= {updates[name]: each.update or each.value for name, each in function.states.items()}
    made = {y for node in op.graph.nodes for y in node.outputs}
    for name, value in results.items():
        y = op.values[value]
        if y in op.graph.outputs or (y not in made and y.name != name):
            y = op.copy(y)
        y.name = name
        op.graph.outputs.append(y.shaped(value.shape))
    op.graph.prune()
    return op


def _contents(value: Value) -> Array:
    return variable_of(value).tensor.to("cpu").numpy()


def _update_names(function: Function) -> dict[str, str]:
    """Names the output of each state. One that came from an ONNX file gets its old name back."""
    taken = {*function.outputs, *(x.name for x in (*function.arguments, *function.variables))}
    names = {}
    for state, (_, _, update) in function.states.items():
        is_imported = update and update.origin and update.kind is Kind.COMPUTED
        name = update.name if update and is_imported and update.name not in taken else ""
        name = name or f"{state}.next"
        while name in taken:
            name += "'"
        names[state] = name
        taken.add(name)
    return names


def _default(state: State) -> Stored | None:
    """The initial value of a state, as the default of its input, unless inputs decide its shape."""
    if state.initial is None:
        return None
    array, shape = state.initial.to("cpu").numpy(), state.value.shape
    if array.ndim < len(shape):
        if dims.mentioned(shape):
            return None
        array = np.broadcast_to(array, shapes.concrete(shape))
    return Stored(array.shape, lambda: array)


def _refusal(path: Path, refused: dict[str, list[str]]) -> str:
    lines = [f"{path}: these have no ONNX form:"]
    for what, names in refused.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
        lines.append(f"  {what}, at {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}")
    return "\n".join(lines)

"""Writes a graph as YAML, one line for each node, with its weights beside it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from nnc.commands.framework import slots
from nnc.commands.framework.base import Command
from nnc.commands.framework.registry import registered
from nnc.core.dims import Dim
from nnc.core.dtypes import Array, DType
from nnc.core.errors import Error, FileError
from nnc.core.shapes import Spec
from nnc.formats import files
from nnc.formats.data.arrays import safetensors_key, write_safetensors
from nnc.formats.data.casting import upcast_bfloat16
from nnc.formats.yaml import blocks, document, graph_file
from nnc.formats.yaml.syntax import VERSION
from nnc.formats.yaml.weight_loader import literal
from nnc.ir.control import Case, Cond, ControlFlow, Loop
from nnc.ir.emitter import NameSupply
from nnc.ir.function import Function
from nnc.ir.nodes import Node, specs_of
from nnc.ir.values import Kind, Value, variable_of

_MAX_INLINE_ELEMENTS = 16


def write_graph(function: Function, path: Path) -> None:
    if path.suffix.lower() in (".safetensors", ".npz"):
        raise FileError(
            f"{path}: a graph is saved as YAML or ONNX, so name the file .yaml or .onnx"
        )
    with files.attempt("write it", path):
        weights: dict[str, Array] = {}
        bodies = _Blocks()
        sections = {
            "blocks": bodies.written,
            "inputs": {name: _input(function, name) for name in function.inputs},
            **_variables(function, weights),
            "states": {name: _state(function, name, weights) for name in function.states},
            "nodes": bodies.nodes(function),
        }
        sections = {key: section for key, section in sections.items() if section}
        rest = _dump({**sections, "outputs": _outputs(function.outputs)})

        def contents(weights_name: str | None) -> bytes:
            header = {"nnc": VERSION} | ({"weights": weights_name} if weights_name else {})
            return _dump(header) + rest

        # Check the reader's limits first, so as not to replace a good file by an unreadable one.
        blocks.expand(document.parse(contents(None), str(path)).as_map())
        if weights:
            stem = path.stem if path.suffix.lower() in (".yaml", ".yml") else path.name
            weights_path = path.with_name(f"{stem}.safetensors")
            metadata = {graph_file.DIGEST_KEY: graph_file.digest(contents(weights_path.name))}
            write_weights = functools.partial(write_safetensors, arrays=weights, metadata=metadata)
            files.atomic_write_pair(path, contents, weights_path, write_weights)
        else:
            files.atomic_write(path, lambda temporary: temporary.write_bytes(contents(None)))


class _FlowMap(dict[str, Any]):
    """A mapping that is written in YAML's flow style, on one line. So are tuples."""


def _variables(function: Function, weights: dict[str, Array]) -> dict[str, dict[str, _FlowMap]]:
    """Declares every variable, used or not. Values that are not inlined are put in `weights`."""
    sections: dict[str, dict[str, _FlowMap]] = {"parameters": {}, "constants": {}}
    for value in function.variables:
        name, array = value.name, variable_of(value).tensor.to("cpu").numpy()
        is_parameter = value.kind is Kind.PARAMETER
        fields = None if is_parameter else _inline(array, value.dtype)
        if fields is None:
            fields, key = _spec(value.spec), safetensors_key(name, function.values)
            if key != name:
                fields["from"] = key
            weights[key] = array
        if is_parameter and not value.trainable:
            fields["trainable"] = False
        if aliases := variable_of(value).aliases:
            fields["aliases"] = aliases
        sections["parameters" if is_parameter else "constants"][name] = fields
    return sections


def _state(function: Function, name: str, weights: dict[str, Array]) -> _FlowMap:
    value, initial, update = function.states[name]
    fields = _spec(value.spec)
    if initial is not None:
        array = initial.to("cpu").numpy()
        if inline := _inline(array, value.dtype):
            fields["data"] = inline["data"]
        else:
            fields["from"] = key = safetensors_key(name, function.values)
            weights[key] = array
    if update is not None:
        fields["update"] = update.name
    return fields


def _inline(array: Array, dtype: DType) -> _FlowMap | None:
    """Returns the fields of a small constant, or None unless its text reads back bit for bit."""
    if not 0 < array.size <= _MAX_INLINE_ELEMENTS:
        return None
    # Going through `str` gives the shortest decimal that identifies each value in its own dtype.
    numbers = upcast_bfloat16(array).astype(str).astype(np.float64) if dtype.is_float else array
    data = numbers.tolist()
    if literal(data, dtype).numpy().tobytes() != array.tobytes():
        return None
    return _FlowMap(data=data, dtype=dtype.value)


def _input(function: Function, name: str) -> _FlowMap:
    stated = function.preprocessing[name]._asdict() if name in function.preprocessing else {}
    present = {key: value for key, value in stated.items() if value is not None}
    return _FlowMap(_spec(function.inputs[name].spec) | present)


def _spec(spec: Spec) -> _FlowMap:
    dtype = {} if spec.dtype is DType.FLOAT32 else {"dtype": spec.dtype.value}
    return _FlowMap(shape=spec.shape, **dtype)


class _Blocks:
    """Writes the bodies of branches and loops as blocks, which take the captures as inputs."""

    def __init__(self) -> None:
        self.written: dict[str, object] = {}
        self._count = 0

    def nodes(self, function: Function) -> list[_FlowMap]:
        return [
            self._control(node, node.operation)
            if isinstance(node.operation, ControlFlow)
            else _node(node)
            for node in function.nodes
        ]

    def _control(self, node: Node, operation: ControlFlow) -> _FlowMap:
        self._count += 1
        stem = f"{operation.title}_{self._count}"
        names = [f"{stem}_{role.replace(' ', '_')}" for role in operation.roles]
        if isinstance(operation, Loop):
            fields = self._loop(node, operation, names)
        else:
            assert isinstance(operation, Case)
            fields = self._case(node, operation, names)
        if operation.fresh:
            count = operation.carried if isinstance(operation, Loop) else len(node.results)
            fields["shapes"] = tuple(value.shape for value in node.results[:count])
        return _FlowMap({**fields, "out": _names(node.outputs)})

    def _case(self, node: Node, case: Case, names: list[str]) -> dict[str, object]:
        for name, body in zip(names, case.bodies, strict=True):
            self._add(name, body, range(len(body.inputs)), len(body.outputs))
        index, captures = node.operands[0].name, _names(node.inputs[1:])
        if isinstance(case, Cond):
            return {"cond": index, "then": names[1], "else": names[0], "in": captures}
        negative = names.pop(0) if case.has_default else None
        return {"case": index, "branches": names, "negative": negative, "in": captures}

    def _loop(self, node: Node, loop: Loop, names: list[str]) -> dict[str, object]:
        limit, carried, scanned, captures = loop.split(node.inputs)
        # A block takes the rows last, where a body takes the captures.
        rows = range(len(carried), len(carried) + len(scanned))
        order = sorted(range(len(loop.bodies[0].inputs)), key=rows.__contains__)
        self._add(names[0], loop.bodies[0], order, loop.carried)
        head = {"scan": names[0]}
        if loop.has_test:
            self._add(names[1], loop.bodies[1], range(len(loop.bodies[1].inputs)), 1)
            head = {"while": names[1], "do": names[0]}
        options = {
            "over": _names(scanned) if scanned else None,
            "max_rounds" if loop.has_test else "length": loop.length,
            "limit": limit[0].name if limit else None,
            "rounds": loop.rounds,
            "reverse": loop.is_reversed or None,
        }
        stated = {key: value for key, value in options.items() if value is not None}
        return {**head, "in": _names([*carried, *captures]), **stated}

    def _add(self, name: str, body: Function, order: Sequence[int], output_count: int) -> None:
        taken: set[str] = set()
        names = NameSupply(taken)

        def distinct(value: Value) -> Value:
            taken.add(own := names.fresh(value.name) if value.name in taken else value.name)
            return Value(own, value.spec)

        body = body.clone(distinct)
        arguments, results = body.arguments, tuple(y.name for y in body.outputs.values())
        block = {
            "inputs": tuple(arguments[position].name for position in order),
            "nodes": self.nodes(body),
            "outputs": results[:output_count],
        }
        if results[output_count:]:
            block["collect"] = results[output_count:]
        self.written[name] = _escaped(block)


def _escaped(data: Any) -> Any:
    """In a block, `$` begins the name of an argument."""
    if isinstance(data, dict):
        return type(data)({key: _escaped(value) for key, value in data.items()})
    if isinstance(data, list | tuple):
        return (list if isinstance(data, list) else tuple)(map(_escaped, data))
    return data.replace("$", "$$") if isinstance(data, str) else data


def _node(node: Node) -> _FlowMap:
    operation, inputs, outputs = node
    if operation.is_view:
        name, arguments = operation.serialise()
        return _FlowMap({"view": name, "in": _names(inputs), "out": _names(outputs), **arguments})
    forward = operation.forward
    if registered.get(forward.name) is not type(forward):
        raise FileError(f"{node.title}: command {forward.name!r} must be registered to be saved")
    # Trailing empty operands stay if a slot is variadic, since the list's length gives its size.
    if not any(slots.is_variadic(slots.parse(side)) for side in (forward.inputs, forward.outputs)):
        inputs, outputs = _trim_empty(inputs), _trim_empty(outputs)
    out = _names(outputs)
    if not _infers_outputs(operation, node):
        out = _unwrap_single([s and _FlowMap(name=s.name, **_spec(s.spec)) for s in outputs])
    head = {"cmd": forward.name} | ({"backward": True} if operation.is_backward else {})
    return _FlowMap({**head, "in": _names(inputs), "out": out, **forward.explicit_params})


def _infers_outputs(command: Command, node: Node) -> bool:
    inputs, outputs = specs_of(node.inputs), specs_of(node.outputs)
    with contextlib.suppress(Error):
        return command.resolve(inputs, [spec and True for spec in outputs]).outputs == outputs
    return False


def _trim_empty(values: tuple[Value | None, ...]) -> tuple[Value | None, ...]:
    return _trim_empty(values[:-1]) if values and values[-1] is None else values


def _names(values: Sequence[Value | None]) -> object:
    return _unwrap_single([value and value.name for value in values])


def _unwrap_single(entries: Sequence[object]) -> object:
    return entries[0] if len(entries) == 1 and entries[0] else entries


def _outputs(outputs: Mapping[str, Value]) -> object:
    sources = {name: value.name for name, value in outputs.items()}
    return tuple(sources) if all(name == source for name, source in sources.items()) else sources


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True


# Quote the names that either nnc's reader or a YAML 1.1 reader would take for something else.
_Dumper.add_implicit_resolver("!not-text", document.NOT_TEXT, None)
_Dumper.add_representer(Dim, lambda dumper, size: dumper.represent_str(str(size)))
_Dumper.add_representer(
    _FlowMap, lambda dumper, line: dumper.represent_mapping("tag:yaml.org,2002:map", line, True)
)
_Dumper.add_representer(
    tuple, lambda dumper, row: dumper.represent_sequence("tag:yaml.org,2002:seq", row, True)
)


def _dump(sections: Mapping[str, object]) -> bytes:
    text: bytes = yaml.dump(
        sections, None, _Dumper, encoding="utf-8", allow_unicode=True, sort_keys=False, width=2**30
    )
    return text

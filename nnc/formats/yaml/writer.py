"""Writes a graph as YAML, one line for each node, with its weights beside it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from nnc.formats.data.arrays import write_safetensors
from nnc.formats.data.conversion import widened
from nnc.formats.yaml import blocks, document, pairs
from nnc.formats.yaml.syntax import VERSION
from nnc.formats.yaml.variables import literal
from nnc.ir.function import Function
from nnc.ir.nodes import Node, specs_of
from nnc.ir.values import Kind, Value, variable_of

_MOST_INLINE_ELEMENTS = 16
_RESERVED_BY_SAFETENSORS = "__metadata__"


def write_graph(function: Function, path: Path) -> None:
    if path.suffix.lower() in (".safetensors", ".npz", ".onnx"):
        raise FileError(f"{path}: a graph is saved as YAML, so name the file .yaml")
    with files.attempt("write it", path):
        weights: dict[str, Array] = {}
        sections = {
            "inputs": {name: _input(function, name) for name in function.inputs},
            **_variables(function, weights),
            "nodes": [_node(node) for node in function.nodes],
        }
        rest = _dump({key: section for key, section in sections.items() if section})
        rest += _dump({"outputs": _outputs(function.outputs)})

        def contents(weights_name: str | None) -> bytes:
            header = {"nnc": VERSION} | ({"weights": weights_name} if weights_name else {})
            return _dump(header) + rest

        # What is beyond the reader's limits must not replace a file that it can read.
        blocks.expand(document.parse(contents(None), str(path)).table())
        if weights:
            stem = path.stem if path.suffix.lower() in (".yaml", ".yml") else path.name
            metadata = pairs.metadata_for(contents(f"{stem}.safetensors"))
            write_weights = functools.partial(write_safetensors, arrays=weights, metadata=metadata)
            files.write_pair(path, contents, path.with_name(f"{stem}.safetensors"), write_weights)
        else:
            files.write_whole(path, lambda draft: draft.write_bytes(contents(None)))


class _Line(dict[str, Any]):
    """A mapping that is written on one line, as tuples are."""


def _variables(function: Function, weights: dict[str, Array]) -> dict[str, dict[str, _Line]]:
    """Declare every variable, used or not, and put in `weights` those that are not spelled out."""
    sections: dict[str, dict[str, _Line]] = {"parameters": {}, "constants": {}}
    for value in function.variables:
        name, array = value.name, variable_of(value).tensor.to("cpu").numpy()
        is_parameter = value.kind is Kind.PARAMETER
        fields = None if is_parameter else _inline(array, value.dtype)
        if fields is None:
            fields, key = _spec(value.spec), name
            while name == _RESERVED_BY_SAFETENSORS and key in function.values:
                key = fields["from"] = f"{key}_"
            weights[key] = array
        if is_parameter and not value.trainable:
            fields["trainable"] = False
        sections["parameters" if is_parameter else "constants"][name] = fields
    return sections


def _inline(array: Array, dtype: DType) -> _Line | None:
    """A small constant as text, if that gives back every bit."""
    if not 0 < array.size <= _MOST_INLINE_ELEMENTS:
        return None
    # Through text, which is the shortest that names each value in its own dtype.
    data = (widened(array).astype(str).astype(np.float64) if dtype.is_float else array).tolist()
    if literal(data, dtype).numpy().tobytes() != array.tobytes():
        return None
    return _Line(data=data, dtype=dtype.value)


def _input(function: Function, name: str) -> _Line:
    stated = function.preprocessing[name]._asdict() if name in function.preprocessing else {}
    present = {key: value for key, value in stated.items() if value is not None}
    return _Line(_spec(function.inputs[name].spec) | present)


def _spec(spec: Spec) -> _Line:
    dtype = {} if spec.dtype is DType.FLOAT32 else {"dtype": spec.dtype.value}
    return _Line(shape=spec.shape, **dtype)


def _node(node: Node) -> _Line:
    operation, inputs, outputs = node
    if operation.is_view:
        name, arguments = operation.serialise()
        return _Line({"view": name, "in": _names(inputs), "out": _names(outputs), **arguments})
    forward = operation.forward
    if registered.get(forward.name) is not type(forward):
        raise FileError(f"{node.title}: command {forward.name!r} must be registered to be saved")
    # The length of a list tells how many operands a variadic slot has.
    if not any(slots.is_variadic(slots.parse(side)) for side in (forward.inputs, forward.outputs)):
        inputs, outputs = _trimmed(inputs), _trimmed(outputs)
    out = _names(outputs)
    if not _infers_outputs(operation, node):
        out = _lone([s and _Line(name=s.name, **_spec(s.spec)) for s in outputs])
    head = {"cmd": forward.name} | ({"backward": True} if operation.is_backward else {})
    return _Line({**head, "in": _names(inputs), "out": out, **forward.explicit_params})


def _infers_outputs(command: Command, node: Node) -> bool:
    inputs, outputs = specs_of(node.inputs), specs_of(node.outputs)
    with contextlib.suppress(Error):
        return command.resolve(inputs, [spec and True for spec in outputs]).outputs == outputs
    return False


def _trimmed(values: tuple[Value | None, ...]) -> tuple[Value | None, ...]:
    return _trimmed(values[:-1]) if values and values[-1] is None else values


def _names(values: Sequence[Value | None]) -> object:
    return _lone([value and value.name for value in values])


def _lone(entries: Sequence[object]) -> object:
    return entries[0] if len(entries) == 1 and entries[0] else entries


def _outputs(outputs: Mapping[str, Value]) -> object:
    sources = {name: value.name for name, value in outputs.items()}
    return tuple(sources) if all(name == source for name, source in sources.items()) else sources


if TYPE_CHECKING:
    _SafeDumper = yaml.SafeDumper
else:
    _SafeDumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


class _Dumper(_SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


# On top of YAML 1.1's rules, so that names are quoted for other tools as well as for the reader.
_Dumper.add_implicit_resolver("!not-text", document.NOT_TEXT, None)
_Dumper.add_representer(Dim, lambda dumper, size: dumper.represent_str(str(size)))
_Dumper.add_representer(
    _Line, lambda dumper, line: dumper.represent_mapping("tag:yaml.org,2002:map", line, True)
)
_Dumper.add_representer(
    tuple, lambda dumper, row: dumper.represent_sequence("tag:yaml.org,2002:seq", row, True)
)


def _dump(sections: Mapping[str, object]) -> bytes:
    if not sections:
        return b""
    text: bytes = yaml.dump(
        sections, None, _Dumper, encoding="utf-8", allow_unicode=True, sort_keys=False, width=2**30
    )
    return text

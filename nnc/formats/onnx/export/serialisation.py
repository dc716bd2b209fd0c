"""Turns emitted operators into protobuf messages, all but the initializers."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnc.core.dtypes import as_dtype
from nnc.formats.onnx.export.emitter import OnnxGraph, OnnxNode, OnnxValue
from nnc.formats.onnx.model_file import code_of
from nnc.formats.onnx.protos import AttributeProto, GraphProto, ModelProto, ValueInfoProto

# The first opset of each version of the file format. Runtimes refuse a version newer than theirs.
_IR_VERSIONS = {14: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13}
_FIELDS = {int: ("INT", "i"), float: ("FLOAT", "f"), bytes: ("STRING", "s")}


def serialise(graph: OnnxGraph, opset: int, title: str) -> tuple[ModelProto, list[OnnxValue]]:
    """Returns the model, and the values that it needs as initializers."""
    initializers = [value for value in dict.fromkeys(graph.values_read()) if value.stored]
    version = max(number for first, number in _IR_VERSIONS.items() if first <= opset)
    model = ModelProto(ir_version=version, producer_name="nnc")
    writer = _Writer([*graph.inputs, *graph.outputs, *initializers])
    writer.fill(model.graph, graph, title.encode(errors="replace").decode(), is_main=True)
    model.opset_import.add(domain="", version=opset)
    for domain in sorted(writer.domains - {""}):
        model.opset_import.add(domain=domain, version=1)
    return model, initializers


class _Writer:
    def __init__(self, public: list[OnnxValue]) -> None:
        """The `public` values have the first claim to their names."""
        self.domains: set[str] = set()
        self._named: set[OnnxValue] = set()
        self._taken: set[str] = set()
        self._numbers = defaultdict[str, Iterator[int]](lambda: itertools.count(1))
        for value in public:
            self._name(value)

    def fill(self, proto: GraphProto, graph: OnnxGraph, title: str, is_main: bool = False) -> None:
        proto.name = title
        for value in graph.inputs:
            self._describe(proto.input.add(), value, is_main)
        for node in graph.nodes:
            self._add_node(proto, node)
        for value in graph.outputs:
            self._describe(proto.output.add(), value, is_main)

    def _name(self, value: OnnxValue, operator: str = "argument") -> str:
        """Gives a name that no other value has, as ONNX demands even across sub-graphs."""
        if value not in self._named:
            stem = value.name or operator
            while not value.name or value.name in self._taken:
                value.name = f"{stem}_{next(self._numbers[stem])}"
            self._named.add(value)
            self._taken.add(value.name)
        return value.name

    def _describe(self, proto: ValueInfoProto, value: OnnxValue, names_sizes: bool) -> None:
        """A body leaves its sizes unnamed, since a runtime takes equal names for equal sizes."""
        proto.name = self._name(value)
        tensor = proto.type.tensor_type
        tensor.elem_type = code_of(value.dtype)
        tensor.shape.SetInParent()
        for size in value.shape:
            if isinstance(size, int):
                tensor.shape.dim.add(dim_value=size)
            else:
                tensor.shape.dim.add(dim_param=str(size) if names_sizes else None)

    def _add_node(self, graph: GraphProto, node: OnnxNode) -> None:
        domain, _, operator = node.operator.rpartition(".")
        self.domains.add(domain)
        proto = graph.node.add(op_type=operator, domain=domain or None)
        proto.input.extend(self._name(x) if x else "" for x in node.inputs)
        proto.output.extend(self._name(y, operator) for y in node.outputs)
        proto.name = proto.output[0]
        for name, value in node.attributes.items():
            self._set(proto.attribute.add(name=name), value)
        if domain:  # ONNX's shape inference does not know this operator
            self._describe(graph.value_info.add(), node.outputs[0], names_sizes=False)

    def _set(self, proto: AttributeProto, value: Any) -> None:
        if isinstance(value, OnnxGraph):
            proto.type = AttributeProto.GRAPH
            self.fill(proto.g, value, proto.name)
        elif isinstance(value, np.ndarray):
            proto.type = AttributeProto.TENSOR
            proto.t.dims.extend(value.shape)
            proto.t.data_type, proto.t.raw_data = code_of(as_dtype(value.dtype)), value.tobytes()
        elif isinstance(value, list):
            entries = list(map(_plain, value))
            kind = f"{_FIELDS[type(entries[0])][0]}S"
            proto.type = getattr(AttributeProto, kind)
            getattr(proto, kind.lower()).extend(entries)
        else:
            kind, field = _FIELDS[type(value := _plain(value))]
            proto.type = getattr(AttributeProto, kind)
            setattr(proto, field, value)


def _plain(value: str | float) -> bytes | float:
    return value.encode() if isinstance(value, str) else value + 0  # a bool becomes an int

"""Gives the dimensions of a model's inputs names that a graph can compute with."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Hashable, Iterable

import onnx

from nnc.core import dims
from nnc.core.errors import DTypeError, ShapeError
from nnc.core.shapes import Shape, Spec
from nnc.formats.onnx.protos import dtype_of

_WORDS = {"+": " plus ", "-": " minus ", "*": " times ", "/": " over "}
# Converters write these for a size that they do not know, without meaning one and the same size.
_ANONYMOUS = ("", "?", "-1", "None")


class Dimensions:
    """To ONNX, even "past + 1" is only a name, and exporters use it for other lengths too."""

    def __init__(self, inputs: Iterable[onnx.ValueInfoProto]) -> None:
        given = (size.dim_param for value in inputs for size in value.type.tensor_type.shape.dim)
        self._names: dict[Hashable, str] = {
            text: text for text in given if text not in _ANONYMOUS and text == _identifier(text)
        }

    def spec_of(self, value: onnx.ValueInfoProto) -> Spec:
        if not value.type.HasField("tensor_type"):
            raise DTypeError(f"only tensors are supported, found {value.type.WhichOneof('value')}")
        declared = value.type.tensor_type
        dtype = dtype_of(declared.elem_type)
        if not declared.HasField("shape"):
            raise ShapeError("the rank must be known, but the model gives no shape")
        return Spec(self._shape(value.name, declared.shape), dtype)

    def _shape(self, owner: str, declared: onnx.TensorShapeProto) -> Shape:
        shape: list[dims.Size] = []
        for axis, size in enumerate(declared.dim):
            if size.HasField("dim_value") and size.dim_value >= 0:
                shape.append(size.dim_value)
            elif size.dim_param in _ANONYMOUS:
                shape.append(self._named((owner, axis), f"{owner}_{axis}"))
            else:
                shape.append(self._named(size.dim_param, size.dim_param))
        return tuple(shape)

    def _named(self, key: Hashable, text: str) -> dims.Size:
        if key not in self._names:
            name = _identifier(text)
            while name in self._names.values():
                name += "_"
            self._names[key] = name
        return dims.parse(self._names[key])


def _identifier(text: str) -> str:
    if dims.is_name(text) and unicodedata.is_normalized("NFKC", text):
        return text
    name = "_".join(re.findall(r"\w+", text.translate(str.maketrans(_WORDS)), re.ASCII))
    return name if dims.is_name(name) else f"size_{name}"

"""Converts the declared types of a model's inputs to specs, with a name for each open dimension."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Hashable, Iterable

from nnc.core import dims
from nnc.core.errors import DTypeError, ShapeError
from nnc.core.shapes import Spec
from nnc.formats.onnx.model_file import dtype_of
from nnc.formats.onnx.protos import TensorShapeProto, ValueInfoProto

_WORDS = {"+": " plus ", "-": " minus ", "*": " times ", "/": " over "}
# Converters write these for an unknown size. Two occurrences need not be the same size.
_ANONYMOUS = ("", "?", "-1", "None")


class InputSpecs:
    """Maps each `dim_param` to a distinct identifier.

    To ONNX, even "past + 1" is only a name, and exporters reuse it for other lengths. So it is
    never parsed as an expression.
    """

    def __init__(self, inputs: Iterable[ValueInfoProto]) -> None:
        given = (size.dim_param for value in inputs for size in value.type.tensor_type.shape.dim)
        self._names: dict[Hashable, str] = {
            text: text for text in given if text not in _ANONYMOUS and text == _identifier(text)
        }

    def spec_of(self, value: ValueInfoProto) -> Spec:
        if not value.type.HasField("tensor_type"):
            raise DTypeError(f"only tensors are supported, found {value.type.WhichOneof('value')}")
        declared = value.type.tensor_type
        dtype = dtype_of(declared.elem_type)
        if not declared.HasField("shape"):
            raise ShapeError("the rank must be known, but the model gives no shape")
        sizes = enumerate(declared.shape.dim)
        return Spec(tuple(self._size(value.name, axis, size) for axis, size in sizes), dtype)

    def _size(self, owner: str, axis: int, size: TensorShapeProto.Dimension) -> dims.Size:
        if size.HasField("dim_value") and size.dim_value >= 0:
            return size.dim_value
        is_anonymous = size.dim_param in _ANONYMOUS
        key = (owner, axis) if is_anonymous else size.dim_param
        if key not in self._names:
            name = _identifier(f"{owner}_{axis}" if is_anonymous else size.dim_param)
            while name in self._names.values():
                name += "_"
            self._names[key] = name
        return dims.parse(self._names[key])


def _identifier(text: str) -> str:
    if dims.is_name(text) and unicodedata.is_normalized("NFKC", text):
        return text
    name = "_".join(re.findall(r"\w+", text.translate(str.maketrans(_WORDS)), re.ASCII))
    return name if dims.is_name(name) else f"size_{name}"

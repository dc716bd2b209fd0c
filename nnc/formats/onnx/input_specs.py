"""Converts the declared types of a model's inputs to specs, with a name for each open dimension."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Hashable, Iterable

from nnc.core import dims
from nnc.core.errors import DTypeError, ShapeError
from nnc.core.shapes import Spec
from nnc.formats.onnx.model_file import held_as
from nnc.formats.onnx.protos import TensorShapeProto, ValueInfoProto

_WORDS = {"+": " plus ", "-": " minus ", "*": " times ", "/": " over "}
# Converters write these for an unknown size. Two occurrences need not be the same size.
_ANONYMOUS = ("", "?", "-1", "None")
# These say no more than that a size varies, but their first occurrence keeps them as its name.
_PLACEHOLDER = re.compile(
    r"\W+|_+|(?:dyn|dynamic|unk|unknown|undefined|any|none|null|var|variable)"
    r"[_ -]?(?:dim|dimension|axis|axes|size|shape)?",
    re.IGNORECASE,
)


class InputSpecs:
    """Maps each `dim_param` to a distinct identifier.

    To ONNX, even "past + 1" is only a name, and exporters reuse it for other lengths. So it is
    never parsed as an expression. A placeholder such as "*" or "dynamic" is not even a name: each
    of its occurrences is a size of its own.
    """

    def __init__(self, inputs: Iterable[ValueInfoProto]) -> None:
        declared = {v.name: [n.dim_param for n in v.type.tensor_type.shape.dim] for v in inputs}
        given = [text for texts in declared.values() for text in texts]
        self._placeholders = set(filter(_PLACEHOLDER.fullmatch, given))
        # No network needs a batch that is as large as its images are high or its sequences long.
        self._placeholders.update(t[0] for t in declared.values() if len(t) > 2 and t[0] in t[2:])
        self._first_places: dict[str, tuple[str, int]] = {}
        self._names: dict[Hashable, str] = {
            text: text for text in given if text not in _ANONYMOUS and text == _identifier(text)
        }

    def spec_of(self, value: ValueInfoProto) -> Spec:
        if not value.type.HasField("tensor_type"):
            raise DTypeError(f"only tensors are supported, found {value.type.WhichOneof('value')}")
        declared = value.type.tensor_type
        dtype = held_as(declared.elem_type)
        if not declared.HasField("shape"):
            raise ShapeError("the rank must be known, but the model gives no shape")
        sizes = enumerate(declared.shape.dim)
        return Spec(tuple(self._size(value.name, axis, size) for axis, size in sizes), dtype)

    def _size(self, owner: str, axis: int, size: TensorShapeProto.Dimension) -> dims.Size:
        if size.HasField("dim_value") and size.dim_value >= 0:
            return size.dim_value
        text, place = size.dim_param, (owner, axis)
        is_anonymous = text in _ANONYMOUS or (
            text in self._placeholders and self._first_places.setdefault(text, place) != place
        )
        key = place if is_anonymous else text
        if key not in self._names:
            name = _identifier(f"{owner}_{axis}" if is_anonymous else text)
            while name in self._names.values():
                name += "_"
            self._names[key] = name
        return dims.parse(self._names[key])


def _identifier(text: str) -> str:
    if dims.is_name(text) and unicodedata.is_normalized("NFKC", text):
        return text
    name = "_".join(re.findall(r"\w+", text.translate(str.maketrans(_WORDS)), re.ASCII))
    return name if dims.is_name(name) else f"size_{name}"

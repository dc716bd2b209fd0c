"""The inputs, outputs and attributes of each supported operator, in each opset.

`schemas.json` holds what `onnx.defs` says of them, which spares every load the import of the onnx
package (see `protos`). ONNX Runtime's own operators come from its schemas in the same way.
`python -m tests.onnx.test_schemas` writes the file, and tests check it.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

NEWEST_OPSET = 29
"""A later opset may give an operator a meaning that its converter does not know."""
TABLE = Path(__file__).with_suffix(".json")


class Attribute(NamedTuple):
    type: str
    """The name of an `AttributeProto.AttributeType`."""
    required: bool = False
    default: Any = None


class Slots(NamedTuple):
    """The inputs or outputs of an operator. The last name also stands for any further ones."""

    least: int
    most: int
    names: Sequence[str]
    optional: Sequence[str] = ()

    def name(self, position: int) -> str:
        return self.names[min(position, len(self.names) - 1)]


class Schema(NamedTuple):
    since_version: int
    """The opset in which the operator last changed."""
    inputs: Slots
    outputs: Slots
    attributes: Mapping[str, Attribute]


@functools.lru_cache(maxsize=1024)
def find_schema(operator: str, opset: int) -> Schema | None:
    for versions, inputs, outputs, attributes in reversed(_table().get(operator, [])):
        if reached := [version for version in versions if version <= opset]:
            declared = {name: Attribute(*fields) for name, fields in attributes.items()}
            return Schema(reached[-1], Slots(*inputs), Slots(*outputs), declared)
    return None


@functools.cache
def _table() -> Mapping[str, Any]:
    table: Mapping[str, Any] = json.loads(TABLE.read_bytes())
    return table

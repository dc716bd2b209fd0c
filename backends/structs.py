"""Fills in the C structs that kernels take, and notes which of their fields are traced numbers."""

from __future__ import annotations

import functools
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

from nnc.core.traced import Traced
from nnc.native import CData, ffi


class TracedField(NamedTuple):
    offset: int
    ctype: CData
    number: Traced


Structs: TypeAlias = dict[CData, list[TracedField]]
# While a lowering is traced, this collects its structs, each with its traced fields.
traced_structs: ContextVar[Structs | None] = ContextVar("traced_structs", default=None)


def new_struct(name: str, fields: object) -> CData:
    pointer = f"{name} *"
    if (structs := traced_structs.get()) is None:
        return ffi.new(pointer, fields)
    found: list[TracedField] = []
    struct = ffi.new(pointer, _plain(fields, ffi.typeof(pointer).item, 0, found))
    structs[struct] = found
    return struct


def _plain(value: Any, ctype: CData, offset: int, found: list[TracedField]) -> Any:
    """Replaces each traced number in an initialiser by its value, and adds it to `found`."""
    if type(value) is Traced:
        found.append(TracedField(offset, ctype, value))
        return value.value
    if not isinstance(value, dict | list | tuple):
        return value
    if ctype.kind == "array":
        item, size = ctype.item, ffi.sizeof(ctype.item)
        return [_plain(each, item, offset + i * size, found) for i, each in enumerate(value)]
    members = _members(ctype)
    pairs = value.items() if isinstance(value, dict) else zip(members, value, strict=False)
    return {
        name: _plain(each, members[name].type, offset + members[name].offset, found)
        for name, each in pairs
    }


@functools.cache
def _members(struct: CData) -> dict[str, CData]:
    return dict(struct.fields)

"""How graph files spell dtypes and views, in both directions."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import get_args

from nnc.commands.framework.fields import Parameter
from nnc.commands.framework.parameters import OptionalDType
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.dtypes import DType, as_dtype
from nnc.core.errors import ParameterError, ShapeError, brief, suggestion
from nnc.core.shapes import IndexEntry
from nnc.formats.yaml.document import Entry, Table
from nnc.ir.views import VIEWS, View

VERSION = 1

# As safetensors and ccv abbreviate them.
_ABBREVIATIONS = {
    DType.FLOAT16: ("f16", "16f"),
    DType.BFLOAT16: ("bf16", "16bf"),
    DType.FLOAT32: ("f32", "32f"),
    DType.FLOAT64: ("f64", "64f"),
    DType.INT8: ("i8", "8s"),
    DType.UINT8: ("u8", "8u"),
    DType.INT32: ("i32", "32s"),
    DType.INT64: ("i64", "64s"),
}
SHORT_DTYPES = {short: dtype for dtype, shorts in _ABBREVIATIONS.items() for short in shorts}
_INTEGER = re.compile("[-+]?[0-9]{1,100}")
_WORDS: Mapping[str, IndexEntry] = {"...": ..., "None": None}


def read_dtype(entry: Entry) -> DType:
    name = entry.name().lower()
    with entry.blame():
        return as_dtype(SHORT_DTYPES.get(name, name))


def is_dtype(parameter: Parameter) -> bool:
    """Whether a command's parameter names a dtype, which a file may then spell as any other."""
    return parameter.convert is get_args(OptionalDType)[1]


def read_view(node: Table) -> View:
    name = node["view"].name()
    if name not in VIEWS:
        raise node["view"].error(f"unknown view {brief(name)}{suggestion(name, VIEWS)}")
    fields = dataclasses.fields(VIEWS[name])
    node.only("view", "in", "out", *(field.name for field in fields))
    arguments = {
        field.name: node[field.name].value
        for field in fields
        if field.name in node or field.default is dataclasses.MISSING
    }
    with node.blame():
        if "index" in arguments:
            arguments["index"] = _parse_index(arguments["index"])
        return VIEWS[name](**arguments)


def _parse_index(index: object) -> tuple[IndexEntry, ...]:
    if type(index) not in (int, str):
        raise ParameterError(f'index must be text like ":, 1:3", found {brief(index)}', "index")
    parts = _split_entries(str(index)) if str(index).strip() else ()
    return tuple(_parse_index_entry(part.strip()) for part in parts)


def _split_entries(index: str) -> Iterator[str]:
    """Commas within brackets belong to a size, such as "min(n, 8)"."""
    start = depth = 0
    for mark in re.finditer("[(),]", index):
        depth += {"(": 1, ")": -1, ",": 0}[mark[0]]
        if mark[0] == "," and not depth:
            yield index[start : mark.start()]
            start = mark.end()
    yield index[start:]


def _parse_index_entry(text: str) -> IndexEntry:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if text.count(":") in (1, 2):
        with contextlib.suppress(ShapeError):
            return slice(*(_parse_bound(bound.strip()) for bound in text.split(":")))
    raise ParameterError(
        f"an index holds numbers, start:stop:step, ... and None, found {brief(text)}", "index"
    )


def _parse_bound(text: str) -> Size | None:
    return int(text) if _INTEGER.fullmatch(text) else dims.parse(text) if text else None

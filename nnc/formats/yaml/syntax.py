"""Parses the values in a graph file: dtypes, shapes, commands, views and slice notation."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from nnc.commands.framework.base import Command, Forward
from nnc.commands.framework.fields import Parameter
from nnc.commands.framework.parameters import OptionalDType
from nnc.commands.framework.registry import declaration_of
from nnc.core import dims
from nnc.core.dtypes import DType, as_dtype
from nnc.core.errors import ParameterError, ShapeError, brief, suggestion
from nnc.core.shapes import IndexEntry, Shape, as_shape
from nnc.formats.yaml import limits
from nnc.formats.yaml.document import NOT_TEXT, Entry, Map
from nnc.ir.views import VIEWS, View

VERSION = 1

# The abbreviations that safetensors and ccv use.
_ABBREVIATIONS = {
    DType.FLOAT16: ("f16", "16f"),
    DType.BFLOAT16: ("bf16", "16bf"),
    DType.FLOAT32: ("f32", "32f"),
    DType.FLOAT64: ("f64", "64f"),
    DType.INT8: ("i8", "8s"),
    DType.UINT8: ("u8", "8u"),
    DType.INT16: ("i16", "16s"),
    DType.UINT16: ("u16", "16u"),
    DType.UINT32: ("u32", "32u"),
    DType.UINT64: ("u64", "64u"),
    DType.INT32: ("i32", "32s"),
    DType.INT64: ("i64", "64s"),
}
SHORT_DTYPES = {short: dtype for dtype, shorts in _ABBREVIATIONS.items() for short in shorts}
_LEADING_ZEROS = re.compile(r"(?<![\w.])0+(?=[0-9])")
_INDEX_KEYWORDS: Mapping[str, IndexEntry] = {"...": ..., "None": None}


def read_dtype(entry: Entry) -> DType:
    name = entry.name().lower()
    with entry.locate_errors():
        return as_dtype(SHORT_DTYPES.get(name, name))


def is_dtype(parameter: Parameter) -> bool:
    """Returns True if a command's parameter is a dtype, so that a file may abbreviate it."""
    return parameter.convert is get_args(OptionalDType)[1]


def computed(value: Any) -> Any:
    """Replaces text that is arithmetic on numbers, such as "2*3 + 1", by its result."""
    if isinstance(value, list):
        return list(map(computed, value))
    is_short = isinstance(value, str) and len(value) <= limits.TEMPLATE_CHARACTERS
    number = _arithmetic(value) if is_short else None
    return value if number is None else number


@functools.lru_cache(maxsize=1024)
def _arithmetic(text: str) -> object:
    # A number alone is text only if it was quoted, and then it is meant as text.
    if not NOT_TEXT.match(text) and any(map(str.isdigit, text)):
        with contextlib.suppress(ShapeError):
            return dims.parse(text, sizes={})
    return None


def read_count(entry: Entry) -> int:
    """Reads a whole number that is not negative, or arithmetic that gives one."""
    count = computed(entry.value)
    return count if type(count) is int and 0 <= count < 2**63 else entry.count()


def read_shape(entry: Entry) -> Shape:
    with entry.locate_errors():
        return as_shape(entry.value)


def read_operation(node: Map) -> Command | View:
    if "cmd" not in node:
        if "view" in node:
            return _read_view(node)
        raise node.error(
            f"a node needs 'cmd', 'view' or 'block', found {brief(list(node.pairs))}; a branch or "
            "loop has 'cond', 'case', 'while' or 'scan'"
        )
    command = read_command(node, ("cmd", "in", "out", "backward"))
    is_backward = "backward" in node and node["backward"].flag()
    with node.locate_errors():
        return command.backward if is_backward else command


def read_command(node: Map, other_keys: Sequence[str]) -> Forward:
    """Reads the command that `cmd` names. All keys but `other_keys` are its parameters."""
    name = node["cmd"].name()
    with node["cmd"].locate_errors():
        declaration = declaration_of(name)
    known = [*declaration.parameters, *other_keys]
    for text, (key, _) in node.pairs.items():
        if text not in known:
            message = f"{name}: unknown parameter {brief(text)}{suggestion(text, known)}"
            raise ParameterError(message, text).within(key.place)
    values = node.values_except(other_keys)
    for text, value in values.items():
        if isinstance(value, str) and is_dtype(declaration.parameters[text]):
            values[text] = read_dtype(node[text])
    with node.locate_errors():
        return _with_arithmetic(declaration, values)


def _with_arithmetic(declaration: type[Forward], values: dict[str, Any]) -> Forward:
    """Computes text such as "2-1" only if its parameter refuses it, since some take text."""
    try:
        return declaration(**values)
    except ParameterError as error:
        name = error.parameter
        if name is None or name not in values or repr(computed(values[name])) == repr(values[name]):
            raise
    return _with_arithmetic(declaration, values | {name: computed(values[name])})


def _read_view(node: Map) -> View:
    name = node["view"].name()
    if name not in VIEWS:
        raise node["view"].error(f"unknown view {brief(name)}{suggestion(name, VIEWS)}")
    fields = dataclasses.fields(VIEWS[name])
    node.check_keys("view", "in", "out", *(field.name for field in fields))
    arguments = {
        field.name: computed(node[field.name].value)
        for field in fields
        if field.name in node or field.default is dataclasses.MISSING
    }
    with node.locate_errors():
        if "index" in arguments:
            if type(index := arguments["index"]) not in (int, str):
                message = f'index must be text like ":, 1:3", found {brief(index)}'
                raise ParameterError(message, "index")
            arguments["index"] = _parse_index(str(index))
        return VIEWS[name](**arguments)


@functools.lru_cache(maxsize=1024)  # A parse takes about 20 microseconds, and layers repeat theirs.
def _parse_index(index: str) -> tuple[IndexEntry, ...]:
    """Parses NumPy's slice notation, such as "..., 1:n + 1, None", as a Python subscript."""
    # Unlike Python, graph files allow leading zeros and every kind of white space.
    if not (text := _LEADING_ZEROS.sub("", " ".join(index.split()))):
        return ()
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        source = f"x[{text}\n,]".encode()  # The comma makes a tuple even of one entry.
        match ast.parse(source, mode="eval").body:
            case ast.Subscript(value=ast.Name(), slice=ast.Tuple(elts=entries)):
                return tuple(_index_entry(entry, source) for entry in entries)
    raise ParameterError(
        f"an index holds numbers, start:stop:step, ... and None, found {brief(text)}", "index"
    )


def _index_entry(node: ast.expr, source: bytes) -> IndexEntry:
    def text(part: ast.expr) -> str:
        return source[part.col_offset : part.end_col_offset].decode().removeprefix("+")

    if isinstance(node, ast.Slice):
        return slice(*(b and dims.parse(text(b)) for b in (node.lower, node.upper, node.step)))
    if text(node) in _INDEX_KEYWORDS:
        return _INDEX_KEYWORDS[text(node)]
    return int(str(computed(text(node))))

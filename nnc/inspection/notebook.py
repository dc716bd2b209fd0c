"""HTML views of tensors and graphs, for notebooks. They use no script and no style sheet."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from nnc.core import recording
from nnc.core.errors import printable
from nnc.core.shapes import format_shape
from nnc.core.tensor import Tensor
from nnc.inspection import text
from nnc.ir.control import ControlFlow
from nnc.ir.nodes import Node
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Value

if TYPE_CHECKING:
    from nnc.graph.graph import Graph

T = TypeVar("T")

# How many entries stay at each end of a long axis or list.
_ROWS, _COLUMNS, _MATRICES, _NODES = 6, 5, 2, 20
_LONGEST_TEXT = 80
# Translucent colours suit both light and dark themes.
_TINTS = {
    Kind.INPUT: "rgba(66,133,244,.2)",
    Kind.STATE: "rgba(244,160,0,.25)",
    Kind.PARAMETER: "rgba(160,90,220,.18)",
}
_OUTPUT = "rgba(52,168,83,.22)"
_FAINT = "opacity:.6"
_TABLE = '<table style="border-collapse:collapse;font-family:monospace;margin:4px 0">{}</table>'


def tensor_html(self: Tensor) -> str:
    """Shows the first and last matrices, rows and columns. It reads only those from a GPU."""
    *leading, _, _ = shape = (1,) * (2 - self.ndim) + self.shape
    details = "" if self.is_contiguous else f", strides {format_shape(self.strides)}"
    parts = [_heading("tensor", f"{self.layout.spec} on {self.device}{details}")]
    with recording.using(None):
        stack = self[(None,) * (len(shape) - self.ndim)]
        for number in _ends(range(math.prod(leading) if self.size else 0), _MATRICES):
            if number is None:
                parts.append("<div>⋮</div>")
                continue
            index = [number // math.prod(leading[a + 1 :]) % n for a, n in enumerate(leading)]
            corner = format_shape([*index, ":", ":"]) if leading else ""
            parts.append(_matrix(stack[tuple(index)], self.ndim, corner))
    return _frame(parts)


def _matrix(matrix: Tensor, rank: int, corner: str) -> str:
    columns = _ends(range(matrix.shape[1]), _COLUMNS)
    labels = [corner] * (rank > 1) + ["…" if column is None else column for column in columns]
    rows = [[_cell(label, "right", _FAINT) for label in labels]] if rank else []
    for row in _ends(range(matrix.shape[0]), _ROWS):
        cells = [_cell("⋮" if row is None else row, "right", _FAINT)] * (rank > 1)
        for column in columns:
            is_gap = row is None or column is None
            cells.append(_cell("…" if is_gap else _number(matrix[row, column]), "right"))
        rows.append(cells)
    return _table(rows)


def _number(element: Tensor) -> str:
    if not element.dtype.is_float:
        return str(element.item())
    return f"{element.astype('float64').item():.5g}"


def graph_html(self: Graph) -> str:
    """Lists the nodes as they are written. It compiles nothing, so a graph may be unfinished."""
    sizes = [self[name].spec.size for name in self.parameters]
    counts = f"{len(self.nodes):,} nodes, {sum(sizes):,} elements in {len(sizes):,} parameters"
    rows = [[_cell(label, style=_FAINT) for label in ("name", "type", "operation", "operands")]]
    for symbol in _ends([*self.inputs.values(), *self.states.values()], _NODES):
        tint = "" if symbol is None else _TINTS[symbol.kind]
        rows.append(_GAP if symbol is None else _row(symbol.name, symbol, symbol.kind, [], tint))
    rows += [_GAP if node is None else _node(node) for node in _ends(self.nodes, _NODES)]
    states = self.function().states.items() if self.states else ()
    for pair in _ends([(name, state.update) for name, state in states if state.update], _NODES):
        rows.append(_GAP if pair is None else _row(*pair, "update", [pair[1]], _TINTS[Kind.STATE]))
    for entry in _ends(list(self.outputs.items()), _NODES):
        rows.append(_GAP if entry is None else _row(*entry, "output", [entry[1]], _OUTPUT))
    return _frame([_heading(type(self).__name__.lower(), counts), _table(rows)])


def table_html(table: str) -> str:
    """Shows a table that was laid out for a terminal."""
    return _frame([f"<pre>{html.escape(table)}</pre>"])


def _node(node: Node[Symbol]) -> list[str]:
    operation = node.operation
    title = operation.title if isinstance(operation, ControlFlow) else repr(operation)
    if operation.is_view:
        name, arguments = operation.serialise()
        title = f"{name}({', '.join(f'{key}={value}' for key, value in arguments.items())})"
    names = ", ".join(text.abridged([value.name for value in node.results]))
    return _row(names, next(iter(node.results), None), title, node.operands)


def _row(
    name: str, value: Value | None, operation: str, operands: Sequence[Value], tint: str = ""
) -> list[str]:
    listed = ", ".join("…" if x is None else _operand(x) for x in _ends(operands, _COLUMNS))
    return [
        _cell(name, style=f"background:{tint}" if tint else ""),
        _cell("" if value is None else value.spec),
        _cell(operation),
        _td(listed, "left", ""),
    ]


def _operand(value: Value) -> str:
    """Names an operand. A parameter or constant has no row, so its type or value stands here."""
    if value.variable is None:
        return _escaped(value.name)
    if value.kind is Kind.CONSTANT and not value.ndim:
        with recording.using(None):
            return _number(value.variable.tensor)
    tint = f' style="background:{_TINTS[value.kind]}"' if value.kind in _TINTS else ""
    spec = f'<span style="{_FAINT}">{_escaped(format_shape(value.shape))}</span>'
    return f"<span{tint}>{_escaped(value.name)}</span>{spec}"


def _ends(entries: Sequence[T], count: int) -> list[T | None]:
    """Returns all entries, or `count` from each end with None between them."""
    if len(entries) <= 2 * count + 1:
        return [*entries]
    return [*entries[:count], None, *entries[-count:]]


def _escaped(value: Any) -> str:
    shown = printable(str(value))
    shown = shown if len(shown) <= _LONGEST_TEXT else f"{shown[:_LONGEST_TEXT]}…"
    # Notebooks would typeset text between two dollar signs as mathematics.
    return html.escape(shown).replace("$", "<span>$</span>")


def _cell(value: Any, align: str = "left", style: str = "") -> str:
    return _td(_escaped(value), align, style)


def _td(markup: str, align: str, style: str) -> str:
    return f'<td style="padding:1px 8px;text-align:{align};{style}">{markup}</td>'


def _table(rows: Iterable[Iterable[str]]) -> str:
    return _TABLE.format("".join(f"<tr>{''.join(cells)}</tr>" for cells in rows))


def _heading(kind: str, details: str) -> str:
    return f'<div style="font-family:monospace"><b>{_escaped(kind)}</b> {_escaped(details)}</div>'


def _frame(parts: Iterable[str]) -> str:
    return f'<div style="overflow-x:auto">{"".join(parts)}</div>'


_GAP = [_cell("⋮")]

"""Reads an input's values from a CSV file: selects its columns and parses their numbers.

Numbers may have a decimal point or a decimal comma, and thousands separators. The first number that
can be read in only one way decides the decimal mark for all the selected columns. Without such a
number, an ambiguous one such as `1,234` is an error.
"""

from __future__ import annotations

import array
import functools
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from nnc.core import shapes
from nnc.core.dtypes import Array, DType
from nnc.core.errors import ShapeError, brief
from nnc.core.shapes import Shape, Spec, format_shape
from nnc.formats.data.casting import cast_and_compare
from nnc.formats.data.csv_sniffer import CsvTable
from nnc.formats.files import attempt, check_readable
from nnc.ir.preprocessing import Columns

_BOOLEANS = {"true": "1", "false": "0"}
_SPECIAL = re.compile(r"[-+]?(inf|infinity|nan)")
_SPACERS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
# The thousands separators that may go with each decimal mark.
_THOUSANDS = {".": f",{_SPACERS}", ",": f".{_SPACERS}"}
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(\d+([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d{{1,4}})?"
        rf"|[-+]?[1-9]\d?\d?(?P<by>[{separators}])\d{{3}}((?P=by)\d{{3}})*([{mark}]\d*)?"
    )
    for mark, separators in _THOUSANDS.items()
}
_TO_PYTHON = {mark: str.maketrans(mark, ".", separators) for mark, separators in _THOUSANDS.items()}


def read_table(path: Path, name: str, spec: Spec, columns: Columns | None) -> Array:
    """Reads an input's values from its `columns`, or from the column called `name`, or from all."""
    check_readable(path)
    with attempt("read it as CSV", path):
        own = (name,) if _has_one_per_row(spec.shape) else ()
        names = columns["except"] if isinstance(columns, dict) else columns or own
        table = CsvTable(path.read_bytes(), str(path), names)
        chosen = _select_columns(table, columns or _implied_column(table, name, spec.shape))
        values = _NumberParser(table, chosen, spec.dtype).read()
    if isinstance(columns, dict):
        for warning in _exclusion_warnings(table, columns["except"], chosen, spec.shape):
            warnings.warn(f"{path}:{table.top_line}:1: input {name!r}: {warning}", stacklevel=1)
    rows, width = values.shape
    if (shape := _fit_shape(rows, width, spec.shape)) is None:
        advice = "; the input's `columns` can choose" if table.names else table.comma_advice
        raise ShapeError(
            f"{path}:{table.top_line}:1: a table of {rows} by {width} numbers does not suit "
            f"shape {format_shape(spec.shape)}{advice if width > 1 else ''}"
        )
    return values.reshape(shape)


def _has_one_per_row(shape: Shape) -> bool:
    return all(size == 1 for size in shape[1:])


def _implied_column(table: CsvTable, name: str, shape: Shape) -> Columns | None:
    """Returns the input's own name if it has one value a row and the table has several columns.

    The exception is a vector as long as a row, if no column has its name: a row may be all of it.
    """
    needs_one = _has_one_per_row(shape) and len(table.columns) > 1
    may_be_a_row = shape == (len(table.columns),) and not table.columns_named(name)
    return (name,) if table.names and needs_one and not may_be_a_row else None


def _select_columns(table: CsvTable, columns: Columns | None) -> list[int]:
    if isinstance(columns, tuple):
        return [table.column(name) for name in columns]
    names = columns["except"] if columns else ()
    excluded = {index for name in names for index in table.columns_named(name)}
    if not (chosen := [column for column in table.columns if column not in excluded]):
        raise table.error(table.top_line, 0, "no column is left to read")
    return chosen


def _exclusion_warnings(
    table: CsvTable, excluded: Sequence[str], chosen: Sequence[int], shape: Shape
) -> Iterator[str]:
    """Yields a warning for each sign that an excluded column, such as the label, was read anyway.

    The mere absence of such a column is normal, since data for inference has no labels.
    """
    if not table.names:
        if not all(isinstance(size, int) for size in shape[1:]):  # Else the shape check tells.
            yield f"there is no header to find {', '.join(excluded)} in, so every column is read"
        return
    for name in excluded:
        if not table.columns_named(name) and (meant := table.closest_name(name, chosen)):
            yield f"there is no column {name!r} to leave out, and {meant!r} is read: is it meant?"


def _fit_shape(rows: int, width: int, shape: Shape) -> tuple[int, ...] | None:
    """Tries one sample a row, then the table as the last two axes, then a vector and a scalar."""
    sample = [size for size in shape[1:] if isinstance(size, int)]
    for candidate in ((rows, *sample), (*[1] * (len(shape) - 2), rows, width), (width,), ()):
        if math.prod(candidate) == rows * width and not shapes.differ(candidate, shape):
            return candidate
    return None


class _NumberParser:
    def __init__(self, table: CsvTable, columns: Sequence[int], dtype: DType) -> None:
        self._table, self._columns, self._dtype = table, columns, dtype

    def read(self) -> Array:
        # Integers never pass through a float, which would round those of over 53 bits.
        parse = float if self._dtype.is_float else int
        code = "d" if self._dtype.is_float else "Q" if self._dtype is DType.UINT64 else "q"
        values: array.array[Any] = array.array(code)
        lines = []
        for line, cells in self._table.cells(self._columns):
            lines.append(line)
            try:
                values.fromlist(list(map(parse, self._fast_path(cells))))
            except (ValueError, OverflowError):
                for column, cell in zip(self._columns, cells, strict=True):
                    values.append(parse(self._parse_cell(line, column, cell)))
        numbers = np.asarray(values).reshape(len(lines), len(self._columns))
        result, changed = cast_and_compare(numbers, self._dtype)
        if changed.any():
            row, column = np.argwhere(changed)[0]
            message = f"{self._dtype} cannot hold {numbers[row, column]}"
            raise self._table.error(lines[row], self._columns[column], message)
        return result

    def _fast_path(self, cells: list[str]) -> list[str]:
        """Prepares a plain row for `float` or `int`.

        A ValueError from here or from them sends the row to the slower `_parse_cell`.
        """
        text = "".join(cells)
        if "." in text and self._decimal_mark(".") != ".":
            raise ValueError
        if "," in text and self._decimal_mark(",") == ",":
            return [cell.replace(",", ".") for cell in cells]
        return cells

    def _decimal_mark(self, text: str) -> str | None:
        """Returns the decimal mark to read `text` with, or None if that is ambiguous."""
        if self._first_clear_mark:
            return self._first_clear_mark[0]
        # Locales that use semicolons as delimiters use points as thousands separators.
        return None if "," in text or ("." in text and self._table.delimiter == ";") else "."

    @functools.cached_property
    def _first_clear_mark(self) -> tuple[str, int] | None:
        """The decimal mark and the line of the first number that has only one reading."""
        for line, cells in self._table.cells(self._columns):
            for cell in (cell for cell in cells if "." in cell or "," in cell):
                if len(marks := _possible_marks(_normalise(cell))) == 1:
                    return marks[0], line
        return None

    def _parse_cell(self, line: int, column: int, cell: str) -> Decimal:
        try:
            number = self._parse(_normalise(cell))
        except ValueError as fault:
            raise self._table.error(line, column, f"{brief(cell)} {fault}") from None
        if not self._dtype.is_float and not _fits_64_bits(number, self._dtype):
            raise self._table.error(line, column, f"{self._dtype} cannot hold {brief(cell)}")
        return number

    def _parse(self, text: str) -> Decimal:
        if _SPECIAL.fullmatch(text):
            return Decimal(text)
        if not (marks := _possible_marks(text)):
            raise ValueError("is not a number" if text else "is empty, where a number is due")
        if (mark := self._decimal_mark(text)) is None:
            whole, rest = re.split("[.,]", text)
            raise ValueError(
                f"may have a decimal {'comma' if ',' in text else 'point'} or a thousands "
                f"separator: write {whole}.{rest}0 or {whole}{rest}"
            )
        if self._first_clear_mark and mark not in marks:
            raise ValueError(f"has another decimal mark than line {self._first_clear_mark[1]}")
        return Decimal(text.translate(_TO_PYTHON[mark]))


def _normalise(cell: str) -> str:
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    return _BOOLEANS.get(text, text)


def _possible_marks(text: str) -> list[str]:
    return [mark for mark, number in _NUMBER_PATTERNS.items() if number.fullmatch(text)]


def _fits_64_bits(number: Decimal, dtype: DType) -> bool:
    low = 0 if dtype is DType.UINT64 else -(2**63)
    return number.is_finite() and low <= number < low + 2**64 and number == number.to_integral()

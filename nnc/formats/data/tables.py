"""The numbers in a CSV file, as any country writes them. What could mean two is refused."""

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
from nnc.core.shapes import Shape, Spec, spell
from nnc.formats.data.conversion import cast
from nnc.formats.data.sheets import Sheet
from nnc.formats.files import attempt, check_readable
from nnc.ir.preprocessing import Columns

_WORDS = {"true": "1", "false": "0"}
_SPECIAL = re.compile(r"[-+]?(inf|infinity|nan)")
_SPACERS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
# For each decimal mark, what may part the thousands.
_GROUPERS = {".": f",{_SPACERS}", ",": f".{_SPACERS}"}
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(\d+([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d{{1,4}})?"
        rf"|[-+]?[1-9]\d?\d?(?P<by>[{groupers}])\d{{3}}((?P=by)\d{{3}})*([{mark}]\d*)?"
    )
    for mark, groupers in _GROUPERS.items()
}
_TO_PLAIN = {mark: str.maketrans(mark, ".", groupers) for mark, groupers in _GROUPERS.items()}


def read_table(path: Path, name: str, spec: Spec, columns: Columns | None) -> Array:
    """The values for an input: those of its `columns`, of the column called `name`, or all."""
    check_readable(path)
    with attempt("read it as CSV", path):
        own = (name,) if _has_one_per_row(spec.shape) else ()
        names = columns["except"] if isinstance(columns, dict) else columns or own
        sheet = Sheet(path.read_bytes(), str(path), names)
        chosen = _chosen(sheet, columns or _own_column(sheet, name, spec.shape))
        values = _Numbers(sheet, chosen, spec.dtype).read()
    if isinstance(columns, dict):
        for doubt in _doubts(sheet, columns["except"], chosen, spec.shape):
            warnings.warn(f"{path}:{sheet.top_line}:1: input {name!r}: {doubt}", stacklevel=1)
    rows, width = values.shape
    if (shape := _arrangement(rows, width, spec.shape)) is None:
        advice = "; the input's `columns` can choose" if sheet.names else sheet.comma_advice
        raise ShapeError(
            f"{path}:{sheet.top_line}:1: a table of {rows} by {width} numbers does not suit "
            f"shape {spell(spec.shape)}{advice if width > 1 else ''}"
        )
    return values.reshape(shape)


def _has_one_per_row(shape: Shape) -> bool:
    return all(size == 1 for size in shape[1:])


def _own_column(sheet: Sheet, name: str, shape: Shape) -> Columns | None:
    """An input with one value for each row needs one column, unless a row can be all of it."""
    needs_one = _has_one_per_row(shape) and len(sheet.columns) > 1
    may_be_a_row = shape == (len(sheet.columns),) and not sheet.called(name)
    return (name,) if sheet.names and needs_one and not may_be_a_row else None


def _chosen(sheet: Sheet, columns: Columns | None) -> list[int]:
    if isinstance(columns, tuple):
        return [sheet.column(name) for name in columns]
    unwanted = {i for name in columns["except"] for i in sheet.called(name)} if columns else ()
    if not (chosen := [column for column in sheet.columns if column not in unwanted]):
        raise sheet.error(sheet.top_line, 0, "no column is left to read")
    return chosen


def _doubts(
    sheet: Sheet, unwanted: Sequence[str], chosen: Sequence[int], shape: Shape
) -> Iterator[str]:
    """Signs that an unwanted column was read. Its absence is none, since new data lacks labels."""
    if not sheet.names:
        if not all(isinstance(size, int) for size in shape[1:]):  # Fixed sizes would show it.
            yield f"there is no header to find {', '.join(unwanted)} in, so every column is read"
        return
    for name in unwanted:
        if not sheet.called(name) and (meant := sheet.misnamed(name, chosen)):
            yield f"there is no column {name!r} to leave out, and {meant!r} is read: is it meant?"


def _arrangement(rows: int, width: int, shape: Shape) -> tuple[int, ...] | None:
    """A sample in each row, or else the table as the last two axes, or a row as a vector."""
    sample = [size for size in shape[1:] if isinstance(size, int)]
    for candidate in ((rows, *sample), (*[1] * (len(shape) - 2), rows, width), (width,), ()):
        if math.prod(candidate) == rows * width and not shapes.differ(candidate, shape):
            return candidate
    return None


class _Numbers:
    def __init__(self, sheet: Sheet, columns: Sequence[int], dtype: DType) -> None:
        self._sheet, self._columns, self._dtype = sheet, columns, dtype

    def read(self) -> Array:
        # Integers never pass through a float, which would round those of over 53 bits.
        parse = float if self._dtype.is_float else int
        values: array.array[Any] = array.array("d" if self._dtype.is_float else "q")
        lines = []
        for line, cells in self._sheet.cells(self._columns):
            lines.append(line)
            try:
                values.fromlist(list(map(parse, self._as_python_spells(cells))))
            except (ValueError, OverflowError):
                for column, cell in zip(self._columns, cells, strict=True):
                    values.append(parse(self._number(line, column, cell)))
        table = np.asarray(values).reshape(len(lines), len(self._columns))
        result, changed = cast(table, self._dtype)
        if changed.any():
            row, column = np.argwhere(changed)[0]
            message = f"{self._dtype} cannot hold {table[row, column]}"
            raise self._sheet.error(lines[row], self._columns[column], message)
        return result

    def _as_python_spells(self, cells: list[str]) -> list[str]:
        """The quick way, for a row without thousands or words. A doubt is a ValueError."""
        text = "".join(cells)
        if "." in text and self._mark(".") != ".":
            raise ValueError
        if "," in text and self._mark(",") == ",":
            return [cell.replace(",", ".") for cell in cells]
        return cells

    def _mark(self, text: str) -> str | None:
        """The decimal mark by which to read `text`, if that is beyond doubt."""
        if self._evidence:
            return self._evidence[0]
        # Where semicolons part cells, points part thousands.
        return None if "," in text or ("." in text and self._sheet.delimiter == ";") else "."

    @functools.cached_property
    def _evidence(self) -> tuple[str, int] | None:
        """The decimal mark of the first number that no other explains, and its line."""
        for line, cells in self._sheet.cells(self._columns):
            for cell in cells:
                if ("." in cell or "," in cell) and len(marks := _marks_of(_tidied(cell))) == 1:
                    return marks[0], line
        return None

    def _number(self, line: int, column: int, cell: str) -> Decimal:
        try:
            number = self._parsed(_tidied(cell))
        except ValueError as fault:
            raise self._sheet.error(line, column, f"{brief(cell)} {fault}") from None
        if not self._dtype.is_float and not _is_int64(number):
            raise self._sheet.error(line, column, f"{self._dtype} cannot hold {brief(cell)}")
        return number

    def _parsed(self, text: str) -> Decimal:
        if _SPECIAL.fullmatch(text):
            return Decimal(text)
        if not (marks := _marks_of(text)):
            raise ValueError("is not a number" if text else "is empty, where a number is due")
        if (mark := self._mark(text)) is None:
            whole, rest = re.split("[.,]", text)
            raise ValueError(
                f"may have a decimal {'comma' if ',' in text else 'point'} or a thousands "
                f"separator: write {whole}.{rest}0 or {whole}{rest}"
            )
        if self._evidence and mark not in marks:
            raise ValueError(f"has another decimal mark than line {self._evidence[1]}")
        return Decimal(text.translate(_TO_PLAIN[mark]))


def _tidied(cell: str) -> str:
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    return _WORDS.get(text, text)


def _marks_of(text: str) -> list[str]:
    return [mark for mark, number in _NUMBERS.items() if number.fullmatch(text)]


def _is_int64(number: Decimal) -> bool:
    return number.is_finite() and -(2**63) <= number < 2**63 and number == number.to_integral()

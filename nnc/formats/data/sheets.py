"""Finds the table in a CSV file: its delimiter, its header, and the cells below that."""

from __future__ import annotations

import csv
import difflib
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from nnc.core.errors import FileError, suggestion

# How many rows tell the delimiter, and may hold titles and the header.
_OPENING_ROWS = 20
# A comma comes late, since it may be a decimal mark. numpy.savetxt writes blanks.
_DELIMITERS = "\t;|, "
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\1*$', re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)
_QUOTED = re.compile(r'"[^"]*"')
# What is meant as a value, though it may be no number, cannot name a column.
_VALUE = re.compile(
    r"\W*\d[\W\d]*(e\W?\d+)?|\W?\d{1,3}(_\d{3})+(\.\d*)?|\W?(inf|infinity|nan)|true|false"
    r"|#\S*[!?]|#?n/?a|null",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"\W?[\d.,]*\d(e\W?\d+)?", re.IGNORECASE)
# What marks a missing value may name one column among others, but a row of nothing else is data.
_PLACEHOLDER = re.compile(r"[\W_]*(none|nil|missing|unknown|nat|n\.?a|\\n)?[\W_]*", re.IGNORECASE)
_EMPTY_CELL = '""'


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Without the empty ones at the end."""
    width: int
    """With them."""


class Sheet:
    """A place in it is a line of the file and a column of the table."""

    def __init__(self, data: bytes, name: str, expected: Collection[str]) -> None:
        """A row with one of the `expected` names is a header even if it has years, say."""
        self._name = name
        # Numbers are ASCII, so a legacy code page can spoil only names.
        stream = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace")
        self._lines = stream.readlines()
        declared = _DECLARED_DELIMITER.match("".join(self._lines[:1]))
        self.delimiter = declared[1] if declared else _likeliest_delimiter(self._lines)
        opening = self._lines[bool(declared) : _OPENING_ROWS]
        self._has_one_column = not any(self.delimiter in line for line in opening)
        rows = list(itertools.islice(self._rows(2 if declared else 1), _OPENING_ROWS))
        if not rows:
            raise self.error(1, 0, "the file is empty")
        rows = _without_titles(rows, expected)
        top, has_header = rows[0], _is_header(rows[0].cells, expected)
        if has_header and len(rows) == 1:
            raise self.error(top.line, 0, "there are no numbers below this header")
        self.names = [name.strip().removeprefix("# ") for name in top.cells] if has_header else []
        self.top_line, self._first_line = top.line, rows[has_header].line
        # On the left may be an empty margin, or the row labels that pandas and R leave unnamed.
        sized = [top] if has_header else rows
        self.columns = range(min(_indent(row.cells) for row in sized), len(top.cells))

    def called(self, name: str) -> list[int]:
        """The columns of exactly this name, or else of this name in any case."""
        exact = [index for index, own in enumerate(self.names) if own == name]
        return exact or [i for i, own in enumerate(self.names) if own.lower() == name.lower()]

    def column(self, name: str) -> int:
        found = self.called(name)
        if len(found) == 1:
            return found[0]
        if found:
            message = f"{len(found)} columns are called {name!r}"
        elif not self.names:
            message = f"expected a header that names the column {name!r}"
        elif "\N{REPLACEMENT CHARACTER}" in "".join(self.names):
            message = f"there is no column {name!r}; save the file as UTF-8"
        else:
            message = f"there is no column {name!r}{suggestion(name, filter(None, self.names))}"
        raise self.error(self.top_line, 0, message)

    def misnamed(self, name: str, columns: Sequence[int]) -> str | None:
        """Which of these columns may be meant by a name that the header lacks."""
        own = {self.names[column].casefold(): self.names[column] for column in columns}
        # What a legacy code page makes of each accented letter.
        spoiled = re.sub(r"[^\0-\x7f]", "\N{REPLACEMENT CHARACTER}", name.lower())
        near = [spoiled] if spoiled in own else difflib.get_close_matches(name.casefold(), own, 1)
        return own[near[0]] if near else None

    def cells(self, columns: Sequence[int]) -> Iterator[tuple[int, list[str]]]:
        """Each row below the header: its line, and its cells in these columns."""
        width = self.columns.stop
        for line, cells, _ in self._rows(self._first_line):
            if len(cells) > width:
                message = f"{len(cells)} cells, but line {self.top_line} has {width}"
                raise self.error(line, width, message + self.comma_advice)
            if cells[0].startswith("```"):
                raise self.error(line, 0, "remove the Markdown fence")
            if not self.names and (column := _indent(cells)) < self.columns.start:
                message = f"this column is empty in line {self.top_line}, where a number is due"
                raise self.error(line, column, message)
            cells += [""] * (width - len(cells))
            yield line, [cells[column] for column in columns]
        if _TOTAL.fullmatch(label := cells[_indent(cells)].strip()):
            message = f"a last row called {label!r} would count as a sample: delete it"
            raise self.error(line, _indent(cells), message)

    @property
    def comma_advice(self) -> str:
        """For rows with too many cells."""
        advice = "; if a comma is a decimal mark, write a point, or `sep=;` as the first line"
        return advice if self.delimiter == "," else ""

    def error(self, line: int, column: int, message: str) -> FileError:
        return FileError(f"{self._name}:{line}:{column + 1}: {message}")

    def _rows(self, first_line: int) -> Iterator[Row]:
        """Those that hold anything."""
        lines = itertools.islice(self._lines, first_line - 1, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        line = first_line
        try:
            for cells in reader:
                # This is how a missing value in a table of one column differs from a blank row.
                if self._has_one_column and self._lines[line - 1].strip() == _EMPTY_CELL:
                    cells = [_EMPTY_CELL]
                width = len(cells)
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells and not _is_comment(cells, self.delimiter):
                    yield Row(line, cells, width)
                line = first_line + reader.line_num
        except csv.Error as error:
            raise self.error(line, 0, f"a quote is left open or misplaced: {error}") from None


def _likeliest_delimiter(lines: Sequence[str]) -> str:
    """Titles and names may hold anything, so the later of the opening lines decide."""
    opening = list(itertools.islice(filter(str.strip, lines), _OPENING_ROWS))
    bare = [_QUOTED.sub("_", line).strip("\n ") for line in opening[len(opening) // 2 :]]
    common = (d for d in _DELIMITERS if 2 * sum(d in line for line in bare) >= len(bare))
    return next(common, ",")


def _without_titles(rows: list[Row], expected: Collection[str]) -> list[Row]:
    """A title starts with text and is narrower than the table."""
    widths = [len(row.cells) for row in rows[len(rows) // 2 :]]
    width = min(widths, key=lambda each: (-widths.count(each), each))  # the usual one
    count = 0
    while len(cells := rows[count].cells) < width and not _is_value(cells[_indent(cells)]):
        count += 1
    if not _is_header(rows[count].cells, expected):
        # No header shows where the table starts, so a row that may belong to it is kept.
        while count and _may_lead(rows[count - 1], rows[count], width):
            count -= 1
            if _is_header(rows[count].cells, expected):
                break
    return rows[count:]


def _may_lead(row: Row, below: Row, width: int) -> bool:
    """Whether a narrow row may be a sample that lacks values, or the header of too wide rows."""
    if all(map(_is_placeholder, row.cells)):
        return row.width >= width or row.line + 1 == below.line
    has_number = any(_NUMBER.fullmatch(cell.strip()) for cell in row.cells)
    return row.line + 1 == below.line and (has_number or row.width < width)


def _is_header(cells: list[str], expected: Collection[str]) -> bool:
    if cells == ["", *map(str, range(len(cells) - 1))]:  # as pandas numbers columns
        return True
    values = [_is_value(cell) for cell in cells]
    asked_for = {name.lower() for name in expected} & {cell.strip().lower() for cell in cells}
    if asked_for and not all(values):
        return True
    return not any(values) and not all(map(_is_placeholder, cells))


def _is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell.strip()))


def _is_placeholder(cell: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(cell))


def _is_comment(cells: list[str], delimiter: str) -> bool:
    """One that blanks or commas have not made into a header."""
    return cells[0] == "#" if delimiter == " " else len(cells) == 1 and cells[0].startswith("# ")


def _indent(cells: list[str]) -> int:
    return next(index for index, cell in enumerate(cells) if cell.strip())

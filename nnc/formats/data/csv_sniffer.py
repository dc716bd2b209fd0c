"""CSV sniffing: detects the delimiter, title rows and header, and yields the cells below them.

The standard `csv` module splits the rows. Its `Sniffer` is not used, since it knows nothing of
title rows, decimal commas or the column names that the graph expects.
"""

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

# The delimiter, titles and header are detected from this many rows at the top.
_SNIFFED_ROWS = 20
# In order of preference. A comma ranks low, as it may be a decimal mark. numpy.savetxt uses spaces.
_DELIMITERS = "\t;|, "
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\1*$', re.IGNORECASE)
_TOTALS_LABEL = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)
_QUOTED = re.compile(r'"[^"]*"')
# Cells that are meant as data, even if they are not valid numbers, and so cannot be column names.
_VALUE = re.compile(
    r"\W*\d[\W\d]*(e\W?\d+)?|\W?\d{1,3}(_\d{3})+(\.\d*)?|\W?(inf|infinity|nan)|true|false"
    r"|#\S*[!?]|#?n/?a|null",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"\W?[\d.,]*\d(e\W?\d+)?", re.IGNORECASE)
# A marker of a missing value can be one column's name, but a whole row of them is data.
_MISSING_VALUE = re.compile(r"[\W_]*(none|nil|missing|unknown|nat|n\.?a|\\n)?[\W_]*", re.IGNORECASE)
_EMPTY_CELL = '""'


class Row(NamedTuple):
    line: int
    cells: list[str]
    """The cells, without trailing empty ones."""
    width: int
    """The number of cells, including trailing empty ones."""


class CsvTable:
    """The table in a CSV file. Its errors give the line of the file and the table's column."""

    def __init__(self, data: bytes, name: str, expected: Collection[str]) -> None:
        """A row with one of the `expected` names is the header, even if other names are numbers."""
        self._name = name
        # Undecodable bytes are replaced. Numbers are ASCII, so a legacy encoding harms only names.
        stream = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace")
        self._lines = stream.readlines()
        declared = _DECLARED_DELIMITER.match("".join(self._lines[:1]))
        self.delimiter = declared[1] if declared else _sniff_delimiter(self._lines)
        opening = self._lines[bool(declared) : _SNIFFED_ROWS]
        self._has_one_column = not any(self.delimiter in line for line in opening)
        rows = list(itertools.islice(self._rows(2 if declared else 1), _SNIFFED_ROWS))
        if not rows:
            raise self.error(1, 0, "the file is empty")
        rows = _skip_titles(rows, expected)
        top, has_header = rows[0], _is_header(rows[0].cells, expected)
        if has_header and len(rows) == 1:
            raise self.error(top.line, 0, "there are no numbers below this header")
        self.names = [name.strip().removeprefix("# ") for name in top.cells] if has_header else []
        self.top_line, self._first_line = top.line, rows[has_header].line
        # On the left may be an empty margin, or the row labels that pandas and R leave unnamed.
        sized = [top] if has_header else rows
        self.columns = range(min(_first_filled(row.cells) for row in sized), len(top.cells))

    def columns_named(self, name: str) -> list[int]:
        """Returns the columns with exactly this name, or else those that match it ignoring case."""
        exact = [index for index, own in enumerate(self.names) if own == name]
        return exact or [i for i, own in enumerate(self.names) if own.lower() == name.lower()]

    def column(self, name: str) -> int:
        found = self.columns_named(name)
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

    def closest_name(self, name: str, columns: Sequence[int]) -> str | None:
        """Returns the name among `columns` that may be a misspelling of `name`, if there is one."""
        own = {self.names[column].casefold(): self.names[column] for column in columns}
        # In a file with a legacy encoding, each accented letter was decoded as U+FFFD.
        garbled = re.sub(r"[^\0-\x7f]", "\N{REPLACEMENT CHARACTER}", name.lower())
        near = [garbled] if garbled in own else difflib.get_close_matches(name.casefold(), own, 1)
        return own[near[0]] if near else None

    def cells(self, columns: Sequence[int]) -> Iterator[tuple[int, list[str]]]:
        """Yields the line number of each row below the header, and its cells in `columns`."""
        width = self.columns.stop
        for line, cells, _ in self._rows(self._first_line):
            if len(cells) > width:
                message = f"{len(cells)} cells, but line {self.top_line} has {width}"
                raise self.error(line, width, message + self.comma_advice)
            if cells[0].startswith("```"):
                raise self.error(line, 0, "remove the Markdown fence")
            if not self.names and (column := _first_filled(cells)) < self.columns.start:
                message = f"this column is empty in line {self.top_line}, where a number is due"
                raise self.error(line, column, message)
            cells += [""] * (width - len(cells))
            yield line, [cells[column] for column in columns]
        if _TOTALS_LABEL.fullmatch(label := cells[_first_filled(cells)].strip()):
            message = f"a last row called {label!r} would count as a sample: delete it"
            raise self.error(line, _first_filled(cells), message)

    @property
    def comma_advice(self) -> str:
        """The advice to append to an error about a row with too many cells."""
        advice = "; if a comma is a decimal mark, write a point, or `sep=;` as the first line"
        return advice if self.delimiter == "," else ""

    def error(self, line: int, column: int, message: str) -> FileError:
        return FileError(f"{self._name}:{line}:{column + 1}: {message}")

    def _rows(self, first_line: int) -> Iterator[Row]:
        """Yields the rows from `first_line` on, except blank rows and comments."""
        lines = itertools.islice(self._lines, first_line - 1, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        line = first_line
        try:
            for cells in reader:
                # In a table of one column, a line of `""` is a missing value and not a blank row.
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


def _sniff_delimiter(lines: Sequence[str]) -> str:
    """Returns the first delimiter that at least half of the sampled lines contain.

    Only the second half of the sample counts, since titles and names may hold any character.
    """
    opening = list(itertools.islice(filter(str.strip, lines), _SNIFFED_ROWS))
    bare = [_QUOTED.sub("_", line).strip("\n ") for line in opening[len(opening) // 2 :]]
    common = (d for d in _DELIMITERS if 2 * sum(d in line for line in bare) >= len(bare))
    return next(common, ",")


def _skip_titles(rows: list[Row], expected: Collection[str]) -> list[Row]:
    """Drops leading title rows, which start with text and are narrower than the table."""
    widths = [len(row.cells) for row in rows[len(rows) // 2 :]]
    width = min(widths, key=lambda each: (-widths.count(each), each))  # the most common
    count = 0
    while len(cells := rows[count].cells) < width and not _is_value(cells[_first_filled(cells)]):
        count += 1
    if not _is_header(rows[count].cells, expected):
        # No header shows where the table starts, so a row that may belong to it is kept.
        while count and _may_belong_to_table(rows[count - 1], rows[count], width):
            count -= 1
            if _is_header(rows[count].cells, expected):
                break
    return rows[count:]


def _may_belong_to_table(row: Row, below: Row, width: int) -> bool:
    """Returns True if a narrow row may be a sample with missing values, or too short a header."""
    if all(map(_is_missing_value, row.cells)):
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
    return not any(values) and not all(map(_is_missing_value, cells))


def _is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell.strip()))


def _is_missing_value(cell: str) -> bool:
    return bool(_MISSING_VALUE.fullmatch(cell))


def _is_comment(cells: list[str], delimiter: str) -> bool:
    """Returns True for a `# comment` line, unless delimiters split it, as in NumPy's `# a,b`."""
    return cells[0] == "#" if delimiter == " " else len(cells) == 1 and cells[0].startswith("# ")


def _first_filled(cells: list[str]) -> int:
    return next(index for index, cell in enumerate(cells) if cell.strip())

"""Figures and tables for a terminal."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from nnc.core.errors import printable

_MOST_LISTED = 6


def abridged(names: Sequence[str]) -> Sequence[str]:
    if len(names) <= _MOST_LISTED:
        return names
    return [*names[: _MOST_LISTED - 2], f"{len(names) - _MOST_LISTED + 1} more", names[-1]]


def quantity(value: float, unit: str = "") -> str:
    """Formats a number with three digits and an SI prefix, such as "4.09 G"."""
    prefixes, rounded = ["", *"kMGTPE"], float(f"{value:.3g}")
    while rounded >= 1000 and len(prefixes) > 1:
        prefixes, rounded = prefixes[1:], rounded / 1000
    return f"{rounded:.3g} {prefixes[0]}{unit}".rstrip()


def table(rows: Sequence[Sequence[str]], right: Collection[str] = ()) -> str:
    """Formats rows in aligned columns. Columns whose header is in `right` are right-aligned."""
    columns = []
    for column in zip(*rows, strict=True):
        cells = list(map(printable, column))
        width, align = max(map(len, cells)), str.rjust if column[0] in right else str.ljust
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))

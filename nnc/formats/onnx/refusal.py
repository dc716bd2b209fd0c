"""Gathers all that is wrong with a model into one message."""

from __future__ import annotations

from pathlib import Path

from nnc.core.errors import FileError, printable

_MOST_PLACES = 3


class Problems:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._places: dict[str, list[str]] = {}

    def add(self, problem: object, place: str) -> None:
        self._places.setdefault(str(problem), []).append(place)

    def refuse_if_any(self) -> None:
        if self._places:
            lines = (f"  {printable(p)} ({_listed(places)})" for p, places in self._places.items())
            raise FileError("\n".join([f"{self._path}: cannot import this model:", *lines]))


def _listed(places: list[str]) -> str:
    more = len(places) - _MOST_PLACES
    return ", ".join(places[:_MOST_PLACES]) + (f" and {more} more" if more > 0 else "")

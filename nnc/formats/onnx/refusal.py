"""Gathers all that is wrong with a model into one message."""

from __future__ import annotations

from pathlib import Path

from nnc.core.errors import FileError

_MOST_PLACES = 3


class Problems:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._places: dict[str, list[str]] = {}

    def add(self, problem: object, place: str) -> None:
        self._places.setdefault(str(problem), []).append(place)

    def refuse_if_any(self) -> None:
        if self._places:
            lines = (f"  {_printable(p)} ({_listed(places)})" for p, places in self._places.items())
            raise FileError("\n".join([f"{self._path}: cannot import this model:", *lines]))


def _listed(places: list[str]) -> str:
    more = len(places) - _MOST_PLACES
    return ", ".join(places[:_MOST_PLACES]) + (f" and {more} more" if more > 0 else "")


def _printable(text: str) -> str:
    """A model's names must not move the terminal's cursor."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)

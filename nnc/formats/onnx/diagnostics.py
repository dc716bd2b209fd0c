"""Gathers all that is wrong with a model into one message."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from nnc.core.errors import Error, FileError, OutOfMemoryError, printable

_MOST_PLACES = 3


class Problems:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._places: dict[str, list[str]] = {}

    def add(self, problem: object, place: str) -> None:
        self._places.setdefault(str(problem), []).append(place)

    @contextlib.contextmanager
    def as_a_whole(self) -> Iterator[None]:
        """Turns a failure that belongs to no one node into a refusal."""
        try:
            yield
        except (FileError, OutOfMemoryError):
            raise
        except MemoryError:
            raise OutOfMemoryError(f"{self._path}: the model does not fit in memory") from None
        except Error as error:
            self.add(error, "its graph")
        except Exception as error:
            self.add(unforeseen(error), "its graph")
        self.refuse_if_any()

    def refuse_if_any(self) -> None:
        if self._places:
            lines = (f"  {printable(p)} ({_listed(places)})" for p, places in self._places.items())
            raise FileError("\n".join([f"{self._path}: cannot import this model:", *lines]))


def unforeseen(error: Exception) -> str:
    """Nothing says whether the model or nnc is at fault here, so the message blames neither."""
    return f"nnc did not foresee this case, and stopped with {type(error).__name__}: {error}"


def _listed(places: list[str]) -> str:
    more = len(places) - _MOST_PLACES
    return ", ".join(places[:_MOST_PLACES]) + (f" and {more} more" if more > 0 else "")

"""Collects the errors in a model, and reports them in one message."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from nnc.core.errors import Error, FileError, OutOfMemoryError, printable

_MAX_PLACES = 3


class Diagnostics:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._places: dict[str, list[str]] = {}

    def add(self, problem: object, place: str) -> None:
        self._places.setdefault(str(problem), []).append(place)

    @contextlib.contextmanager
    def whole_model(self) -> Iterator[None]:
        """Records a failure that belongs to no single node, then raises all recorded errors."""
        try:
            yield
        except (FileError, OutOfMemoryError):
            raise
        except MemoryError:
            raise OutOfMemoryError(f"{self._path}: the model does not fit in memory") from None
        except Error as error:
            self.add(error, "its graph")
        except Exception as error:
            self.add(describe_unexpected(error), "its graph")
        self.raise_if_any()

    def raise_if_any(self) -> None:
        if self._places:
            lines = (f"  {printable(text)} ({_join(at)})" for text, at in self._places.items())
            raise FileError("\n".join([f"{self._path}: cannot import this model:", *lines]))


def describe_unexpected(error: Exception) -> str:
    """Describes an unexpected exception, without blaming either the model or nnc."""
    return f"nnc did not foresee this case, and stopped with {type(error).__name__}: {error}"


def _join(places: list[str]) -> str:
    more = len(places) - _MAX_PLACES
    return ", ".join(places[:_MAX_PLACES]) + (f" and {more} more" if more > 0 else "")

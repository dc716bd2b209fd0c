"""Collects the errors in a model, and reports them in one message."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nnc.core.errors import BoundsError, Error, FileError, OutOfMemoryError, ShapeError, printable

DEPENDS_ON_DATA = "must not depend on an input's data"
NEEDS_A_RUN = "is supported only by nnc.onnx_backend"
_MAX_PLACES = 3


class Problem(NamedTuple):
    reason: Error | str
    place: str


class BodyError(Error):
    """Carries the problems of a sub-graph out through the converter that was adding it."""

    def __init__(self, problems: list[Problem]) -> None:
        super().__init__("a sub-graph cannot be imported")
        self.problems = problems


def is_about_shapes(error: Error | str) -> bool:
    """True if the error may go away once the import knows which branch runs, or which round."""
    if isinstance(error, BodyError):
        return bool(error.problems) and all(is_about_shapes(each) for each, _ in error.problems)
    return isinstance(error, ShapeError | BoundsError) or DEPENDS_ON_DATA in str(error)


class Diagnostics:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._places: dict[str, list[str]] = {}

    def add(self, problem: object, place: str) -> None:
        if place not in (places := self._places.setdefault(str(problem), [])):
            places.append(place)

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

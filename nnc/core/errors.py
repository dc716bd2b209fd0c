"""The exception classes, and helpers for their messages."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Iterable, Iterator
from typing import Self


class Error(Exception):
    """Base class of everything that nnc raises."""

    def within(self, place: object) -> Self:
        """Prefixes the message with the file, node or command at fault, and returns this error."""
        self.args = (f"{place}: {self}",)
        return self


class ParameterError(Error, ValueError):
    """An unknown command, or an argument that a command or function cannot take."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class OperandError(Error, ValueError):
    """An operand that is missing, surplus, read-only or overlapping."""


class ShapeError(Error, ValueError):
    """A shape, axis or view that does not fit."""


class DTypeError(Error, TypeError):
    """A dtype that is unknown or does not fit."""


class BoundsError(Error, IndexError):
    """An index outside its axis."""


class DeviceError(Error, RuntimeError):
    """A device or backend that is unknown, unavailable or unable to run a command."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation that failed."""


class GraphError(Error, ValueError):
    """A name or symbol that a graph or plan cannot take."""


class RankError(Error, RuntimeError):
    """Another rank of an MPI job has failed, has exited or disagrees, or MPI cannot start."""

    def within(self, place: object) -> Self:
        """Adds no prefix, since the fault is not in the code that this rank was running."""
        return self


class FileError(Error):
    """A file that cannot be read, understood or written."""


@contextlib.contextmanager
def error_context(place: object) -> Iterator[None]:
    """Puts `place` before the message of any `Error` that the block raises."""
    try:
        yield
    except Error as error:
        raise error.within(place) from None


def suggestion(name: object, known: Iterable[str]) -> str:
    """Returns a suffix for a message about an unknown name: "did you mean", or the choices."""
    import difflib
    import unicodedata

    from nnc.core.spellings import synonyms

    text, names = name if isinstance(name, str) else brief(name), list(known)
    plain = unicodedata.normalize("NFKC", text).casefold()
    alike = [each for each in names if unicodedata.normalize("NFKC", each).casefold() == plain]
    usual = [each for each in synonyms(text) if each in names and each != text]
    if nearest := alike or usual or difflib.get_close_matches(text, names, n=1):
        return f"; did you mean {nearest[0]!r}?"
    return f"; expected one of: {', '.join(names)}" if 0 < len(names) <= 12 else ""


def brief(value: object) -> str:
    """Returns a `repr` of a user's value that is short enough for a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to format a number of thousands of digits
        return "a number too long to show"


def printable(text: str) -> str:
    """Escapes line breaks and terminal control codes, which a user's name may contain."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def missing_attribute(module: str, name: str, known: Iterable[str]) -> AttributeError:
    """Returns the error for a name that a module lacks. Python's own probes get no suggestion."""
    hint = "" if name.startswith("_") else suggestion(name, known)
    return AttributeError(f"module {module!r} has no attribute {name!r}{hint}")

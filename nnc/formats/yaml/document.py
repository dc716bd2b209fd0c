"""Parses YAML into a tree of entries that carry their line and column, for error messages.

The tree is built from the parser's events and not by PyYAML's constructors. That enforces the
limits before anything walks the tree, and no tag ever creates an object. Scalars keep their text,
so a name such as `1e3` is taken as written and not as a number.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import yaml

from nnc.core.collector import collector_paused
from nnc.core.errors import Error, FileError, ParameterError, brief, suggestion
from nnc.formats.yaml import limits

Mark: TypeAlias = Any
"""A file's name, with a line and column that count from 0."""

# YAML 1.2's core schema, plus 1_000, inf and nan. PyYAML follows 1.1, where 1e-5 is text.
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_SCALARS: dict[str, tuple[str, Callable[[str], object]]] = {
    "null": (r"~|null|Null|NULL|", lambda text: None),
    "flag": (r"true|True|TRUE|false|False|FALSE", lambda text: text[0] in "tT"),
    "whole": (rf"[-+]?(?=.{{1,100}}\Z){_DIGITS}", int),
    "based": (r"0x[0-9a-fA-F]{1,100}|0o[0-7]{1,100}", lambda text: int(text, 0)),
    "real": (rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?", float),
    "special": (r"[-+]?\.?(?i:inf|nan)", lambda text: float(text.replace(".", ""))),
}
NOT_TEXT = re.compile(
    "|".join(rf"(?P<{kind}>{pattern})\Z" for kind, (pattern, _) in _SCALARS.items()), re.ASCII
)
"""Matches the scalars that need quotes to be text."""
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_USE_A_POINT = "write decimals with a point, not a comma"


class Entry:
    """A scalar, list or mapping. An accessor for the wrong type raises an error with its place."""

    __slots__ = ("mark",)
    mark: Mark
    size: int
    """The number of entries in this subtree, with aliases expanded."""
    depth: int

    @property
    def value(self) -> Any:
        """The plain Python value."""
        raise NotImplementedError

    @property
    def place(self) -> str:
        """The location as "file:line:column"."""
        return _place(self.mark)

    @property
    def is_null(self) -> bool:
        return False

    def error(self, message: str, kind: type[Error] = FileError) -> Error:
        return kind(message).within(self.place)

    @contextlib.contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Puts this entry's place in front of errors from code that knows nothing of files."""
        try:
            yield
        except Error as error:
            culprit = self.culprit(error)
            error.args = (f"{error}{culprit.hint()}",)
            raise error.within(culprit.place) from None

    def name(self) -> str:
        raise self.unexpected("a name")

    def flag(self) -> bool:
        if not isinstance(value := self.value, bool):
            raise self.unexpected("true or false")
        return value

    def count(self) -> int:
        if type(value := self.value) is not int or value < 0:
            raise self.unexpected("a whole number, 0 or more")
        return value

    def as_map(self) -> Map:
        """Returns this entry as a mapping. Null counts as an empty one."""
        if not self.is_null:
            raise self.unexpected("a mapping")
        return Map(self.mark, ())

    def as_list(self) -> Sequence[Entry]:
        """Returns the entries of a list. Any other entry counts as a list of one."""
        return (self,)

    def named_values(self) -> dict[str, tuple[Entry, Entry | None]]:
        """Reads names with optional values, as in `[a, b: 1]`, into {name: (key, value)}."""
        found: dict[str, tuple[Entry, Entry | None]] = {}
        for entry in () if self.is_null else self.as_list():
            for key, value in entry.pairs.values() if isinstance(entry, Map) else [(entry, None)]:
                if key.name() in found:
                    raise key.error(f"{key.name()!r} is listed twice")
                found[key.name()] = key, value
        return found

    def culprit(self, error: Error) -> Entry:
        """Returns the entry that `error` should point at: this one, or a child that it names."""
        return self

    def hint(self) -> str:
        """Returns advice to append to an error if this entry looks like a common mistake."""
        return ""

    def unexpected(self, expected: str) -> Error:
        found = "nothing" if self.is_null else brief(self.value)
        return self.error(f"expected {expected}, found {found}{self.hint()}")


class Scalar(Entry):
    __slots__ = ("quoted", "text")
    size = 1
    depth = 0

    def __init__(self, mark: Mark, text: str, quoted: bool = False) -> None:
        self.mark = mark
        self.text = text
        self.quoted = quoted

    @property
    def value(self) -> Any:
        match = None if self.quoted else NOT_TEXT.match(self.text)
        return _SCALARS[str(match.lastgroup)][1](self.text) if match else self.text

    @property
    def is_null(self) -> bool:
        return self.value is None

    def name(self) -> str:
        return self.text if self.text and not self.is_null else super().name()

    def hint(self) -> str:
        if _DECIMAL_COMMA.fullmatch(self.text) and not self.quoted:
            return f"; {_USE_A_POINT}"
        is_quoted_value = self.quoted and self.text and NOT_TEXT.match(self.text)
        return "; its quotes make it text" if is_quoted_value else ""


class _Collection(Entry):
    __slots__ = ("depth", "size")

    def _measure(self, children: Iterable[Entry]) -> None:
        size, depth = 0, 0
        for child in children:
            size += child.size
            depth = depth if depth > child.depth else child.depth
        self.size, self.depth = size + 1, depth + 1
        check_limits(self.mark, self.size, self.depth)


class List(_Collection):
    __slots__ = ("entries",)

    def __init__(self, mark: Mark, entries: Sequence[Entry]) -> None:
        self.mark = mark
        self.entries = entries
        self._measure(entries)

    @property
    def value(self) -> list[Any]:
        return [entry.value for entry in self.entries]

    def as_list(self) -> Sequence[Entry]:
        return self.entries


class Map(_Collection):
    """A mapping with text for keys. YAML's merge key, `<<`, is resolved on construction."""

    __slots__ = ("pairs",)

    def __init__(self, mark: Mark, pairs: Iterable[tuple[Entry, Entry]]) -> None:
        self.mark = mark
        self.pairs: dict[str, tuple[Scalar, Entry]] = {}
        merged: list[Entry] = []
        for key, value in pairs:
            if not isinstance(key, Scalar):
                raise key.unexpected("a name as the key")
            if key.text == "<<" and not key.quoted:
                merged += value.as_list()
            elif key.text in self.pairs:
                first = self.pairs[key.text][0].mark.line + 1
                raise key.error(f"the key {key.text!r} is repeated: line {first} has it too")
            elif key.text.isdecimal() and isinstance(value, Scalar) and not value.text:
                # YAML splits `{rate: 0,5}` into `rate: 0` and a key `5` without a value.
                raise key.error(f"stray number {key.text}: {_USE_A_POINT}")
            else:
                self.pairs[key.text] = key, value
        for other in merged:
            for text, pair in other.as_map().pairs.items():
                self.pairs.setdefault(text, pair)
        self._measure(itertools.chain.from_iterable(self.pairs.values()))

    @property
    def value(self) -> dict[str, Any]:
        return self.values_except(())

    def as_map(self) -> Map:
        return self

    def __contains__(self, key: str) -> bool:
        return key in self.pairs

    def __getitem__(self, key: str) -> Entry:
        if key not in self.pairs:
            raise self.error(f"the key {key!r} is missing")
        return self.pairs[key][1]

    def find(self, key: str) -> Entry | None:
        return self.pairs[key][1] if key in self.pairs else None

    def get(self, key: str, default: str = "") -> Entry:
        """Returns the entry at `key`, or else a scalar with the YAML text `default`."""
        return self.find(key) or Scalar(self.mark, default)

    def check_keys(self, *keys: str) -> Map:
        """Raises an error for any key that is not in `keys`. Returns this mapping."""
        for text, (key, _) in self.pairs.items():
            if text not in keys:
                raise key.error(f"unknown key {brief(text)}{suggestion(text, keys)}")
        return self

    def values_except(self, keys: Collection[str]) -> dict[str, Any]:
        return {text: entry.value for text, (_, entry) in self.pairs.items() if text not in keys}

    def culprit(self, error: Error) -> Entry:
        if isinstance(error, ParameterError) and error.parameter in self.pairs:
            return self[error.parameter]
        return self


def check_limits(mark: Mark, size: int, depth: int = 0) -> None:
    if depth > limits.NESTING:
        raise FileError(f"{_place(mark)}: nesting is limited to {limits.NESTING} levels")
    if size > limits.VALUES:
        raise FileError(
            f"{_place(mark)}: a file is limited to {limits.VALUES:,} values, "
            "counting every use of an alias or a block"
        )


def parse(data: bytes, name: str) -> Entry:
    """Parses a file that holds one YAML document. `name` is the file's name, for messages."""
    start = yaml.Mark(name, 0, 0, 0, None, 0)
    if len(data) > limits.FILE_BYTES:
        raise FileError(f"{_place(start)}: a graph file is limited to {limits.FILE_BYTES:,} bytes")
    stream = io.BytesIO(data)
    stream.name = name
    try:
        with collector_paused():
            loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(stream)
            documents = _compose(iter(loader.get_event, None))
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, data) from None
    except yaml.reader.ReaderError as error:
        lines = data[: error.position].split(b"\n")
        raise FileError(
            f"{name}:{len(lines)}:{len(lines[-1]) + 1}: expected text in UTF-8, "
            f"or in UTF-16 with a byte-order mark: {error.reason}"
        ) from None
    documents = [document for document in documents if not document.is_null]
    if len(documents) > 1:
        raise documents[1].error("a second YAML document starts here, but a file holds one graph")
    if not documents:
        raise FileError(f"{_place(start)}: the file is empty")
    return documents[0]


def _compose(events: Iterable[Any]) -> list[Entry]:
    """Builds the tree of each document from parser events.

    This is one flat loop, for speed: a file at the limits has millions of events.
    """
    anchors: dict[str, Entry] = {}
    unfinished: list[tuple[Any, list[Entry]]] = []
    siblings: list[Entry] = []
    total, max_values = 0, limits.VALUES
    for event in events:
        entry: Entry
        kind = type(event)
        if kind is yaml.ScalarEvent and not event.tag:
            entry = Scalar(event.start_mark, event.value, bool(event.style))
            total += 1
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            children, (event, siblings) = siblings, unfinished.pop()
            if kind is yaml.SequenceEndEvent:
                entry = List(event.start_mark, children)
            else:
                entry = Map(event.start_mark, zip(children[::2], children[1::2], strict=True))
            total += 1
        elif getattr(event, "tag", None):
            raise FileError(f"{_place(event.start_mark)}: tags are not allowed: {brief(event.tag)}")
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            unfinished.append((event, siblings))
            siblings = []
            check_limits(event.start_mark, total, len(unfinished))
            continue
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise FileError(
                    f"{_place(event.start_mark)}: no anchor {event.anchor!r} is complete before "
                    f"this alias{suggestion(event.anchor, anchors)}"
                )
            entry = anchors[event.anchor]
            total += entry.size
        else:
            continue
        if total > max_values:
            check_limits(event.start_mark, total)
        if event.anchor:
            anchors[event.anchor] = entry
        siblings.append(entry)
    return siblings


def _syntax_error(error: yaml.MarkedYAMLError, data: bytes) -> FileError:
    mark: Mark = error.problem_mark
    message = f"{_place(mark)}: invalid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line != mark.line:
        message += f", {error.context} from line {error.context_mark.line + 1}"
    # After a key, the wrong kind of space makes the value part of the key. The parser only fails
    # on the next line, so the previous line is searched too.
    lines = b"".join(data.splitlines()[max(mark.line - 1, 0) : mark.line + 1])
    for blank, name in (("\t", "tabs"), ("\N{NO-BREAK SPACE}", "no-break spaces")):
        if blank.encode() in lines:
            message += f"; use plain spaces, not {name}"
    if b"```" in lines:
        message += "; remove the Markdown fence"
    return FileError(message)


def _place(mark: Mark) -> str:
    return f"{mark.name}:{mark.line + 1}:{mark.column + 1}"

"""Reusable blocks: their arguments are filled in, and their size is known, before any is built."""

from __future__ import annotations

import contextlib
import dataclasses
import string
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nnc.core.collector import collector_paused
from nnc.core.errors import Error, suggestion
from nnc.formats.yaml import limits
from nnc.formats.yaml.document import Entry, List, Scalar, Table, check_extent

_BLOCK_KEYS = ("arguments", "inputs", "parameters", "constants", "nodes", "outputs")
_USE_KEYS = ("block", "in", "out", "name", "repeat", "from", "if")


@dataclasses.dataclass
class Body:
    """The file's top level, or a block with its arguments filled in."""

    sections: Table
    steps: list[Table | Use] = dataclasses.field(default_factory=list)
    # What it comes to with every block and repeat written out.
    nodes: int = 0
    values: int = 0
    depth: int = 0


class Use(NamedTuple):
    """A node that runs a block: once, several times in a row, or not at all."""

    node: Table
    body: Body
    rounds: range

    def prefix(self, index: int) -> str:
        """What the names inside one round start with."""
        name = f"{self.node['name'].name()}." if "name" in self.node else ""
        return f"{name}{index}." if "repeat" in self.node else name


@contextlib.contextmanager
def inside(use: Table) -> Iterator[None]:
    """Add to errors a line that says where the block was used."""
    try:
        yield
    except Error as error:
        error.args = (f"{error}\n{use.place}: in block {use['block'].name()!r}, used here",)
        raise


def expand(root: Table, section: Table | None = None) -> Body:
    """The nodes of a file's top level, or of one section of it."""
    with collector_paused():
        return _Expander(root.get("blocks").table()).body(section or root, ())


class _Expander:
    def __init__(self, blocks: Table) -> None:
        self._blocks = {key.name(): _definition(entry) for key, entry in blocks.pairs.values()}
        # Entries compare by identity, so uses share a body only if errors would read the same.
        self._bodies: dict[tuple[object, ...], Body] = {}
        self._filled_values = 0

    def body(self, sections: Table, callers: tuple[str, ...]) -> Body:
        body = Body(sections, values=sections.size)
        nodes = sections.get("nodes")
        for entry in () if nodes.is_null else nodes.listed():
            node = entry.table()
            body.nodes += 1
            if "block" in node and "cmd" not in node:
                use = self._use(node, callers)
                rounds = use.rounds.stop - use.rounds.start
                body.steps.append(use)
                body.nodes += rounds * use.body.nodes + max(rounds - 1, 0)
                body.values += rounds * use.body.values
                body.depth = max(body.depth, use.body.depth + 1)
            else:
                body.steps.append(node)
            if body.nodes > limits.NODES:
                raise node.error(
                    f"a file is limited to {limits.NODES:,} nodes, counting every block and repeat"
                )
            check_extent(node.mark, body.values)
        return body

    def _use(self, node: Table, callers: tuple[str, ...]) -> Use:
        name = node["block"].name()
        if name not in self._blocks:
            raise node["block"].error(f"unknown block {name!r}{suggestion(name, self._blocks)}")
        if name in callers:
            raise node["block"].error(f"block {name!r} uses itself")
        if "name" in node:
            _check_length(node["name"], len(node["name"].name()))
        definition = self._blocks[name]
        arguments = _arguments(definition, node)
        key = (name, *arguments.values())
        body = self._bodies.get(key)
        if len(callers) + (body.depth if body else 0) >= limits.BLOCK_DEPTH:
            raise node.error(f"blocks are limited to {limits.BLOCK_DEPTH} levels")
        if body is None:
            with inside(node):
                sections = _filled(definition, arguments).table()
                # A block that is skipped adds nothing to its caller's size, but takes as long.
                self._filled_values += sections.size
                check_extent(node.mark, self._filled_values)
                body = self._bodies[key] = self.body(sections, (*callers, name))
        return Use(node, body, _rounds(node))


def _definition(entry: Entry) -> Table:
    block = entry.table().only(*_BLOCK_KEYS)
    for name, (key, _) in block.get("arguments").signature().items():
        if name in _USE_KEYS or name == "cmd":
            raise key.error(f"an argument cannot be called {name!r}, which is a key of nodes")
        if not (name.isidentifier() and name.isascii()):
            raise key.error(f"an argument's name is ASCII letters, digits and _, found {name!r}")
    return block


def _arguments(definition: Table, node: Table) -> dict[str, Entry]:
    declared = definition.get("arguments").signature()
    node.only(*declared, *_USE_KEYS)
    arguments = {}
    for name, (_, default) in declared.items():
        value = node.find(name) or default
        if value is None:
            raise node.error(f"block {node['block'].name()!r} needs the argument {name!r}")
        arguments[name] = value
    return arguments


def _rounds(node: Table) -> range:
    if "from" in node and "repeat" not in node:
        raise node["from"].error("'from' numbers the rounds of a 'repeat', but there is none")
    first, count = node.get("from", "0").count(), node.get("repeat", "1").count()
    return range(first, first + count) if node.get("if", "true").flag() else range(0)


def _filled(entry: Entry, arguments: Mapping[str, Entry]) -> Entry:
    """`entry` with each `$name` replaced. One that stands alone becomes the argument itself."""
    if isinstance(entry, Scalar):
        return _substituted(entry, arguments) if "$" in entry.text else entry
    if isinstance(entry, List):
        return List(entry.mark, [_filled(child, arguments) for child in entry.entries])
    pairs = entry.table().pairs.values()
    return Table(entry.mark, [(_filled(k, arguments), _filled(v, arguments)) for k, v in pairs])


def _substituted(entry: Scalar, arguments: Mapping[str, Entry]) -> Entry:
    if entry.text[0] == "$" and (argument := arguments.get(entry.text[1:])):
        return argument
    template = string.Template(entry.text)
    if not template.is_valid():
        raise entry.error("expected an argument's name after $; write $$ for the sign itself")
    names = template.get_identifiers()
    for name in names:
        if name not in arguments:
            raise entry.error(f"unknown argument {name!r}{suggestion(name, arguments)}")
        if entry.text == f"${{{name}}}":
            return arguments[name]
    texts = {name: arguments[name].name() for name in names}
    for text in (entry.text, *texts.values()):
        _check_length(entry, len(text))
    text = template.substitute(texts)
    _check_length(entry, len(text))
    return Scalar(entry.mark, text, entry.quoted)


def _check_length(entry: Entry, length: int) -> None:
    if length > limits.TEMPLATE_CHARACTERS:
        raise entry.error(f"this text is limited to {limits.TEMPLATE_CHARACTERS} characters")

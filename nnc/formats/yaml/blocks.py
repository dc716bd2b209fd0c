"""Expands blocks, the macros of a graph file, by substituting their arguments.

A block is expanded once for each set of arguments, and repeats are counted but not unrolled. The
size of the whole graph is therefore checked against the limits before any node is built.
"""

from __future__ import annotations

import contextlib
import dataclasses
import string
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nnc.core.collector import collector_paused
from nnc.core.errors import Error, suggestion
from nnc.formats.yaml import limits
from nnc.formats.yaml.document import Entry, List, Map, Scalar, check_limits

GRAPH_KEYS = ("inputs", "parameters", "constants", "nodes")
"""The sections that the top level, a block and the `train` section have in common."""
_BLOCK_KEYS = ("arguments", *GRAPH_KEYS, "outputs")
_CALL_KEYS = ("block", "in", "out", "name", "repeat", "from", "if")


@dataclasses.dataclass
class Body:
    """The file's top level, or a block with its arguments substituted."""

    sections: Map
    steps: list[Map | BlockCall] = dataclasses.field(default_factory=list)
    # The totals with every block and repeat unrolled, to check against the limits.
    nodes: int = 0
    values: int = 0
    depth: int = 0


class BlockCall(NamedTuple):
    """A node that runs a block once, several times (`repeat`) or not at all (`if`)."""

    node: Map
    body: Body
    iterations: range

    def prefix(self, index: int) -> str:
        """Returns the prefix of the names inside one iteration, such as `layer.3.`."""
        name = f"{self.node['name'].name()}." if "name" in self.node else ""
        return f"{name}{index}." if "repeat" in self.node else name


@contextlib.contextmanager
def call_traceback(call: Map) -> Iterator[None]:
    """Appends a line to errors that says where the block was called."""
    try:
        yield
    except Error as error:
        error.args = (f"{error}\n{call.place}: in block {call['block'].name()!r}, used here",)
        raise


def expand(root: Map, section: Map | None = None) -> Body:
    """Expands the nodes of the file's top level, or those of `section`."""
    with collector_paused():
        return _Expander(root.get("blocks").as_map()).body(section or root, ())


class _Expander:
    def __init__(self, blocks: Map) -> None:
        self._blocks = {key.name(): _definition(entry) for key, entry in blocks.pairs.values()}
        # Keyed by the block and its argument entries, which compare by identity. Calls therefore
        # share an expansion only if its errors would point at the same lines.
        self._bodies: dict[tuple[object, ...], Body] = {}
        self._substituted_values = 0

    def body(self, sections: Map, callers: tuple[str, ...]) -> Body:
        body = Body(sections, values=sections.size)
        nodes = sections.get("nodes")
        for entry in () if nodes.is_null else nodes.as_list():
            node = entry.as_map()
            body.nodes += 1
            if "block" in node and "cmd" not in node:
                call = self._call(node, callers)
                iterations = call.iterations.stop - call.iterations.start
                body.steps.append(call)
                body.nodes += iterations * call.body.nodes + max(iterations - 1, 0)
                body.values += iterations * call.body.values
                body.depth = max(body.depth, call.body.depth + 1)
            else:
                body.steps.append(node)
            if body.nodes > limits.NODES:
                raise node.error(
                    f"a file is limited to {limits.NODES:,} nodes, counting every block and repeat"
                )
            check_limits(node.mark, body.values)
        return body

    def _call(self, node: Map, callers: tuple[str, ...]) -> BlockCall:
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
            with call_traceback(node):
                sections = _substitute(definition, arguments).as_map()
                # A skipped block adds nothing to its caller's size, but expanding it takes time.
                self._substituted_values += sections.size
                check_limits(node.mark, self._substituted_values)
                body = self._bodies[key] = self.body(sections, (*callers, name))
        return BlockCall(node, body, _iterations(node))


def _definition(entry: Entry) -> Map:
    block = entry.as_map().check_keys(*_BLOCK_KEYS)
    for name, (key, _) in block.get("arguments").named_values().items():
        if name in _CALL_KEYS or name == "cmd":
            raise key.error(f"an argument cannot be called {name!r}, which is a key of nodes")
        if not (name.isidentifier() and name.isascii()):
            raise key.error(f"an argument's name is ASCII letters, digits and _, found {name!r}")
    return block


def _arguments(definition: Map, node: Map) -> dict[str, Entry]:
    declared = definition.get("arguments").named_values()
    node.check_keys(*declared, *_CALL_KEYS)
    arguments = {}
    for name, (_, default) in declared.items():
        value = node.find(name) or default
        if value is None:
            raise node.error(f"block {node['block'].name()!r} needs the argument {name!r}")
        arguments[name] = value
    return arguments


def _iterations(node: Map) -> range:
    if "from" in node and "repeat" not in node:
        raise node["from"].error("'from' numbers the rounds of a 'repeat', but there is none")
    first, count = node.get("from", "0").count(), node.get("repeat", "1").count()
    return range(first, first + count) if node.get("if", "true").flag() else range(0)


def _substitute(entry: Entry, arguments: Mapping[str, Entry]) -> Entry:
    """Replaces each `$name` in `entry`. A `$name` on its own may become a list or a mapping."""
    if isinstance(entry, Scalar):
        return _substitute_scalar(entry, arguments) if "$" in entry.text else entry
    if isinstance(entry, List):
        return List(entry.mark, [_substitute(child, arguments) for child in entry.entries])
    pairs = entry.as_map().pairs.values()
    filled = [(_substitute(key, arguments), _substitute(value, arguments)) for key, value in pairs]
    return Map(entry.mark, filled)


def _substitute_scalar(entry: Scalar, arguments: Mapping[str, Entry]) -> Entry:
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

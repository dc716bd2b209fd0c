"""Expands blocks, the macros of a graph file, by substituting their arguments.

A block is expanded once for each set of arguments, and repeats are counted but not unrolled. The
size of the whole graph is therefore checked against the limits before any node is built. A block
that mentions `$index` has other arguments in each repetition, and so is expanded for each.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nnc.core.collector import collector_paused
from nnc.core.errors import Error, suggestion
from nnc.formats.yaml import limits
from nnc.formats.yaml.arguments import (
    INDEX,
    check_length,
    declared_arguments,
    mentions_index,
    substitute,
)
from nnc.formats.yaml.document import Entry, Map, Scalar, check_limits
from nnc.formats.yaml.syntax import read_count

GRAPH_KEYS = ("inputs", "parameters", "constants", "states", "nodes")
"""The sections that the top level, a block and the `train` section have in common."""
_BLOCK_KEYS = ("arguments", *GRAPH_KEYS, "outputs", "collect")
_CALL_KEYS = ("block", "in", "out", "name", "repeat", "from", "if")
# For each kind of branch or loop: the keys that must name blocks, those that may, and the others.
CONTROL_KEYS = {
    "cond": (("then",), ("else",), ("cond", "shapes")),
    "case": (("branches",), ("negative",), ("case", "shapes")),
    "while": (("while", "do"), (), ("max_rounds", "limit", "over", "shapes", "rounds")),
    "scan": (("scan",), (), ("over", "length", "limit", "reverse", "shapes", "rounds")),
}


@dataclasses.dataclass
class Body:
    """The file's top level, or a block with its arguments substituted."""

    sections: Map
    steps: list[Map | BlockCall | ControlCall] = dataclasses.field(default_factory=list)
    # The totals with every block and repeat unrolled, to check against the limits.
    nodes: int = 0
    values: int = 0
    depth: int = 0
    has_states: bool = False
    """Whether it declares any, or uses a block that does."""


class BlockCall(NamedTuple):
    """A node that runs a block once, several times (`repeat`) or not at all (`if`)."""

    node: Map
    bodies: Sequence[Body]
    """One that serves every iteration, or one for each."""
    iterations: range

    def rounds(self) -> Iterator[tuple[str, Body]]:
        """Yields the body of each iteration, after the prefix of its names, such as `layer.3.`."""
        name = f"{self.node['name'].name()}." if "name" in self.node else ""
        for index, body in zip(self.iterations, itertools.cycle(self.bodies)):
            yield f"{name}{index}." if "repeat" in self.node else name, body


class ControlCall(NamedTuple):
    """A branch or a loop."""

    node: Map
    kind: str
    blocks: Mapping[str, Sequence[BlockCall]]
    """The bodies, by the node's keys."""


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
        return _Expander(root).body(section or root, ())


class _Block(NamedTuple):
    sections: Map
    defaults: dict[str, Entry | None]
    reads_index: bool


class _Expander:
    def __init__(self, root: Map) -> None:
        declared = declared_arguments(root)
        self._file_arguments = {name: value for name, (_, value) in declared.items() if value}
        blocks = root.get("blocks").as_map().pairs.values()
        self._blocks = {key.name(): self._define(entry) for key, entry in blocks}
        # Keyed by the block and its argument entries, which compare by identity. Calls therefore
        # share an expansion only if its errors would point at the same lines.
        self._bodies: dict[tuple[object, ...], Body] = {}
        self._substituted_values = 0

    def body(self, sections: Map, callers: tuple[str, ...]) -> Body:
        body = Body(sections, values=sections.size, has_states="states" in sections)
        for entry in listed(sections.get("nodes")):
            node = entry.as_map()
            body.nodes += 1
            if "block" in node and "cmd" not in node:
                body.steps.append(self._call(node, body, callers))
            elif kind := _control_kind(node):
                body.steps.append(self._control(node, kind, body, callers))
            else:
                body.steps.append(node)
            _check_size(node, body.nodes, body.values)
        return body

    def _define(self, entry: Entry) -> _Block:
        sections = entry.as_map().check_keys(*_BLOCK_KEYS)
        defaults = {}
        for name, (key, default) in declared_arguments(sections).items():
            if name in _CALL_KEYS or name == "cmd":
                raise key.error(f"an argument cannot be called {name!r}, which is a key of nodes")
            if default and self._file_arguments:
                default = substitute(default, self._file_arguments)
            defaults[name] = default
        is_declared = INDEX in defaults or INDEX in self._file_arguments
        return _Block(sections, defaults, not is_declared and mentions_index(sections))

    def _call(self, node: Map, caller: Body, callers: tuple[str, ...]) -> BlockCall:
        """Expands one use of a block, and adds its size to that of `caller`."""
        name = node["block"].name()
        if name not in self._blocks:
            raise node["block"].error(f"unknown block {name!r}{suggestion(name, self._blocks)}")
        if name in callers:
            raise node["block"].error(f"block {name!r} uses itself")
        if "name" in node:
            check_length(node["name"], len(node["name"].name()))
        block = self._blocks[name]
        arguments, iterations = _arguments(block, node), _iterations(node)
        count = iterations.stop - iterations.start
        caller.nodes += max(count - 1, 0)
        indices: Sequence[int | None] = [None]
        if block.reads_index and "repeat" in node:
            _check_size(node, caller.nodes, count * block.sections.size)
            indices = iterations or [iterations.start]
        bodies = []
        uses = count // len(indices)
        for index in indices:
            bodies.append(body := self._expansion(node, arguments, index, callers))
            collected = len(listed(body.sections.get("collect")))
            caller.nodes += uses * (body.nodes + collected)
            caller.values += uses * body.values
            caller.depth = max(caller.depth, body.depth + 1)
            caller.has_states |= body.has_states
            _check_size(node, caller.nodes, caller.values)
        return BlockCall(node, bodies, iterations)

    def _control(self, node: Map, kind: str, caller: Body, callers: tuple[str, ...]) -> ControlCall:
        required, optional, others = CONTROL_KEYS[kind]
        node.check_keys(*required, *optional, *others, "in", "out")
        found = {}
        for key in (*required, *(each for each in optional if not node.get(each).is_null)):
            entries = node[key].as_list() if key == "branches" else [node[key]]
            if not entries:
                raise node[key].error("a case needs a branch")
            found[key] = [self._call(_as_call(entry), caller, callers) for entry in entries]
            for call in found[key]:
                if call.bodies[0].has_states:
                    raise call.node.error("a branch or a loop cannot declare states: pass them in")
        return ControlCall(node, kind, found)

    def _expansion(
        self, node: Map, arguments: dict[str, Entry], index: int | None, callers: tuple[str, ...]
    ) -> Body:
        name = node["block"].name()
        key = (name, index, *arguments.values())
        body = self._bodies.get(key)
        if len(callers) + (body.depth if body else 0) >= limits.BLOCK_DEPTH:
            raise node.error(f"blocks are limited to {limits.BLOCK_DEPTH} levels")
        if body is None:
            visible = ChainMap(arguments, self._file_arguments)
            if index is not None:
                visible = visible.new_child({INDEX: Scalar(node["repeat"].mark, str(index))})
            with call_traceback(node):
                sections = substitute(self._blocks[name].sections, visible).as_map()
                # A skipped block adds nothing to its caller's size, but expanding it takes time.
                self._substituted_values += sections.size
                check_limits(node.mark, self._substituted_values)
                body = self._bodies[key] = self.body(sections, (*callers, name))
        return body


def listed(entry: Entry) -> Sequence[Entry]:
    """Returns the entries of a list that may be left out."""
    return () if isinstance(entry, Scalar) and entry.is_null else entry.as_list()


def output_count(body: Body) -> int:
    """Without `outputs`, a block has that of its last node."""
    return len(body.sections["outputs"].as_list()) if "outputs" in body.sections else 1


def _control_kind(node: Map) -> str | None:
    if "cmd" in node or "view" in node:
        return None
    return next((kind for kind in CONTROL_KEYS if kind in node), None)


def _as_call(entry: Entry) -> Map:
    """A body is a block's name, or a mapping of `block` with a `name` and arguments."""
    if not isinstance(entry, Map):
        return Map(entry.mark, [(Scalar(entry.mark, "block"), entry)])
    for key in _CALL_KEYS:
        if key in entry and key not in ("block", "name"):
            raise entry[key].error(f"the body of a branch or a loop takes no {key!r}")
    return entry


def _check_size(node: Map, nodes: int, values: int) -> None:
    if nodes > limits.NODES:
        raise node.error(
            f"a file is limited to {limits.NODES:,} nodes, counting every block and repeat"
        )
    check_limits(node.mark, values)


def _arguments(block: _Block, node: Map) -> dict[str, Entry]:
    node.check_keys(*block.defaults, *_CALL_KEYS)
    arguments = {}
    for name, default in block.defaults.items():
        value = node.find(name) or default
        if value is None:
            raise node.error(f"block {node['block'].name()!r} needs the argument {name!r}")
        arguments[name] = value
    return arguments


def _iterations(node: Map) -> range:
    if "from" in node and "repeat" not in node:
        raise node["from"].error("'from' numbers the rounds of a 'repeat', but there is none")
    first, count = read_count(node.get("from", "0")), read_count(node.get("repeat", "1"))
    return range(first, first + (count if node.get("if", "true").flag() else 0))

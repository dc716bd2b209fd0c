"""Builds the graph that a YAML file describes. The graph builder does the checking."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnc.commands.framework.base import Command, Forward
from nnc.commands.framework.registry import declaration_of
from nnc.core import shapes
from nnc.core.errors import (
    Error,
    GraphError,
    OperandError,
    OutOfMemoryError,
    ParameterError,
    brief,
    suggestion,
)
from nnc.formats.yaml import blocks, document, pairs
from nnc.formats.yaml.blocks import Body, Use
from nnc.formats.yaml.document import Entry, Table
from nnc.formats.yaml.pairs import Weights
from nnc.formats.yaml.syntax import VERSION, is_dtype, read_dtype, read_view
from nnc.formats.yaml.variables import Variables
from nnc.ir.builder import Builder
from nnc.ir.function import Function
from nnc.ir.symbols import Symbol
from nnc.ir.views import Slice, View

_SECTIONS = (
    "nnc",
    "inputs",
    "weights",
    "seed",
    "parameters",
    "constants",
    "blocks",
    "nodes",
    "outputs",
    "train",
)
_COMMAND_KEYS = ("cmd", "in", "out", "backward")
PREVIOUS = "^"


def read_graph(path: Path, weights: Weights) -> Function:
    try:
        with open_file(path, weights) as (root, arrays):
            return Reader(root, arrays).graph.function()
    except Error:
        raise
    except MemoryError:
        raise OutOfMemoryError(f"{path}: the graph does not fit in memory") from None


def open_file(
    path: Path, weights: Weights
) -> contextlib.AbstractContextManager[tuple[Table, Mapping[str, object]]]:
    """The top level of a graph file and its weights, from which a `Reader` builds the graph."""
    return pairs.opened(path, weights, _parse)


def _parse(text: bytes, path: Path) -> Table:
    root = document.parse(text, str(path)).table()
    _check_version(root)
    return root.only(*_SECTIONS)


@dataclasses.dataclass
class _Scope:
    """What names mean at the top level, or in one round of a block."""

    previous: Symbol | None
    prefix: str = ""
    symbols: dict[str, Symbol | None] = dataclasses.field(default_factory=dict)
    """A block's own names. Those of the top level are the graph's."""
    in_block: bool = False
    has_name: bool = True
    """Whether the prefix is this scope's own, so that it can name symbols of the graph."""


class Reader:
    """Builds a file's graph, and can add to it while the weights are open."""

    def __init__(self, root: Table, weights: Mapping[str, object]) -> None:
        body = blocks.expand(root)
        self.graph = Builder()
        self.seed = body.sections.get("seed", "0").count()
        self._root = body.sections
        self._variables = Variables(self.graph, weights, self.seed)
        self._declare_inputs(self._root)
        self._top = _Scope(_only(list(self.graph.inputs.values())))
        self._run(body, self._top)
        for name, (label, source) in self._root["outputs"].signature().items():
            symbol = self.symbol(source or label)
            with label.blame():
                self.graph.output(name, symbol)

    def extend(self, section: Table) -> None:
        """Add a section's inputs, variables and nodes, as if they followed the file's own."""
        self._declare_inputs(section)
        self._run(blocks.expand(self._root, section), self._top)

    def symbol(self, entry: Entry) -> Symbol:
        """What a name means at the top level."""
        found = self._symbol(entry, self._top)
        assert found, "only the inputs of a block can be empty"
        return found

    def _declare_inputs(self, section: Table) -> None:
        for key, entry in section.get("inputs").table().pairs.values():
            fields = entry.table().only("shape", "dtype", "image", "columns")
            name, dtype = key.name(), read_dtype(fields.get("dtype", "float32"))
            with fields["shape"].blame():
                self.graph.input(name, fields["shape"].value, dtype)
            if "image" in fields or "columns" in fields:
                image = fields["image"].table().value if "image" in fields else None
                columns = _read_columns(fields["columns"]) if "columns" in fields else None
                with (fields.find("image") or fields).blame():
                    self.graph.preprocess(name, image=image, columns=columns)

    def _run(self, body: Body, scope: _Scope) -> None:
        self._variables.declare(body.sections, scope.prefix)
        for step in body.steps:
            if isinstance(step, Use):
                names = self._out_names(step.node, scope)
                results = self._use(step, names, scope)
            else:
                names = self._out_names(step, scope)
                results = self._node(step, names, scope)
            if scope.in_block:
                scope.symbols.update((n, s) for n, s in zip(names, results, strict=False) if n)
            scope.previous = next(filter(None, results), None)

    def _node(self, node: Table, names: list[str | None], scope: _Scope) -> Sequence[Symbol | None]:
        operation = _read_operation(node)
        is_source = isinstance(operation, Command) and not operation.reads
        inputs = [] if is_source and "in" not in node else self._inputs(node, scope)
        out = None
        if "out" in node:
            entries = zip(node["out"].listed(), names, strict=True)
            out = [self._out(entry, name, scope) for entry, name in entries]
        with node.blame():
            made = self.graph.add(operation, inputs, out)
        return made if isinstance(made, tuple) else (made,)

    def _use(self, use: Use, names: list[str | None], scope: _Scope) -> Sequence[Symbol | None]:
        node, sections = use.node, use.body.sections
        with blocks.inside(node):
            slots = [entry.name() for entry in sections.get("inputs", "x").listed()]
            if len(set(slots)) < len(slots):
                raise sections["inputs"].error("the inputs of a block need different names")
        values = self._inputs(node, scope) if slots or "in" in node else []
        if len(values) != len(slots):
            message = f"expected {len(slots)} inputs ({', '.join(slots)}), found {len(values)}"
            raise (node.find("in") or node).error(message, OperandError)
        results = values[: len(sections.get("outputs", PREVIOUS).listed())]
        for index in use.rounds:
            prefix, given = use.prefix(index), dict(zip(slots, values, strict=True))
            inner = _Scope(_only(values), scope.prefix + prefix, given, True, bool(prefix))
            with blocks.inside(node):
                self._run(use.body, inner)
                outputs = sections.get("outputs", PREVIOUS).listed()
                results = [self._symbol(entry, inner) for entry in outputs]
            values = [*results, *values[len(results) :]][: len(slots)]
        if len(names) > len(results):
            message = f"expected at most {len(results)} outputs, found {len(names)}"
            raise node["out"].error(message, OperandError)
        for position, entry in enumerate(node["out"].listed() if names else ()):
            name = None if entry.is_null else entry.name()
            if name and not scope.in_block:
                # The result has a name already, so a view of all of it carries the new one.
                with entry.blame():
                    results[position] = self.graph.add(Slice(...), [results[position]], name)
        return results

    def _inputs(self, node: Table, scope: _Scope) -> list[Symbol | None]:
        if "in" not in node:
            return [_previous(node, scope)]
        return [None if e.is_null else self._symbol(e, scope) for e in node["in"].listed()]

    def _symbol(self, entry: Entry, scope: _Scope) -> Symbol | None:
        name = entry.name()
        if name in scope.symbols:
            return scope.symbols[name]
        if name == PREVIOUS and (scope.in_block or name not in self.graph):
            return _previous(entry, scope)
        full = name[1:] if scope.in_block and name.startswith("/") else scope.prefix + name
        if full in self.graph:
            return self.graph[full]
        if full in self._variables.weights:
            return self._variables.adopt(full, entry)
        raise entry.error(self._unknown(name, full, scope), GraphError)

    def _unknown(self, name: str, full: str, scope: _Scope) -> str:
        known = dict.fromkeys([*self.graph, *self._variables.weights])
        nearby = [n.removeprefix(scope.prefix) for n in known if n.startswith(scope.prefix)]
        message = f"unknown symbol or weight {full!r}{suggestion(name, [*scope.symbols, *nearby])}"
        if name in known:
            message += f" (the top level's {name!r} is written {'/' + name!r} in a block)"
        return message

    def _out_names(self, node: Table, scope: _Scope) -> list[str | None]:
        names: list[str | None] = []
        for entry in node["out"].listed() if "out" in node else ():
            label = entry.get("name") if isinstance(entry, Table) else entry
            name = None if label.is_null else label.name()
            if name in (scope.symbols if scope.in_block else self.graph) or (
                name and scope.in_block and name in names
            ):
                raise label.error(
                    f"the name {name!r} is taken: a symbol is written once", GraphError
                )
            names.append(name)
        return names

    def _out(self, entry: Entry, name: str | None, scope: _Scope) -> dict[str, Any] | None:
        """An entry of `out` as `Builder.add` takes it."""
        if entry.is_null:
            return None
        out: dict[str, Any] = {}
        if name and scope.has_name and scope.prefix + name not in self.graph:
            out["name"] = scope.prefix + name
        if isinstance(entry, Table):
            entry.only("name", "shape", "dtype", "like")
            if "shape" in entry:
                with entry["shape"].blame():
                    out["shape"] = shapes.as_shape(entry["shape"].value)
            if "dtype" in entry:
                out["dtype"] = read_dtype(entry["dtype"])
            if "like" in entry:
                out["like"] = self._symbol(entry["like"], scope)
        return out


def _check_version(root: Table) -> None:
    if "nnc" not in root:
        raise root.error(f"a graph file states its format's version: add `nnc: {VERSION}`")
    if (version := root["nnc"].count()) != VERSION:
        advice = ": upgrade nnc" if version > VERSION else ""
        raise root["nnc"].error(f"this nnc reads format version {VERSION}, not {version}{advice}")


def _read_columns(entry: Entry) -> Any:
    if isinstance(entry, Table):
        return {"except": [name.name() for name in entry.only("except")["except"].listed()]}
    return [name.name() for name in entry.listed()]


def _read_operation(node: Table) -> Command | View:
    if "cmd" not in node:
        if "view" in node:
            return read_view(node)
        raise node.error(f"a node needs 'cmd', 'view' or 'block', found {brief(list(node.pairs))}")
    command = read_command(node, _COMMAND_KEYS)
    is_backward = "backward" in node and node["backward"].flag()
    with node.blame():
        return command.backward if is_backward else command


def read_command(node: Table, other_keys: Sequence[str]) -> Forward:
    """The command that `cmd` names. Every key but `other_keys` is a parameter of it."""
    name = node["cmd"].name()
    with node["cmd"].blame():
        declaration = declaration_of(name)
    known = [*declaration.parameters, *other_keys]
    for text, (key, _) in node.pairs.items():
        if text not in known:
            message = f"{name}: unknown parameter {brief(text)}{suggestion(text, known)}"
            raise ParameterError(message, text).within(key.place)
    values = node.values_except(other_keys)
    for text, value in values.items():
        if isinstance(value, str) and is_dtype(declaration.parameters[text]):
            values[text] = read_dtype(node[text])
    with node.blame():
        return declaration(**values)


def _only(inputs: Sequence[Symbol | None]) -> Symbol | None:
    return inputs[0] if len(inputs) == 1 else None


def _previous(mention: Entry, scope: _Scope) -> Symbol:
    if scope.previous is None:
        raise mention.error(
            "there is no previous output, nor a sole input, to take: name one", GraphError
        )
    return scope.previous

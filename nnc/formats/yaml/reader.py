"""Builds the function that a graph file describes.

A load has four stages. `document` parses the YAML into entries that carry their line and column.
`graph_file` checks the version, substitutes the file's arguments and opens the weights. `blocks`
substitutes the arguments of blocks and checks the size limits. `Reader` then walks the expanded
nodes in order, and makes the same calls on a `Builder` as a Python program would. The builder does
all checking of shapes, dtypes and parameters, and the reader adds the place in the file to its
errors.

Each iteration of a block has a scope. A name is looked up among the block's own inputs and results,
then with the scope's prefix among the graph's symbols, and then among the weights, which need no
declaration. In a block, `/name` refers to the top level. `^` is the previous node's output, which
is also the input of a node that has no `in`. An input such as `2` is a number only if none of
these lookups finds it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.core.errors import Error, GraphError, OperandError, OutOfMemoryError, suggestion
from nnc.formats import Weights
from nnc.formats.yaml import blocks, control
from nnc.formats.yaml.blocks import BlockCall, Body, ControlCall
from nnc.formats.yaml.document import Entry, Map
from nnc.formats.yaml.graph_file import open_graph_file
from nnc.formats.yaml.numbers import Number, NumberPool, as_number
from nnc.formats.yaml.states import StateLoader
from nnc.formats.yaml.syntax import read_count, read_dtype, read_operation, read_shape
from nnc.formats.yaml.weight_loader import WeightLoader
from nnc.ir.builder import Builder
from nnc.ir.function import Function
from nnc.ir.symbols import Symbol
from nnc.ir.views import Slice

PREVIOUS = "^"


def read_graph(path: Path, weights: Weights, arguments: Mapping[str, object]) -> Function:
    try:
        with open_graph_file(path, weights, arguments) as (root, arrays):
            return Reader(root, arrays).graph.function()
    except Error:
        raise
    except MemoryError:
        raise OutOfMemoryError(f"{path}: the graph does not fit in memory") from None


@dataclasses.dataclass
class _Scope:
    """The names that are visible at the top level, or in one iteration of a block."""

    previous: Symbol | None
    prefix: str = ""
    symbols: dict[str, Symbol | None] = dataclasses.field(default_factory=dict)
    """A block's local names. The top level has none, since it uses the graph's."""
    in_block: bool = False
    has_name: bool = True
    """False in an unnamed block, which has no prefix of its own to name its results by."""


class Reader:
    """Builds a file's graph. `extend` can add to it for as long as the weights are open."""

    def __init__(self, root: Map, weights: Mapping[str, object]) -> None:
        body = blocks.expand(root)
        self.graph = Builder()
        self.seed = read_count(body.sections.get("seed", "0"))
        self._root = body.sections
        self._loader = WeightLoader(self.graph, weights, self.seed, root.get("compute_dtype"))
        self._states = StateLoader(self.graph, self._loader)
        self._numbers = NumberPool(self.graph)
        self._declare_inputs(self._root)
        self._top = _Scope(_sole(list(self.graph.inputs.values())))
        self._states.declare(body)
        self._build(body, self._top)
        for name, (label, source) in self._root["outputs"].named_values().items():
            symbol = self.symbol(source or label)
            with label.locate_errors():
                self.graph.output(name, symbol)

    def extend(self, section: Map) -> None:
        """Adds a section's inputs, variables and nodes, as if they followed the file's own."""
        self._declare_inputs(section)
        body = blocks.expand(self._root, section)
        self._states.declare(body)
        self._build(body, self._top)

    def symbol(self, entry: Entry) -> Symbol:
        """Looks up a name at the top level."""
        found = self._symbol(entry, self._top)
        assert found, "only the inputs of a block can be empty"
        return found

    def _declare_inputs(self, section: Map) -> None:
        for key, entry in section.get("inputs").as_map().pairs.values():
            fields = entry.as_map().check_keys("shape", "dtype", "image", "columns")
            name, dtype = key.name(), read_dtype(fields.get("dtype", "float32"))
            with fields["shape"].locate_errors():
                self.graph.input(name, fields["shape"].value, dtype)
            if "image" in fields or "columns" in fields:
                image = fields["image"].as_map().value if "image" in fields else None
                columns = _read_columns(fields["columns"]) if "columns" in fields else None
                with (fields.find("image") or fields).locate_errors():
                    self.graph.preprocess(name, image=image, columns=columns)

    def _build(self, body: Body, scope: _Scope) -> None:
        self._loader.declare(body.sections, scope.prefix)
        states = self._states.take(body)
        for name, state in states.items() if scope.in_block else ():
            if scope.symbols.setdefault(name, state) is not state:
                raise body.sections["states"].error(f"{name!r} is an input of the block already")
        for step in body.steps:
            names = self._out_names(step if isinstance(step, Map) else step.node, scope)
            if isinstance(step, BlockCall):
                results = self._call(step, names, scope)
            elif isinstance(step, ControlCall):
                results = [*self._control(step, names, scope)]
            else:
                results = self._node(step, names, scope)
            if scope.in_block:
                scope.symbols.update((n, s) for n, s in zip(names, results, strict=False) if n)
            scope.previous = next(filter(None, results), None)
        self._states.update(body, states, lambda entry: self._required(entry, scope))

    def _node(self, node: Map, names: list[str | None], scope: _Scope) -> list[Symbol | None]:
        operation = read_operation(node)
        is_source = isinstance(operation, Command) and not operation.reads
        inputs = [] if is_source and "in" not in node else self._inputs(node, scope, operation)
        out = self._outs(node, names, scope)
        with node.locate_errors():
            made = self.graph.add(operation, inputs, out)
        return list(made) if isinstance(made, tuple) else [made]

    def _control(self, call: ControlCall, names: list[str | None], scope: _Scope) -> list[Symbol]:
        def build(block: BlockCall, values: list[Symbol]) -> tuple[list[Symbol], list[Symbol]]:
            ((prefix, body),) = block.rounds()
            given = _bind_inputs(body, block.node, [*values])
            inner = _Scope(_sole(values), scope.prefix + prefix, given, in_block=True)
            with blocks.call_traceback(block.node):
                self._build(body, inner)
                outputs = body.sections.get("outputs", PREVIOUS).as_list()
                collected = blocks.listed(body.sections.get("collect"))
                return (
                    [self._required(entry, inner) for entry in outputs],
                    [self._required(entry, inner) for entry in collected],
                )

        node, first = call.node, next(iter(call.blocks.values()))[0]
        rows = len(blocks.listed(node.get("over"))) if call.kind == "scan" else 0
        takes_inputs = "in" in node or len(_input_names(first.bodies[0], first.node)) > rows
        inputs = self._inputs(node, scope) if takes_inputs else []
        if None in inputs:
            raise node["in"].error("a branch or a loop has no empty inputs", OperandError)
        context = control.Context(self.graph, lambda entry: self._required(entry, scope), build)
        out = self._outs(node, names, scope)
        return control.add_control(call, list(filter(None, inputs)), out, context)

    def _call(self, call: BlockCall, names: list[str | None], scope: _Scope) -> list[Symbol | None]:
        node = call.node
        takes_inputs = "in" in node or _input_names(call.bodies[0], node)
        values = self._inputs(node, scope) if takes_inputs else []
        _bind_inputs(call.bodies[0], node, values)
        # A block that is skipped passes its inputs through.
        results = values[: blocks.output_count(call.bodies[0])]
        collected: list[list[Symbol]] = []
        for prefix, body in call.rounds():
            given = _bind_inputs(body, node, values)
            inner = _Scope(_sole(values), scope.prefix + prefix, given, True, bool(prefix))
            with blocks.call_traceback(node):
                self._build(body, inner)
                outputs = body.sections.get("outputs", PREVIOUS).as_list()
                results = [self._symbol(entry, inner) for entry in outputs]
                wanted = blocks.listed(body.sections.get("collect"))
                collected.append([self._required(entry, inner) for entry in wanted])
            # The outputs become the first inputs of the next iteration.
            values = [*results, *values[len(results) :]][: len(values)]
        for rounds in zip(*collected, strict=False):
            is_wanted = not results or any(names[len(results) :][:1])
            results.append(self._stack(rounds, node) if is_wanted else None)
        if len(names) > len(results) and not collected and "collect" in call.bodies[0].sections:
            raise node["out"].error("the block is skipped, so it collects nothing", OperandError)
        if len(names) > len(results):
            message = f"expected at most {len(results)} outputs, found {len(names)}"
            raise node["out"].error(message, OperandError)
        for position, entry in enumerate(node["out"].as_list() if names else ()):
            name = None if entry.is_null else entry.name()
            if name and not scope.in_block:
                # The result already has a name, so the new one goes to an identity view of it.
                with entry.locate_errors():
                    results[position] = self.graph.add(Slice(...), [results[position]], name)
        return results

    def _stack(self, rounds: Sequence[Symbol], call: Map) -> Symbol:
        """Joins what the rounds of a block have collected, along a new first axis."""
        try:
            stack: Symbol = self.graph.add(cmd.concat(), [each[None] for each in rounds])
        except Error as error:
            raise error.within("collect").within(call.place) from None
        return stack

    def _inputs(self, node: Map, scope: _Scope, operation: object = None) -> list[Symbol | None]:
        if "in" not in node:
            return [self._loader.as_operand(_previous(node, scope))]
        inputs = [None if e.is_null else self._operand(e, scope) for e in node["in"].as_list()]
        return self._numbers.symbols(inputs, operation)

    def _operand(self, entry: Entry, scope: _Scope) -> Symbol | Number | None:
        name, full = entry.name(), _full_name(entry.name(), scope)
        is_known = name in scope.symbols or full in self.graph or full in self._loader.weights
        if not is_known and (number := as_number(entry)):
            return number
        symbol = self._symbol(entry, scope)
        return symbol and self._loader.as_operand(symbol)

    def _required(self, entry: Entry, scope: _Scope) -> Symbol:
        if not (symbol := self._symbol(entry, scope)):
            raise entry.error(f"the input {entry.name()!r} is left empty", OperandError)
        return self._loader.as_operand(symbol)

    def _symbol(self, entry: Entry, scope: _Scope) -> Symbol | None:
        name = entry.name()
        if name in scope.symbols:
            return scope.symbols[name]
        if name == PREVIOUS and (scope.in_block or name not in self.graph):
            return _previous(entry, scope)
        full = _full_name(name, scope)
        if full in self.graph:
            return self.graph[full]
        if full in self._loader.weights:
            return self._loader.add_undeclared(full, entry)
        raise entry.error(self._unknown_name_message(name, full, scope), GraphError)

    def _unknown_name_message(self, name: str, full: str, scope: _Scope) -> str:
        known = dict.fromkeys([*self.graph, *self._loader.weights])
        nearby = [n.removeprefix(scope.prefix) for n in known if n.startswith(scope.prefix)]
        message = f"unknown symbol or weight {full!r}{suggestion(name, [*scope.symbols, *nearby])}"
        if name in known:
            message += f" (the top level's {name!r} is written {'/' + name!r} in a block)"
        return message

    def _out_names(self, node: Map, scope: _Scope) -> list[str | None]:
        names: list[str | None] = []
        for entry in node["out"].as_list() if "out" in node else ():
            label = entry.get("name") if isinstance(entry, Map) else entry
            name = None if label.is_null else label.name()
            if name in (scope.symbols if scope.in_block else self.graph) or (
                name and scope.in_block and name in names
            ):
                raise label.error(
                    f"the name {name!r} is taken: a symbol is written once", GraphError
                )
            names.append(name)
        return names

    def _outs(self, node: Map, names: list[str | None], scope: _Scope) -> list[Any] | None:
        if "out" not in node:
            return None
        entries = zip(node["out"].as_list(), names, strict=True)
        return [self._out(entry, name, scope) for entry, name in entries]

    def _out(self, entry: Entry, name: str | None, scope: _Scope) -> dict[str, Any] | None:
        """Converts one entry of a node's `out` to the form that `Builder.add` takes."""
        if entry.is_null:
            return None
        out: dict[str, Any] = {}
        hides_weight = scope.in_block and not scope.prefix and name in self._loader.weights
        if name and scope.has_name and scope.prefix + name not in self.graph and not hides_weight:
            out["name"] = scope.prefix + name
        if isinstance(entry, Map):
            entry.check_keys("name", "shape", "dtype", "like")
            if "shape" in entry:
                out["shape"] = read_shape(entry["shape"])
            if "dtype" in entry:
                out["dtype"] = read_dtype(entry["dtype"])
            if "like" in entry:
                model = self._symbol(entry["like"], scope)
                out["like"] = model and self._loader.as_operand(model)
        return out


def _full_name(name: str, scope: _Scope) -> str:
    return name[1:] if scope.in_block and name.startswith("/") else scope.prefix + name


def _input_names(body: Body, call: Map) -> list[str]:
    with blocks.call_traceback(call):
        names = [entry.name() for entry in body.sections.get("inputs", "x").as_list()]
        if len(set(names)) < len(names):
            raise body.sections["inputs"].error("the inputs of a block need different names")
    return names


def _bind_inputs(body: Body, call: Map, values: list[Symbol | None]) -> dict[str, Symbol | None]:
    if len(values) != len(names := _input_names(body, call)):
        message = f"expected {len(names)} inputs ({', '.join(names)}), found {len(values)}"
        raise (call.find("in") or call).error(message, OperandError)
    return dict(zip(names, values, strict=True))


def _read_columns(entry: Entry) -> Any:
    if isinstance(entry, Map):
        return {"except": [name.name() for name in entry.check_keys("except")["except"].as_list()]}
    return [name.name() for name in entry.as_list()]


def _sole(inputs: Sequence[Symbol | None]) -> Symbol | None:
    return inputs[0] if len(inputs) == 1 else None


def _previous(mention: Entry, scope: _Scope) -> Symbol:
    if scope.previous is None:
        raise mention.error(
            "there is no previous output, nor a sole input, to take: name one", GraphError
        )
    return scope.previous

"""Builds a function node by node. Every addition is checked, and an error changes nothing."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, cast

from nnc.core import dims, shapes
from nnc.core.dims import Dim, Size
from nnc.core.dtypes import DTypeLike, as_dtype
from nnc.core.errors import (
    GraphError,
    ShapeError,
    brief,
    error_context,
    suggestion,
)
from nnc.core.shapes import ShapeLike, Spec
from nnc.ir.dimensions import definitions
from nnc.ir.function import Function
from nnc.ir.node_list import NodeList
from nnc.ir.nodes import Node
from nnc.ir.preprocessing import Preprocessing
from nnc.ir.state_sizes import implied_sizes
from nnc.ir.states import State, check_update, initial_value
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Value


class Builder(NodeList):
    """The mutable counterpart of a `Function`. File readers use it, and `Graph` extends it."""

    def __init__(self) -> None:
        super().__init__()
        self._inputs: dict[str, Symbol] = {}
        self._preprocessing: dict[str, Preprocessing] = {}
        self._outputs: dict[str, Symbol] = {}
        self._states: dict[str, State] = {}
        self._updates: Sequence[Node] = ()
        self._aliases: dict[Value, Value] = {}

    @property
    def inputs(self) -> Mapping[str, Symbol]:
        """The inputs, by name."""
        return MappingProxyType(self._inputs)

    @property
    def states(self) -> Mapping[str, Symbol]:
        """The symbols that `add_state` and `carry` have declared."""
        return {name: self._symbols[name] for name in self._states}

    @property
    def preprocessing(self) -> Mapping[str, Preprocessing]:
        """The `image` and `columns` of each input for which `preprocess` has stated them."""
        return MappingProxyType(self._preprocessing)

    @property
    def outputs(self) -> Mapping[str, Symbol]:
        """The outputs, by name."""
        return MappingProxyType(self._outputs)

    def input(self, name: str, shape: ShapeLike, dtype: DTypeLike = "float32") -> Symbol:
        """Declare an input. A size may be a name, which takes its value when the plan runs."""
        self._require_unused(name)
        with error_context(f"input {name!r}"):
            spec = _argument_spec(shape, dtype)
        self._inputs[name] = self._add_argument(Value(name, spec, Kind.INPUT))
        return self._inputs[name]

    def add_state(
        self, name: str, shape: ShapeLike, dtype: DTypeLike = "float32", value: object = None
    ) -> Symbol:
        """Declare a tensor that a session keeps between runs. It starts as zeros, or as `value`.

        A named size that no input has starts at 0, or at that of `value`, and follows the updates.
        """
        self._require_unused(name)
        with error_context(f"state {name!r}"):
            spec = _argument_spec(shape, dtype)
            initial = None if value is None else initial_value(spec, value)
        symbol = self._add_argument(Value(name, spec, Kind.STATE))
        self._states[name] = State(symbol, initial)
        return symbol

    def update(self, state: Symbol | str, value: Symbol | str) -> None:
        """Give `state` the contents of `value` for the next run. This run reads the old ones."""
        old, new = self.symbol(state), self.symbol(value)
        if old.kind is not Kind.STATE:
            raise GraphError(f"{old.name!r} is no state, but of kind {old.kind.value!r}")
        if self._states[old.name].update is not None:
            raise GraphError(f"state {old.name!r} has an update already")
        check_update(old, new, dims.names(tuple(each.shape for each in self._inputs.values())))
        self._states[old.name] = self._states[old.name]._replace(update=new)

    def carry(self, pairs: Mapping[str, str]) -> None:
        """Turn each input, with the output that is its next value, into one state.

        Runs then neither take those inputs nor return those outputs. A state's size that must equal
        another, as an unnamed batch must equal that of the inputs, takes the other's name.
        """
        if not isinstance(pairs, Mapping):
            raise GraphError(f"expected a mapping from inputs to outputs, found {brief(pairs)}")
        for old, new in pairs.items():
            for name, table, kind in ((old, self._inputs, "input"), (new, self._outputs, "output")):
                if name not in self or name not in table:
                    raise GraphError(f"unknown {kind} {brief(name)}{suggestion(name, table)}")
            check_update(self._inputs[old], self._outputs[new], ())
        updates: dict[Value, Value] = {self._inputs[a]: self._outputs[b] for a, b in pairs.items()}
        others = [x for x in (*self._inputs.values(), *self.states.values()) if x not in updates]
        self._resize(implied_sizes(updates, self._nodes, others, self._dimensions))
        for old, new in pairs.items():
            symbol = self._inputs.pop(old)
            symbol.kind = Kind.STATE
            self._preprocessing.pop(old, None)
            initial = symbol.origin.initial if symbol.origin else None
            self._states[old] = State(symbol, initial, self._outputs[new])
        for new in set(pairs.values()):
            if self._outputs.pop(new).name != new:
                del self._symbols[new]

    def preprocess(
        self,
        name: str,
        *,
        image: Mapping[str, Any] | None = None,
        columns: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """State how pictures, or a table's columns, become an input. Plans take arrays as they are.

        `nnc.read_input` and the command line follow this, and `save` keeps it.
        """
        if name not in self or name not in self._inputs:
            raise GraphError(f"unknown input {brief(name)}{suggestion(name, self._inputs)}")
        with error_context(f"input {name!r}"):
            self._preprocessing[name] = Preprocessing.of(self._inputs[name].spec, image, columns)

    def output(self, name: str, symbol: Symbol | str | None = None) -> Symbol:
        """Have plans return `symbol` under `name`. Without `symbol`, it is the one of that name."""
        found = self.symbol(name if symbol is None else symbol)
        if name not in self or self._symbols[name] is not found:
            self._require_unused(name)
        self._symbols[name] = self._outputs[name] = found
        return found

    def rename(self, symbol: Symbol | str, name: str) -> None:
        """Give a computed symbol another name."""
        found = self.symbol(symbol)
        if found.kind is not Kind.COMPUTED or found.name in self._outputs:
            raise GraphError(f"{found.name!r} is an input, output or variable, and keeps its name")
        self._require_unused(name)
        self._symbols[name] = self._symbols.pop(found.name)
        found.name = name

    def function(self, outputs: Mapping[str, Symbol] | None = None) -> Function:
        """A snapshot of this graph, with its own outputs or the given ones.

        The snapshot shares the variables. `snapshot[symbol.name]` is the value for a symbol.
        """
        return Function(
            self._inputs,
            [s for name, s in self._symbols.items() if s.variable and name == s.name],
            [*self._nodes, *self._updates],
            self._outputs if outputs is None else outputs,
            self._aliases,
            self._preprocessing,
            self._states,
        ).clone(lambda s: Value(s.name, s.spec, s.kind, s.variable, s.origin))

    @contextlib.contextmanager
    def separate_nodes(self) -> Iterator[list[Node[Symbol]]]:
        """Moves the nodes that a block adds to a list, for a body. Their names become free."""
        start, taken = len(self._nodes), list[Node[Symbol]]()
        yield taken
        taken += self._nodes[start:]
        results = {symbol for node in taken for symbol in node.results}
        updates = (state.update for state in self._states.values())
        for symbol in results.intersection([*self._outputs.values(), *updates]):
            raise GraphError(
                f"{symbol.name!r} exists only inside a branch or a loop, so it cannot be an "
                "output or an update: return it from there"
            )
        del self._nodes[start:]
        for symbol in results:
            del self._symbols[symbol.name]
        self._in_bodies |= results

    def writes_in(self, nodes: Sequence[Node]) -> dict[Symbol, Symbol]:
        """Maps the old value of each tensor that a body's `nodes` overwrite to the new one.

        Only the graph of `nnc.compile` has such writes.
        """
        return {}

    def note_write(self, old: Symbol, new: Symbol) -> None:
        """Notes that a tensor of `writes_in` holds `new` after the branch or loop."""

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {symbol.spec}" for name, symbol in self._inputs.items())
        outputs = ", ".join(f"{name}: {symbol.spec}" for name, symbol in self._outputs.items())
        return f"<graph of {len(self._nodes)} nodes: ({inputs}) -> ({outputs})>"

    def _adopt(self, function: Function) -> None:
        """Replaces the contents by those of `function`. Symbols whose names it has stay valid."""
        symbols: dict[str, Symbol] = {}
        declared = set(function.variables)

        def symbol_for(value: Value) -> Value:
            if value.kind is Kind.UPDATED and value not in declared:
                return value  # optimiser state and new values take up no names
            known = self._symbols.get(value.name)
            symbols[value.name] = self._symbol_type()(self, value) if known is None else known
            return symbols[value.name]

        own = function.clone(symbol_for)
        outputs = {name: symbols[value.name] for name, value in own.outputs.items()}
        # The tables are updated in place, since users may hold live views of them.
        for name in self._symbols.keys() - symbols.keys() - outputs.keys():
            for table in (self._symbols, self._parameters, self._constants):
                table.pop(name, None)
        self._stored.clear()
        for symbol in symbols.values():
            self._register(symbol)
        self._symbols.update(outputs)
        self._outputs.update(outputs)
        self._inputs.update({name: symbols[name] for name in own.inputs})
        self._states = dict(own.states)
        for name in definitions(self._nodes):
            del self._dimensions[name]
        self._dimensions.update(own.dimensions)
        self._preprocessing.update(own.preprocessing)
        self._nodes = cast("list[Node[Symbol]]", list(own.body))
        self._updates, self._aliases = own.updates, dict(own.aliases)

    def _resize(self, sizes: Mapping[str, Size]) -> None:
        """Replaces each named dimension by its entry in `sizes`, throughout the graph."""
        if not (gone := {name for name, size in sizes.items() if str(size) != name}):
            return
        resized = functools.cache(lambda shape: dims.substitute(shape, sizes))
        specs = {s: Spec(resized(s.shape), s.dtype) for s in self._symbols.values()}
        self._nodes = [
            node._replace(operation=node.operation.sized(sizes))
            if gone & node.operation.size_names
            else node
            for node in self._nodes
        ]
        for symbol, spec in specs.items():
            symbol.spec = spec
        for name in gone:
            del self._dimensions[name]

    def _truncate(self, symbols: int, nodes: int) -> None:
        for name in itertools.islice(reversed(self._symbols), max(len(self._symbols) - symbols, 0)):
            self._outputs.pop(name, None)
        super()._truncate(symbols, nodes)

    def _add_argument(self, value: Value) -> Symbol:
        if known := dims.names(value.shape) & self._dimensions.keys():
            for name in sorted(known & definitions(self._nodes).keys()):
                raise GraphError(
                    f"{value.kind} {value.name!r} cannot have the dimension {name!r}, "
                    "which is computed in each run"
                )
        self._dimensions.update({str(size): size for size in value.shape if isinstance(size, Dim)})
        return self._register(self._symbol_type()(self, value))


def _argument_spec(shape: ShapeLike, dtype: DTypeLike) -> Spec:
    spec = Spec(shapes.as_shape(shape), as_dtype(dtype))
    for size in spec.shape:
        if isinstance(size, Dim) and not dims.is_name(str(size)):
            raise ShapeError(f"a size must be a whole number or a name, found {size!r}")
    return spec

"""A graph's nodes, and the checks that a new one must pass."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias, overload

from nnc.commands.communication import Communication
from nnc.commands.dimensions import dimension
from nnc.commands.framework.base import Command, Forward
from nnc.commands.optimizers import Optimizer
from nnc.commands.sorting import top_k
from nnc.core import dims, shapes
from nnc.core.creation import TensorLike, as_tensor
from nnc.core.dims import Dim
from nnc.core.dtypes import as_dtype
from nnc.core.errors import (
    Error,
    GraphError,
    OperandError,
    ShapeError,
    brief,
    error_context,
    suggestion,
)
from nnc.core.shapes import Spec
from nnc.ir.dimensions import definitions
from nnc.ir.nodes import Node, specs_of
from nnc.ir.shared import SharedTensor, require_underived
from nnc.ir.symbol_table import SymbolTable
from nnc.ir.symbols import PendingSymbol, Symbol
from nnc.ir.values import Kind, Value
from nnc.ir.variables import Variable
from nnc.ir.views import View

Operand: TypeAlias = "Symbol | str | TensorLike | None"
Out: TypeAlias = "str | Mapping[str, Any] | None"


class NodeList(SymbolTable):
    """The part of a builder that knows no inputs, outputs or states."""

    def __init__(self) -> None:
        super().__init__()
        self._dimensions: dict[str, Dim] = {}
        self._nodes: list[Node[Symbol]] = []
        self._in_bodies: set[Symbol] = set()

    @property
    def dimensions(self) -> Mapping[str, Dim]:
        """The sizes to which the inputs, the states and `dimension` nodes give names."""
        return MappingProxyType(self._dimensions)

    @property
    def nodes(self) -> tuple[Node[Symbol], ...]:
        """The nodes, in an order in which they can run."""
        return tuple(self._nodes)

    @property
    def last_node(self) -> Node[Symbol]:
        return self._nodes[-1]

    def producer(self, symbol: Symbol) -> Node[Symbol] | None:
        """The node that computes `symbol`, if any. Recent nodes are found fastest."""
        wanted = symbol.added() if isinstance(symbol, PendingSymbol) else symbol
        nodes = reversed(self._nodes) if wanted.kind is Kind.COMPUTED else ()
        return next((node for node in nodes for y in node.outputs if y is wanted), None)

    def capture(self, value: TensorLike) -> Symbol:
        """The symbol for a tensor in an expression: a constant, which equal tensors share.

        A module's parameter, or a view of one, is shared rather than copied.
        """
        if isinstance(value, SharedTensor):
            (symbol,) = self.share([value.as_value(value.name or "parameter")])
            for view in value.as_views():
                symbol = self.add(view, [symbol])
            return symbol
        return self._constant_for(require_underived(as_tensor(value)))

    def add_expression(self, operation: Command | View, operands: Sequence[Any], out: Any) -> Any:
        """Does what `add` does, but with a `capture` of each tensor in place of a reference."""
        counts = len(self._symbols), len(self._nodes)
        try:
            with error_context(operation.title):
                inputs = [x if isinstance(x, Symbol | None) else self.capture(x) for x in operands]
            return self.add(operation, inputs, out)
        except Error:
            self._truncate(*counts)
            raise

    @overload
    def add(  # type: ignore[overload-overlap]
        self, command: top_k, inputs: Sequence[Operand] = (), out: None = None
    ) -> tuple[Symbol, Symbol]: ...
    @overload
    def add(
        self,
        command: Optimizer | Communication,
        inputs: Sequence[Operand] = (),
        out: Out | Sequence[Out] = None,
    ) -> Any: ...
    @overload
    def add(
        self, command: Forward | View, inputs: Sequence[Operand] = (), out: Out = None
    ) -> Symbol: ...
    @overload
    def add(
        self,
        command: Command | View,
        inputs: Sequence[Operand] = (),
        out: Out | Sequence[Out] = None,
    ) -> Any: ...
    def add(
        self,
        command: Command | View,
        inputs: Sequence[Operand] = (),
        out: Out | Sequence[Out] = None,
    ) -> Any:
        """Add a node. Returns its symbol, or a tuple if it has several.

        An input is a symbol, its name, None, or a concrete tensor that every run reads afresh.
        `out` names the outputs, with None for one to leave out. Where a shape cannot be inferred,
        give a mapping of `name` with `shape` and `dtype`, or with `like`.
        """
        entries = None if out is None else shapes.listed(out)
        counts = len(self._symbols), len(self._nodes)
        try:
            node = self._node(command, inputs, entries)
        except Error as error:
            self._truncate(*counts)
            names = (e.get("name") if isinstance(e, Mapping) else e for e in entries or ())
            name = next((name for name in names if isinstance(name, str)), None)
            raise error.within(f"node {name!r}" if name else f"node {len(self._nodes)}") from None
        for symbol in (*node.operands, *node.results):
            if symbol.name not in self._symbols:
                self._register(symbol)
        self._nodes.append(node)
        self._dimensions.update({n: dims.terms.named(n) for n in command.defined_dimensions})
        made: tuple[Value | None, ...] = tuple(node.results)
        if entries is not None:
            made = (*node.outputs, *[None] * len(entries))[: len(entries)]
        return made[0] if len(made) == 1 else made

    def symbol(self, reference: Symbol | str) -> Symbol:
        """Looks up a name, or checks that a symbol belongs to this graph."""
        if not isinstance(reference, Symbol):
            return self[reference]
        if isinstance(reference, PendingSymbol):
            reference = reference.added()
        if self._symbols.get(reference.name) is not reference:
            if reference.graph is self and reference in self._in_bodies:
                raise GraphError(
                    f"symbol {reference.name!r} exists only inside a branch or a loop: "
                    "return it from there"
                )
            raise GraphError(f"symbol {reference.name!r} belongs to another graph")
        return reference

    def unused_dimension(self, stem: str) -> str:
        names = (f"{stem}_{number}" for number in itertools.count(1))
        return next(name for name in names if name not in self._dimensions)

    def new_dimension(self, name: str) -> Dim:
        """Reserves a name for a branch or a loop to define."""
        if not dims.is_name(name):
            raise ShapeError(f"a dimension's name has letters, digits and _, found {brief(name)}")
        if name in self._dimensions:
            raise GraphError(f"the graph has a dimension {name!r} already")
        return self._dimensions.setdefault(name, dims.terms.named(name))

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Takes back what a block has added if that raises."""
        counts, dimensions = (len(self._symbols), len(self._nodes)), set(self._dimensions)
        try:
            yield
        except BaseException:
            self._truncate(*counts)
            for name in self._dimensions.keys() - dimensions:
                del self._dimensions[name]
            raise

    def _truncate(self, symbols: int, nodes: int) -> None:
        """Takes back what the operands of a refused node have added."""
        for name in definitions(self._nodes[nodes:]):
            del self._dimensions[name]
        del self._nodes[nodes:]
        while len(self._symbols) > symbols:
            name, _ = self._symbols.popitem()
            for table in (self._parameters, self._constants):
                table.pop(name, None)

    def _node(
        self, operation: object, inputs: object, entries: Sequence[Any] | None
    ) -> Node[Symbol]:
        if not isinstance(inputs, list | tuple):
            raise OperandError(f"inputs must be a list of operands, found {type(inputs).__name__}")
        declared = [self._declared(entry) for entry in entries or ()]
        names = [name for name, _ in declared if name is not None]
        if len(set(names)) < len(names):
            raise GraphError(f"a symbol is written once, but out is {brief(names)}")
        sources = [self._operand(operand, names) for operand in inputs]
        wanted = None if entries is None else [spec for _, spec in declared]
        if not isinstance(operation, Command | View):
            raise OperandError(f"expected a command, such as cmd.relu(), found {brief(operation)}")
        if isinstance(operation, dimension) and operation.called in self._dimensions:
            raise GraphError(f"the graph has a dimension {operation.called!r} already")
        used, specs = operation.infer_node(specs_of(sources), wanted, self._dimensions)
        given = itertools.chain((name for name, _ in declared), itertools.repeat(None))
        kind = self._symbol_type(operation)
        outputs = [
            spec and kind(self, Value(name or self._names.fresh(operation.name, names), spec))
            for spec, name in zip(specs, given, strict=False)
        ]
        read = [sources[index] if spec else None for index, spec in enumerate(used)]
        return Node(operation, tuple(read), tuple(outputs))

    def _operand(self, operand: object, reserved: Sequence[str]) -> Symbol | None:
        if operand is None or isinstance(operand, Symbol | str):
            return None if operand is None else self.symbol(operand)
        if isinstance(operand, SharedTensor):
            symbol = self.capture(operand)
            if symbol.name in reserved:
                raise GraphError(f"the name {symbol.name!r} is taken: a symbol is written once")
            return symbol
        bound = require_underived(as_tensor(operand))
        name = self._names.fresh("tensor", reserved)
        return self._symbol_type()(
            self, Value(name, bound.layout.spec, Kind.BOUND, Variable(bound))
        )

    def _declared(self, entry: object) -> tuple[str | None, Spec | bool | None]:
        """Parses an entry of `out` into a name and what `infer_node` takes for that output."""
        if entry is None:
            return None, None
        fields: Mapping[str, Any] = entry if isinstance(entry, Mapping) else {"name": entry}
        keys = ("name", "shape", "dtype", "like")
        for key in fields.keys() - keys:
            raise GraphError(f"unknown key {brief(key)} in out{suggestion(key, keys)}")
        if "name" in fields:
            self._require_unused(fields["name"])
        if "like" in fields:
            model = self._operand(fields["like"], ())
            shape, dtype = ((), "float32") if model is None else model.spec
        elif "shape" in fields:
            shape, dtype = (), "float32"
        elif "dtype" in fields:
            raise GraphError("a dtype in out needs a shape or like beside it")
        else:
            return fields.get("name"), True
        sizes = shapes.as_shape(fields.get("shape", shape))
        sizes = tuple(dims.evaluate(size, self._dimensions) for size in sizes)
        return fields.get("name"), Spec(sizes, as_dtype(fields.get("dtype", dtype)))

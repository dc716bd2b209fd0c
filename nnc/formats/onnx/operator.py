"""What the function of an ONNX operator is given, and how it is registered.

    @operator("LeakyRelu")
    def _leaky_relu(op: Op, x: Symbol) -> Symbol:
        return op.apply(cmd.leaky_relu(op.attribute("alpha")), x)

A function gets the node's inputs in order, with None for one that is left out, and returns a
symbol for each output. It refuses by raising any `nnc.Error`. So does an attribute that it did
not read, which is why no attribute can be overlooked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import onnx
from onnx import AttributeProto

from nnc.commands.framework.base import Command
from nnc.core.dims import Dim, Size
from nnc.core.dtypes import INDICES, Array, DType
from nnc.core.errors import DTypeError, ParameterError, ShapeError, brief
from nnc.core.shapes import spell
from nnc.formats.onnx.builder import Builder
from nnc.formats.onnx.protos import array_of
from nnc.ir.symbols import Symbol

Function: TypeAlias = Callable[..., Symbol | Sequence[Symbol | None]]
F = TypeVar("F", bound=Function)


class Operator(NamedTuple):
    function: Function
    since: int


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, since: int = 1) -> Callable[[F], F]:
    """Registers a function. `since` is the first opset whose meaning it implements."""

    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, Operator(function, since)))
        return function

    return register


def same_as(name: str, command: Command, since: int = 1) -> None:
    """Registers an operator that is just one command."""
    operator(name, since=since)(lambda op, *inputs: op.apply(command, *inputs))


class Op:
    """One node of a model."""

    def __init__(
        self, builder: Builder, node: onnx.NodeProto, schema: onnx.defs.OpSchema, path: Path
    ) -> None:
        self.type: str = node.op_type
        self.version: int = schema.since_version
        """The opset in which this operator last changed."""
        self.outputs: list[str] = list(node.output)
        """Their names, which are empty for those that are left out."""
        self.graph = builder.graph
        self.apply, self.make, self.cast = builder.apply, builder.make, builder.cast
        self.constant = builder.constant
        self._builder = builder
        self._schema = schema
        self._path = path
        self._attributes = {attribute.name: attribute for attribute in node.attribute}
        self.unread = set(self._attributes)

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def attribute(self, name: str, default: Any = None) -> Any:
        """A number, text, array or list. If it is absent: ONNX's own default, or `default`."""
        self.unread.discard(name)
        found = self._attributes.get(name)
        if found is None and name in self._schema.attributes:
            found = self._schema.attributes[name].default_value
        if found is None or found.type == AttributeProto.UNDEFINED:
            return default
        return self._plain(onnx.helper.get_attribute_value(found))

    def choice(self, name: str, *supported: Any, default: Any = None) -> Any:
        """An attribute of which only some values are supported."""
        if (value := self.attribute(name, default)) not in supported:
            raise ParameterError(f"attribute {name}={brief(value)} is not supported")
        return value

    def fixed(self, symbol: Symbol) -> Array | None:
        """The value of a small symbol that neither inputs nor training can change."""
        value = self._builder.known(symbol)
        return None if not value or value.is_trained or value.names_sizes else value.array

    def array(self, symbol: Symbol, what: str) -> Array:
        """The value of an input that must be known now. A parameter gives its present one."""
        array = self._known(symbol, what)
        if array.dtype == object:
            raise ShapeError(f"{what} must not depend on a named size, found {spell(array.flat)}")
        return array

    def number(self, symbol: Symbol, what: str) -> Any:
        """`array`, for an input of one element."""
        if (array := self.array(symbol, what)).size != 1:
            raise ShapeError(f"{what} must be one number, found shape {spell(array.shape)}")
        return float(array.flat[0]) if symbol.dtype.is_float else array.item()

    def setting(self, symbol: Symbol, what: str) -> Any:
        """`number`, for an input such as a bound, or None if it has to be computed by each run."""
        is_settled = symbol.variable or self.fixed(symbol) is not None
        return self.number(symbol, what) if is_settled else None

    def widened(self, x: Symbol) -> Symbol:
        """In a float that can carry it through several commands, to be rounded once after them."""
        is_narrow = x.dtype.itemsize < 4 or x.dtype is DType.FLOAT32
        return self.cast(x, DType.FLOAT32 if is_narrow else DType.FLOAT64)

    def bound(self, symbol: Symbol, what: str) -> Any:
        """`number`, which may be an expression in named sizes."""
        entries = self._known(symbol, what).ravel()
        is_size = len(entries) == 1 and isinstance(entries[0], Dim)
        return entries[0] if is_size else self.number(symbol, what)

    def reals(self, symbol: Symbol, what: str) -> list[Any]:
        """A flat list of floats, of which some may be expressions in named sizes."""
        entries = self._known(symbol, what).flat
        return [entry if isinstance(entry, Dim) else float(entry) for entry in entries]

    def integers(self, symbol: Symbol, what: str) -> list[int]:
        """`array`, as a flat list."""
        self.array(symbol, what)
        return [size for size in self.sizes(symbol, what) if isinstance(size, int)]

    def sizes(self, symbol: Symbol, what: str) -> list[Size]:
        """`integers`, of which some may be named."""
        if symbol.dtype not in INDICES:
            raise DTypeError(f"{what} must be int32 or int64, found {symbol.dtype}")
        sizes: list[Size] = self._known(symbol, what).ravel().tolist()
        return sizes

    def integers_of(self, name: str, symbol: Symbol | None) -> list[int] | None:
        """A list, such as `axes`, that was an attribute before it became an optional input."""
        listed: list[int] | None = self.integers(symbol, name) if symbol else self.attribute(name)
        return listed

    def _known(self, symbol: Symbol, what: str) -> Array:
        return self._builder.required(symbol, what).array

    def _plain(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._plain, value))
        if isinstance(value, onnx.TensorProto):
            return array_of(value, self._path)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

"""The registry of converters, which translate one ONNX operator each, and the node they are given.

    @operator("LeakyRelu")
    def _leaky_relu(op: Op, x: Symbol) -> Symbol:
        return op.apply(cmd.leaky_relu(op.attribute("alpha")), x)

A converter gets the node's inputs in order, with None for an omitted one, and returns a symbol for
each output. It rejects a node by raising any `nnc.Error`. The importer also rejects a node that has
an attribute which its converter did not read, so no attribute is silently ignored. A new operator
also needs its entry in the table that `schemas` describes. An operator outside the standard domain
is registered under its full name, such as "com.microsoft.Gelu".
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.core.dims import Dim, Size
from nnc.core.dtypes import INDICES, Array, DType
from nnc.core.errors import DTypeError, ParameterError, ShapeError, brief
from nnc.core.shapes import format_shape
from nnc.formats.onnx.builder import Builder
from nnc.formats.onnx.model_file import ModelFile
from nnc.formats.onnx.node_passes import OnnxNode
from nnc.formats.onnx.protos import AttributeProto, TensorProto
from nnc.formats.onnx.schemas import Schema
from nnc.formats.onnx.sequences import OnnxValue
from nnc.ir.symbols import Symbol

Converter: TypeAlias = Callable[..., OnnxValue | Sequence[OnnxValue | None]]
# Adds the nodes of a sub-graph for the given inputs, and returns its outputs.
Body: TypeAlias = Callable[[Sequence[OnnxValue]], list[OnnxValue]]
F = TypeVar("F", bound=Converter)
_VALUE_FIELDS = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
}


class Operator(NamedTuple):
    function: Converter
    since: int
    takes_sequences: bool


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, since: int = 1, takes_sequences: bool = False) -> Callable[[F], F]:
    """Registers a converter. `since` is the first opset whose semantics it implements.

    Without `takes_sequences`, a node whose input is a sequence or an optional is rejected.
    """

    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, Operator(function, since, takes_sequences)))
        return function

    return register


def same_as(name: str, command: Command, since: int = 1) -> None:
    """Registers an operator that is exactly one command."""
    operator(name, since=since)(lambda op, *inputs: op.apply(command, *inputs))


def with_attributes(name: str, declaration: Callable[..., Command], *attributes: str) -> None:
    """Registers an operator that is one command, whose parameters are these attributes."""
    operator(name)(lambda op, *x: op.apply(declaration(*map(op.attribute, attributes)), *x))


class Op:
    """One node of a model, as its converter sees it: attributes, known inputs and the builder."""

    def __init__(
        self,
        builder: Builder,
        node: OnnxNode,
        schema: Schema,
        file: ModelFile,
        bodies: Mapping[str, Body],
    ) -> None:
        self.type: str = node.op_type
        self.version: int = schema.since_version
        """The opset in which this operator last changed."""
        self.outputs: list[str] = list(node.output)
        """The names of the outputs. An omitted output has an empty name."""
        self.builder, self.graph = builder, builder.graph
        self.apply, self.make, self.cast = builder.apply, builder.make, builder.cast
        self.constant, self.fixed = builder.constant, builder.values.fixed
        self.required, self.if_known = builder.values.required, builder.values.if_known
        self.size, self._computed = builder.computed.size, builder.computed
        self._inputs = node.input
        self._schema = schema
        self._file, self._bodies = file, bodies
        self._attributes = {attribute.name: attribute for attribute in node.attribute}
        self.unread = set(self._attributes)

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def has_four_bits(self, position: int) -> bool:
        """Whether the model has this input as int4 or uint4. Its symbol has 8 bits."""
        return not self._file.four_bit_names.isdisjoint(self._inputs[position : position + 1])

    def attribute(self, name: str, default: Any = None) -> Any:
        """Returns an attribute's value. If absent, ONNX's own default applies, then `default`."""
        self.unread.discard(name)
        if (found := self._attributes.get(name)) is not None:
            return self._decode(getattr(found, _VALUE_FIELDS[found.type]))
        declared = self._schema.attributes.get(name)
        return default if not declared or declared.default is None else declared.default

    def body(self, name: str) -> Body:
        """Returns an attribute that is a graph. If absent, it is one that returns its inputs."""
        self.unread.discard(name)
        return self._bodies.get(name, list)

    def choice(self, name: str, *supported: Any, default: Any = None) -> Any:
        """Returns an attribute, after checking that it has one of the supported values."""
        if (value := self.attribute(name, default)) not in supported:
            raise ParameterError(f"attribute {name}={brief(value)} is not supported")
        return value

    def array(self, symbol: Symbol, what: str) -> Array:
        """Returns an input that must be known on import. A parameter gives its current value."""
        array = self.required(symbol, what)
        if array.dtype == object:
            raise ShapeError(
                f"{what} must not depend on a named size, found {format_shape(array.flat)}"
            )
        return array

    def number(self, symbol: Symbol, what: str) -> Any:
        """Like `array`, for an input of one element."""
        if (array := self.array(symbol, what)).size != 1:
            raise ShapeError(f"{what} must be one number, found shape {format_shape(array.shape)}")
        return float(array.flat[0]) if symbol.dtype.is_float else array.item()

    def number_if_known(self, symbol: Symbol, what: str) -> Any:
        """Like `number`, but returns None if the input has to be computed in each run."""
        is_known = symbol.variable or self.fixed(symbol) is not None
        return self.number(symbol, what) if is_known else None

    def widened(self, x: Symbol) -> Symbol:
        """Casts `x` to float32 or float64, so that a chain of commands rounds only at its end."""
        is_narrow = x.dtype.itemsize < 4 or x.dtype is DType.FLOAT32
        return self.cast(x, DType.FLOAT32 if is_narrow else DType.FLOAT64)

    def scaled(self, x: Symbol, factor: float) -> Symbol:
        return x if factor == 1 else self.apply(cmd.scalar_mul(factor), x)

    def number_or_size(self, symbol: Symbol, what: str) -> Any:
        """Like `number`, but the result may be a symbolic size, even one that a run computes."""
        if symbol.dtype in INDICES and self.if_known(symbol) is None:
            return self.size(symbol)
        entries = self.required(symbol, what).ravel()
        is_size = len(entries) == 1 and isinstance(entries[0], Dim)
        return entries[0] if is_size else self.number(symbol, what)

    def integers(self, symbol: Symbol, what: str) -> list[int]:
        """Like `array`, but returns a flat list of ints."""
        _require_indices(symbol, what)
        entries: list[int] = self.array(symbol, what).ravel().tolist()
        return entries

    def sizes(self, symbol: Symbol, what: str) -> list[Size]:
        """Like `integers`, but the entries may be symbolic sizes.

        An entry that depends on data becomes a computed dimension, and so must not be negative.
        """
        return _completed(self.known_sizes(symbol, what), symbol, self.size)

    def signed_sizes(self, symbol: Symbol, what: str) -> list[Size]:
        """Like `sizes`, for entries that may be negative. Each computed one takes two names."""
        return _completed(self.known_sizes(symbol, what), symbol, lambda x: x.as_size(True))

    def reals(self, symbol: Symbol, what: str) -> list[Any]:
        """Like `sizes`, for floats."""
        return _completed(self._computed.known(symbol, what), symbol, self._computed.real)

    def known_sizes(self, symbol: Symbol, what: str) -> list[Size | None]:
        """Like `sizes`, but with None for each entry that depends on data."""
        _require_indices(symbol, what)
        return self._computed.known(symbol, what)

    def integers_of(self, name: str, symbol: Symbol | None) -> list[int] | None:
        """Returns a list, such as `axes`, that is an attribute in old opsets and an input later."""
        listed: list[int] | None = self.integers(symbol, name) if symbol else self.attribute(name)
        return listed

    def _decode(self, value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, TensorProto):
            return self._file.array(value)
        return list(map(self._decode, value)) if isinstance(value, Sequence) else value


def _require_indices(symbol: Symbol, what: str) -> None:
    if symbol.dtype not in INDICES:
        raise DTypeError(f"{what} must be int32 or int64, found {symbol.dtype}")


def _completed(known: list[Any], symbol: Symbol, compute: Callable[[Symbol], Any]) -> list[Any]:
    """Replaces each None with the result of `compute` on that entry of `symbol`."""
    return [compute(symbol.reshape(-1)[i]) if x is None else x for i, x in enumerate(known)]

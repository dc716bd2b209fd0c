"""An ONNX graph under construction."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnc.core.dims import Dim, Size
from nnc.core.dtypes import Array, DType, as_dtype
from nnc.core.shapes import Shape, Spec
from nnc.formats.onnx.export import kernels
from nnc.formats.onnx.export.sizes import emit_size
from nnc.formats.onnx.model_file import code_of

Operand: TypeAlias = "OnnxValue | float | Dim"


class Stored(NamedTuple):
    """An initializer. Its data is read only as the file is written."""

    shape: tuple[int, ...]
    read: Callable[[], Array]
    four_bit_type: int = 0
    """ONNX's code for int4 or uint4, if `read` gives two elements in each byte."""


@dataclasses.dataclass(eq=False)
class OnnxValue:
    """A tensor of the model. Its arithmetic and its `<` and `>` add operators."""

    emitter: Emitter
    dtype: DType
    name: str = ""
    """The name that it would like to have."""
    known_shape: Shape | None = None
    stored: Stored | None = None

    @property
    def shape(self) -> Shape:
        """Known for the operands that a converter is given, but not for all that it computes."""
        assert self.known_shape is not None
        return self.known_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def shaped(self, shape: Sequence[Size]) -> OnnxValue:
        """Records the shape that this value has."""
        self.known_shape = tuple(shape)
        return self

    def to(self, dtype: DType) -> OnnxValue:
        if dtype is self.dtype:
            return self
        (result,) = self.emitter.node("Cast", [self], [dtype], to=code_of(dtype))
        return result if self.known_shape is None else result.shaped(self.shape)

    def widened(self) -> OnnxValue:
        """In float32, if this is a 16-bit float."""
        return self.to(DType.FLOAT32) if self.dtype.is_float and self.dtype.itemsize < 4 else self

    def equals(self, other: Operand) -> OnnxValue:
        return self.emitter("Equal", self, other)

    def scaled(self, factor: float | Dim) -> OnnxValue:
        return self if factor == 1 else self * factor

    def __add__(self, other: Operand) -> OnnxValue:
        return self.emitter("Add", self, other)

    def __sub__(self, other: Operand) -> OnnxValue:
        return self.emitter("Sub", self, other)

    def __rsub__(self, other: float) -> OnnxValue:
        return self.emitter("Sub", other, self)

    def __mul__(self, other: Operand) -> OnnxValue:
        return self.emitter("Mul", self, other)

    def __truediv__(self, other: Operand) -> OnnxValue:
        return self.emitter("Div", self, other)

    def __neg__(self) -> OnnxValue:
        return self.emitter("Neg", self)

    def __abs__(self) -> OnnxValue:
        return self.emitter("Abs", self)

    def __lt__(self, other: Operand) -> OnnxValue:
        return self.emitter("Less", self, other)

    def __gt__(self, other: Operand) -> OnnxValue:
        return self.emitter("Greater", self, other)

    def __and__(self, other: OnnxValue) -> OnnxValue:
        return self.emitter("And", self, other)

    def __or__(self, other: OnnxValue) -> OnnxValue:
        return self.emitter("Or", self, other)

    def __invert__(self) -> OnnxValue:
        return self.emitter("Not", self)


class OnnxNode(NamedTuple):
    operator: str
    inputs: Sequence[OnnxValue | None]
    outputs: Sequence[OnnxValue]
    attributes: dict[str, Any]

    @property
    def bodies(self) -> list[OnnxGraph]:
        return [each for each in self.attributes.values() if isinstance(each, OnnxGraph)]


@dataclasses.dataclass(eq=False)
class OnnxGraph:
    """The main graph, or the body of an If or a Loop."""

    inputs: list[OnnxValue] = dataclasses.field(default_factory=list)
    nodes: list[OnnxNode] = dataclasses.field(default_factory=list)
    outputs: list[OnnxValue] = dataclasses.field(default_factory=list)

    def values_read(self) -> Iterator[OnnxValue]:
        yield from self.inputs
        for node in self.nodes:
            yield from filter(None, node.inputs)
            for body in node.bodies:
                yield from body.values_read()
        yield from self.outputs

    def prune(self, live: set[OnnxValue | None] | None = None) -> None:
        """Drops the nodes that no output needs. A body adds what it reads to the outer `live`."""
        live = set() if live is None else live
        live.update(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                kept.append(node)
                live.update(node.inputs)
                for body in node.bodies:
                    body.prune(live)
        self.nodes = kept[::-1]


class Emitter:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.graph = OnnxGraph()
        self.dimensions = ChainMap[str, OnnxValue]()
        """The int64 scalar that holds each named dimension."""
        self._emitted = ChainMap[Hashable, list[OnnxValue]]()

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> OnnxValue:
        """Adds a standard operator, and returns its first output."""
        return self.several(operator, inputs, [kernels.RESULT_DTYPES.get(operator)], **attributes)[
            0
        ]

    def several(
        self,
        operator: str,
        inputs: Sequence[Any],
        dtypes: Sequence[DType | None],
        **attributes: Any,
    ) -> list[OnnxValue]:
        """Adds a standard operator, between casts if it has no kernel for its data.

        An input may be a number, a size or a list of sizes. That takes the dtype of the data, or
        int64 if it is no data. In `dtypes`, which are those of the outputs, None means the data's.
        """
        is_data = [kernels.is_data(operator, position) for position in range(len(inputs))]
        pairs = list(zip(inputs, is_data, strict=True))
        dtype = next(
            (x.dtype for x, data in pairs if data and isinstance(x, OnnxValue)), DType.INT64
        )
        kernel = kernels.kernel_dtype(operator, dtype)
        # Moving the range of uint64 down onto that of int64 keeps its order.
        shift = 2**63 if dtype is DType.UINT64 and operator in kernels.ORDERING else 0

        def operand(x: Any, data: bool) -> OnnxValue:
            if not data:
                return x if isinstance(x, OnnxValue) else self.tensor(x)
            value = self.tensor(x, dtype).to(kernel)
            return value + shift if shift else value

        operands = [None if x is None else operand(x, data) for x, data in pairs]
        results = self.node(operator, operands, [each or kernel for each in dtypes], **attributes)
        return [
            y if own else (y + shift if shift else y).to(dtype)
            for y, own in zip(results, dtypes, strict=True)
        ]

    def node(
        self,
        operator: str,
        inputs: Sequence[OnnxValue | None],
        dtypes: Sequence[DType],
        **attributes: Any,
    ) -> list[OnnxValue]:
        """Adds an operator as it is, unless an equal one is there. Attributes may be None."""
        attributes = {name: value for name, value in attributes.items() if value is not None}
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        key = (operator, *inputs, len(dtypes), *map(_key, attributes.items()))
        if key not in self._emitted or operator.startswith(("Random", "Dropout")):
            self._emitted[key] = [OnnxValue(self, dtype) for dtype in dtypes]
            self.graph.nodes.append(OnnxNode(operator, inputs, self._emitted[key], attributes))
        return self._emitted[key]

    def tensor(self, value: Any, dtype: DType = DType.INT64) -> OnnxValue:
        """Makes a tensor of `dtype` from a value, a number, a size, a list of sizes or an array."""
        if isinstance(value, OnnxValue):
            return value.to(dtype)
        if isinstance(value, Dim):
            return emit_size(self, value).to(dtype)
        if isinstance(value, list | tuple) and any(isinstance(x, Dim | OnnxValue) for x in value):
            entries = [
                self("Unsqueeze", self.tensor(x, dtype), [0])
                if isinstance(x, Dim | OnnxValue)
                else self.tensor([x], dtype)
                for x in value
            ]
            return self("Concat", *entries, axis=0) if entries[1:] else entries[0]
        if isinstance(value, int | float) and not dtype.is_float and dtype is not DType.BOOL:
            value = np.uint64(int(value) % 2**64)  # integer arithmetic wraps around
        elif isinstance(value, int) and dtype.is_float:
            value = float(value)
        with np.errstate(over="ignore"):
            array = np.asarray(value).astype(dtype.numpy)
        return self.node("Constant", [], [dtype], value=array)[0].shaped(array.shape)

    def initializer(
        self, name: str, dtype: DType, stored: Stored, form: Hashable = None
    ) -> OnnxValue:
        """Adds an initializer once. A `form` sets apart another arrangement of its data."""
        made = [OnnxValue(self, dtype, name, stored.shape, stored)]
        return self._emitted.maps[-1].setdefault((name, stored.shape, form), made)[0]

    @contextlib.contextmanager
    def body(self, arguments: Sequence[Spec] = ()) -> Iterator[OnnxGraph]:
        """Sends operators to a new sub-graph, whose outputs the caller sets."""
        outer = self.graph, self._emitted, self.dimensions
        self.graph = OnnxGraph([OnnxValue(self, dtype, "", shape) for shape, dtype in arguments])
        self._emitted, self.dimensions = self._emitted.new_child(), self.dimensions.new_child()
        try:
            yield self.graph
            self.graph.outputs = list(map(self.copy, self.graph.outputs))
        finally:
            self.graph, self._emitted, self.dimensions = outer

    def copy(self, x: OnnxValue) -> OnnxValue:
        """A value of its own, since a graph's output must be made in it and have one name."""
        y = OnnxValue(self, x.dtype, known_shape=x.known_shape)
        self.graph.nodes.append(OnnxNode("Identity", [x], [y], {}))
        return y


def _key(attribute: tuple[str, Any]) -> Hashable:
    name, value = attribute
    if isinstance(value, np.ndarray):
        return name, as_dtype(value.dtype), value.shape, value.tobytes()
    return name, tuple(value) if isinstance(value, list) else value


def stored_bytes(value: OnnxValue) -> int:
    assert value.stored
    count = math.prod(value.stored.shape)
    return (count + 1) // 2 if value.stored.four_bit_type else count * value.dtype.itemsize

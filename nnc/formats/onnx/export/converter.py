"""How a command or a view becomes ONNX operators.

A converter is called as `convert(op, command, *inputs)`, with an input for each of the command's
slots: a value, None, or a list for a variadic slot. It returns its outputs, which are then cast to
their dtypes. Outputs that the node lacks cost nothing, since dead operators are dropped. For
parameters that ONNX cannot express, it raises a `ParameterError`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from nnc.commands.framework import slots
from nnc.commands.framework.base import Forward
from nnc.commands.framework.operation import Operation
from nnc.core import dims, shapes
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import Error, ParameterError
from nnc.core.shapes import Spec
from nnc.formats.onnx.export.emitter import Emitter, OnnxValue, Operand
from nnc.ir.control import OpenBody
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Value

F = TypeVar("F", bound=Callable[..., "OnnxValue | Sequence[OnnxValue | None]"])
END = 2**63 - 1
"""A bound of Slice that lies beyond the end of any axis."""


class Converter(NamedTuple):
    function: Callable[..., Any]
    widens: bool


CONVERTERS: dict[type[Operation], Converter] = {}


def converts(*kinds: type[Operation], widens: bool = True) -> Callable[[F], F]:
    """Registers a converter. If it `widens`, it gets 16-bit floats as float32, like a kernel."""

    def register(function: F) -> F:
        CONVERTERS.update(dict.fromkeys(kinds, Converter(function, widens)))
        return function

    return register


class Op(Emitter):
    """Converts nodes, and has the compositions that many converters need."""

    def __init__(self, function: Function, opset: int) -> None:
        super().__init__(opset)
        self.function = function
        self.values: dict[Value, OnnxValue] = {}
        self.producers: dict[Value | None, Node] = {}
        self.refused: dict[str, list[str]] = {}
        """For each thing that has no ONNX form, the names of its nodes."""
        self.current: Node

    @property
    def result(self) -> Spec:
        """The spec of the first output of the node that is being converted."""
        return self.current.results[0].spec

    def convert(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.current = node
            self.producers.update(dict.fromkeys(node.results, node))
            try:
                made = self._results(node)
            except Error as error:
                self.refused.setdefault(str(error), []).append(node.results[0].name)
                made = [y and OnnxValue(self, y.dtype) for y in node.outputs]
            for value, result in zip(node.outputs, made, strict=False):
                if value:
                    assert result, f"{node.operation.title} gives no {value.name}"
                    self.values[value] = y = result.to(value.dtype).shaped(value.shape)
                    y.name = y.name or value.name
            undefined = set(node.operation.defined_dimensions)
            self.read_dimensions((self.values[y] for y in node.results), undefined)

    def inline(self, body: OpenBody, arguments: Sequence[OnnxValue]) -> list[OnnxValue]:
        """Converts the nodes of a body, and returns its results."""
        node = self.current
        self.values.update(zip(body.arguments, arguments, strict=True))
        self.convert(body.nodes)
        self.current = node
        return [self.values[value] for value in body.results]

    def read_dimensions(self, values: Iterable[OnnxValue], names: Iterable[str]) -> None:
        """Takes each of these dimensions from the first of `values` that has it."""
        wanted = set(names)
        for value in values:
            for axis, size in enumerate(value.shape if wanted else ()):
                if (name := str(size)) in wanted:
                    self.dimensions[name] = self("Gather", self("Shape", value), axis)
                    wanted.remove(name)

    def _results(self, node: Node) -> Sequence[OnnxValue | None]:
        operation = node.operation
        if type(operation) not in CONVERTERS:
            raise ParameterError(operation.title)
        function, widens = CONVERTERS[type(operation)]
        inputs = [x and self.values[x] for x in node.inputs]
        operands: Iterable[Any] = [x and x.widened() for x in inputs] if widens else inputs
        if isinstance(operation, Forward):
            declared = operation.input_slots(len(inputs))
            padded = slots.padded(list(operands), declared, "inputs")
            operands = slots.by_name(declared, padded).values()
        try:
            made = function(self, operation, *operands)
        except Error as error:
            raise error.within(operation.title) from None
        return [made] if isinstance(made, OnnxValue) else list(made)

    def reshape(self, x: OnnxValue, shape: Sequence[Size]) -> OnnxValue:
        if x.known_shape == tuple(shape):
            return x
        sizes = list(shape)
        if sum(isinstance(size, dims.Dim) for size in sizes) == 1 and 0 not in sizes:
            sizes = [size if isinstance(size, int) else -1 for size in sizes]
        may_be_empty = any(not isinstance(size, int) or size == 0 for size in sizes)
        return self("Reshape", x, sizes, allowzero=1 if may_be_empty else None).shaped(shape)

    def permute(self, x: OnnxValue, order: Sequence[int]) -> OnnxValue:
        if list(order) == sorted(order):
            return x
        y = self("Transpose", x, perm=list(order))
        return y if x.known_shape is None else y.shaped([x.shape[axis] for axis in order])

    def swap_last(self, x: OnnxValue) -> OnnxValue:
        return self.permute(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])

    def expand(self, x: OnnxValue, shape: Sequence[Size]) -> OnnxValue:
        return x if x.known_shape == tuple(shape) else self("Expand", x, shape).shaped(shape)

    def full(self, shape: Sequence[Size], value: Operand, dtype: DType) -> OnnxValue:
        return self.expand(self.tensor(value, dtype), shape)

    def slice(
        self,
        x: OnnxValue,
        axis: int,
        start: Size | OnnxValue,
        stop: Size | OnnxValue,
        step: int = 1,
    ) -> OnnxValue:
        return self("Slice", x, [start], [stop], [axis], None if step == 1 else [step])

    def flip(self, x: OnnxValue, axis: int) -> OnnxValue:
        return self.slice(x, axis, -1, -END, -1)

    def pad(self, x: OnnxValue, sides: Sequence[Sequence[Any]], value: Operand = 0) -> OnnxValue:
        """Adds `[before, after]` elements to each axis."""
        pads = list(itertools.chain(*zip(*sides, strict=True)))
        return x if all(side == 0 for side in pads) else self("Pad", x, pads, value)

    def arange(self, count: Size | OnnxValue, later_axes: int = 0) -> OnnxValue:
        """The int64 numbers below `count`, along an axis that `later_axes` of size 1 follow."""
        numbers = self("Range", 0, count, 1)
        return self("Unsqueeze", numbers, list(range(1, later_axes + 1))) if later_axes else numbers

    def along(self, x: OnnxValue, axis: int, rank: int) -> OnnxValue:
        """Makes a vector broadcast along one axis of a tensor of `rank`."""
        later = rank - 1 - shapes.axis_of(axis, rank)
        return self("Unsqueeze", x, list(range(1, later + 1))) if later else x

    def reduce(
        self, operator: str, x: OnnxValue, axes: Sequence[int], keepdims: bool = True
    ) -> OnnxValue:
        if not axes:  # which ONNX would take for all axes
            x, axes, keepdims = self("Unsqueeze", x, [-1]), [-1], False
        if self.opset >= 18 or operator == "ReduceSum":
            return self(operator, x, list(axes), keepdims=int(keepdims))
        return self(operator, x, axes=list(axes), keepdims=int(keepdims))

    def repeat(
        self,
        rounds: Size,
        carried: Sequence[OnnxValue],
        step: Callable[..., Sequence[OnnxValue]],
    ) -> list[OnnxValue]:
        """Loops over `step(round, *carried)`, and stacks what it returns after the carried values.

        All the values must have recorded shapes.
        """
        specs = [Spec((), DType.INT64), Spec((), DType.BOOL)]
        with self.body([*specs, *(Spec(x.shape, x.dtype) for x in carried)]) as body:
            number, goes_on, *state = body.inputs
            body.outputs = [goes_on, *step(number, *state)]
        results = body.outputs[1:]
        inputs = [self.tensor(rounds), None, *carried]
        made = self.node("Loop", inputs, [y.dtype for y in results], body=body)
        # After no rounds, only a reshape gives a stack the sizes of its rows.
        return [
            y.shaped(like.shape) if i < len(carried) else self.reshape(y, (rounds, *like.shape))
            for i, (y, like) in enumerate(zip(made, results, strict=True))
        ]

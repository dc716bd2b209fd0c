"""Helps a transform to append nodes, with names that no other value has."""

from __future__ import annotations

from collections.abc import Container, Iterable

from nnc.commands.framework.base import Command
from nnc.core.shapes import Spec
from nnc.core.tensor import Tensor
from nnc.ir.nodes import Node, specs_of
from nnc.ir.values import Kind, Value
from nnc.ir.variables import Variable
from nnc.ir.views import View


class NameSupply:
    """Makes up names such as "relu#3"."""

    def __init__(self, taken: Container[str]) -> None:
        self._taken = taken
        self._count = 0

    def fresh(self, stem: str, reserved: Container[str] = ()) -> str:
        while True:
            self._count += 1
            name = f"{stem}#{self._count}"
            if name not in self._taken and name not in reserved:
                return name


class Emitter:
    """A list of nodes under construction. Unlike the builder, it trusts its caller."""

    def __init__(self, nodes: Iterable[Node], names: NameSupply) -> None:
        self.nodes = list(nodes)
        self.names = names

    def value(self, stem: str, spec: Spec) -> Value:
        return Value(self.names.fresh(stem), spec)

    def capture(self, stem: str, tensor: Tensor) -> Value:
        """A value whose tensor the runtime may replace before each run."""
        return Value(self.names.fresh(stem), tensor.layout.spec, Kind.BOUND, Variable(tensor))

    def apply(self, operation: Command | View, *inputs: Value) -> Value:
        """Appends a node that has one output and names no size, and returns the output."""
        used, (spec,) = operation.infer_node(specs_of(inputs), None, {})
        assert spec
        result = self.value(operation.name, spec)
        self.nodes.append(
            Node(operation, (*inputs, *[None] * (len(used) - len(inputs))), (result,))
        )
        return result

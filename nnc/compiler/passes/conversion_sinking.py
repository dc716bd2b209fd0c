"""Sinks the widening of a 16-bit weight into its consumers, so that the weight stays at 16 bits.

Constant folding would otherwise keep a float32 copy, which every run then reads. Widening is exact,
so no result changes. A gemm reads the 16-bit weight itself, and an `index_select` widens only the
rows that it takes. Any other consumer still gets the float32 copy.

Where the processor multiplies bfloat16, a gemm of two widened bfloat16 values reads both as they
are, whether or not they are weights.
"""

from __future__ import annotations

from nnc import cmd
from nnc.commands.fusion import fused
from nnc.compiler.passes.constant_folding import constant_values
from nnc.compiler.passes.dead_code import eliminate_dead_code
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.core.shapes import Spec
from nnc.ir.function import Function
from nnc.ir.interpreter import dense_layout
from nnc.ir.nodes import Node
from nnc.ir.values import Value
from nnc.ir.views import View

_HALVES = (DType.FLOAT16, DType.BFLOAT16)


def sink_conversions(function: Function, multiplies_bfloat16: bool) -> Function:
    if not any(map(_widens, function.nodes)):
        return function
    sinker = _Sinker(constant_values(function), multiplies_bfloat16)
    for node in function.nodes:
        sinker.add(node)
    return eliminate_dead_code(function.with_nodes(sinker.nodes))


def _widens(node: Node) -> bool:
    return (
        isinstance(node.operation, cmd.datatype_conversion)
        and node.operands[0].dtype in _HALVES
        and node.results[0].dtype is DType.FLOAT32
    )


class _Sinker:
    def __init__(self, constants: set[Value], multiplies_bfloat16: bool) -> None:
        self.nodes: list[Node] = []
        self._constants = constants
        self._multiplies_bfloat16 = multiplies_bfloat16
        self._widened: dict[Value | None, Value] = {}
        """Maps the result of each widening to its operand."""
        self._narrow: dict[Value | None, Value] = {}
        """Maps a float32 constant to a 16-bit one with the same elements."""
        self._layouts: dict[Value, Layout] = {}
        """The layouts of the views of 16-bit constants."""

    def add(self, node: Node) -> None:
        operation, inputs, outputs = node
        if _widens(node):
            self._widened[outputs[0]] = node.operands[0]
        if self._constants.issuperset(node.results):
            self._add_constant(node)
        elif isinstance(operation, cmd.gemm):
            self.nodes.append(self._product(operation, node))
        elif (
            isinstance(operation, cmd.index_select)
            and (table := self._narrow.get(inputs[0]))
            and not node.operands[1].dtype.is_float  # float indices blend rows, which rounds
        ):
            rows = _twin(node.results[0], table.dtype)
            self.nodes.append(Node(operation, (table, inputs[1]), (rows,)))
            self.nodes.append(Node(cmd.datatype_conversion(DType.FLOAT32), (rows,), outputs))
        else:
            self.nodes.append(node)

    def _add_constant(self, node: Node) -> None:
        self.nodes.append(node)
        if _widens(node):
            self._narrow[node.results[0]] = node.operands[0]
        elif node.operation.is_view:
            (source,), (result,) = node.operands, node.results
            if narrow := self._narrow.get(source):
                self._narrow[result] = self._view(node.operation, narrow, result)
            elif source.dtype in _HALVES and (layout := self._viewed(node.operation, source)):
                self._layouts[result] = layout

    def _view(self, view: View, source: Value, model: Value) -> Value:
        """Applies a view to a 16-bit constant, as it was applied to the float32 one."""
        if not self._viewed(view, source):
            # Make the copy a node, which is folded. The scheduler would make it in every run.
            dense = _twin(source, source.dtype)
            self.nodes.append(Node(cmd.datatype_conversion(source.dtype), (source,), (dense,)))
            source = dense
        result = _twin(model, source.dtype)
        self.nodes.append(Node(view, (source,), (result,)))
        self._layouts[result] = self._viewed(view, source) or dense_layout(result)
        return result

    def _viewed(self, view: View, source: Value) -> Layout | None:
        """The layout of a view, or None if strides cannot express it."""
        viewed = view.apply(self._layouts.get(source) or dense_layout(source), {})
        return viewed and viewed[0]

    def _product(self, gemm: cmd.gemm, node: Node) -> Node:
        a, b, bias = node.inputs
        pair = [self._narrow.get(each) or self._widened.get(each) for each in (a, b)]
        if self._multiplies_bfloat16 and all(x and x.dtype is DType.BFLOAT16 for x in pair):
            return Node(fused(gemm, widens=True), (*pair, bias, None, None), node.outputs)
        if b in self._narrow:
            b = self._narrow[b]
        elif a in self._narrow:
            a = self._narrow[a]
        else:
            return node
        return Node(fused(gemm), (a, b, bias, None, None), node.outputs)


def _twin(value: Value, dtype: DType) -> Value:
    return Value(f"{value.name} as {dtype}", Spec(value.shape, dtype))

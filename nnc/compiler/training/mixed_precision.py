"""Rounds the operands of a training step's products, forward and backward, to a narrower dtype.

Weights, sums and results stay in float32. Each operand is narrowed and widened again, which a
backend can turn into a product that reads the narrow values. This comes after autodiff, which
would otherwise pass the gradients through those conversions and round them as well.
"""

from __future__ import annotations

from collections.abc import Sequence

from nnc import cmd
from nnc.commands.framework.parameters import Expected, accepts, dtype_name
from nnc.core import dims
from nnc.core.dtypes import DType
from nnc.core.shapes import Spec
from nnc.ir.control import inside_bodies
from nnc.ir.emitter import Emitter, NameSupply
from nnc.ir.nodes import Node
from nnc.ir.values import Value
from nnc.ir.views import Reshape


@accepts(enum=["bfloat16", "float32", None])
def product_dtype_name(value: object) -> str | None:
    """Converts the setting. float16 is refused, since its gradients would need loss scaling."""
    if value is None or (name := dtype_name(value)) == "float32":
        return None
    if name != "bfloat16":
        raise Expected("'bfloat16' or 'float32'")
    return name


def with_rounded_products(nodes: Sequence[Node], names: NameSupply, dtype: DType) -> list[Node]:
    rounder = _Rounder(names, dtype)
    for node in nodes:
        gemm = node.operation.forward
        if not isinstance(gemm, cmd.gemm) or node.operands[0].dtype is not DType.FLOAT32:
            rounder.nodes.append(
                inside_bodies(node, lambda body: with_rounded_products(body, names, dtype))
            )
        elif node.operation.is_backward:
            rounder.add_backward(gemm, node)
        else:
            a, b, *bias = node.inputs
            inputs = a and rounder.rounded(a), b and rounder.rounded(b), *bias
            rounder.nodes.append(node._replace(inputs=inputs))
    return rounder.nodes


class _Rounder(Emitter):
    def __init__(self, names: NameSupply, dtype: DType) -> None:
        super().__init__((), names)
        self._dtype = dtype

    def rounded(self, x: Value, as_matrix: bool = False) -> Value:
        narrow = self.apply(cmd.datatype_conversion(self._dtype), x)
        if as_matrix:
            shape = dims.product(x.shape[:-1]), x.shape[-1]
            matrix = self.value("rows", Spec(shape, self._dtype))
            self.nodes.append(Node(Reshape(shape), (narrow,), (matrix,)))
            narrow = matrix
        return self.apply(cmd.datatype_conversion(x.dtype), narrow)

    def add_backward(self, gemm: cmd.gemm, node: Node) -> None:
        """A linear layer's gradients become forward products, since only those read 16 bits."""
        (dy, a, b), (da, db, dbias), rest = node.operands, node.outputs, node.inputs[3:]
        if dbias:
            self.nodes.append(node._replace(outputs=(None, None, dbias)))
        if b.ndim != 2 or a.ndim < 2 or gemm.transpose_a:
            if da or db:
                inputs = *map(self.rounded, (dy, a, b)), *rest
                self.nodes.append(Node(node.operation, inputs, (da, db, None)))
            return
        if da:
            inputs = self.rounded(dy), self.rounded(b), None
            self.nodes.append(Node(cmd.gemm(transpose_b=not gemm.transpose_b), inputs, (da,)))
        if db:
            pair = (dy, a) if gemm.transpose_b else (a, dy)
            inputs = *(self.rounded(x, as_matrix=True) for x in pair), None
            self.nodes.append(Node(cmd.gemm(transpose_a=True), inputs, (db,)))

"""Matrix products."""

from __future__ import annotations

from nnc import cmd
from nnc.core.errors import ShapeError
from nnc.formats.onnx.operator import Op, operator, same_as
from nnc.graph.symbols import Symbol

same_as("MatMul", cmd.gemm())


@operator("Gemm", since=7)
def _gemm(op: Op, a: Symbol, b: Symbol, c: Symbol | None = None) -> Symbol:
    if (a.ndim, b.ndim) != (2, 2):
        raise ShapeError(f"A and B must be matrices, found {a.spec} and {b.spec}")
    product = cmd.gemm(bool(op.attribute("transA")), bool(op.attribute("transB")))
    alpha, beta = op.attribute("alpha"), op.attribute("beta")
    c = c if beta else None  # as in BLAS, not even its NaNs count then
    if c and (alpha, beta) != (1, 1):
        return op.apply(cmd.add(alpha, beta), op.apply(product, a, b), c)
    y = op.apply(product, a, b, c)
    return y if alpha == 1 else op.apply(cmd.scalar_mul(alpha), y)

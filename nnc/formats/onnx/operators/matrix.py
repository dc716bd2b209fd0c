"""Matrix products and determinants."""

from __future__ import annotations

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core import dims
from nnc.core.dtypes import NUMBERS
from nnc.core.errors import ShapeError
from nnc.expressions.einsum import einsum, matrix_product
from nnc.formats.onnx.converter import Op, operator, same_as
from nnc.ir.symbols import Symbol

same_as("Det", cmd.det())


@operator("MatMul")
def _product(op: Op, a: Symbol, b: Symbol) -> Symbol:
    rules.common_dtype(NUMBERS, a=a.spec, b=b.spec)
    result: Symbol = matrix_product(a, b)
    return result


@operator("Einsum")
def _einsum(op: Op, *inputs: Symbol) -> Symbol:
    rules.common_dtype(NUMBERS, **{f"input {i}": x.spec for i, x in enumerate(inputs)})
    return einsum(op.attribute("equation"), *inputs)


@operator("Gemm", since=7)
def _gemm(op: Op, a: Symbol, b: Symbol, c: Symbol | None = None) -> Symbol:
    if b.ndim != 2 or (a.ndim != 2 and op.version < 29):
        raise ShapeError(f"A and B must be matrices, found {a.spec} and {b.spec}")
    command = cmd.gemm(bool(op.attribute("transA") and a.ndim > 1), bool(op.attribute("transB")))
    alpha, beta = op.attribute("alpha"), op.attribute("beta")
    c = c if beta else None  # as in BLAS, a beta of 0 ignores even NaNs in C
    if a.dtype.is_float and (alpha, beta) == (1, 1):
        return op.apply(command, a, b, c)
    if a.dtype.is_float:
        y = op.apply(command, a, b)
    else:
        a = a.permute(*range(a.ndim - 2), -1, -2) if command.transpose_a else a
        y = _product(op, a, b.permute(1, 0) if command.transpose_b else b)
    if c:
        rules.require_broadcast("C", c.spec, y.spec)
        return op.apply(cmd.add(alpha, beta), y, c)
    return op.scaled(y, alpha)


@operator("GroupedMatMul")
def _grouped_product(
    op: Op, x: Symbol, weights: Symbol, groups: Symbol, bias: Symbol | None = None
) -> Symbol:
    if (x.ndim, weights.ndim, groups.ndim) != (2, 3, 2):
        found = f"{x.spec}, {weights.spec} and {groups.spec}"
        raise ShapeError(
            f"input, weights and group_indices must have rank 2, 3 and 2, found {found}"
        )
    rules.require_shape("group_indices", groups.spec, (x.shape[0], groups.shape[1]))
    product, pick = cmd.gemm(transpose_b=bool(op.attribute("transB"))), cmd.index_select(0)
    if dims.at_most(dims.product(groups.shape), weights.shape[0]):
        # Few rows copy the matrices that they need. More of them would copy each many times.
        picked = op.apply(pick, weights, groups)
        addend = bias and op.apply(pick, bias, groups)[:, :, None]
        return op.apply(product, x[:, None, None], picked, addend)[:, :, 0]
    every = op.apply(product, x, weights, bias and bias[:, None]).permute(1, 0, 2)
    return op.apply(cmd.gather_nd(batch_dims=1), every, groups[..., None])

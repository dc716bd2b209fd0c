"""FlexAttention: attention whose scores and probabilities pass through sub-graphs."""

from __future__ import annotations

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core.dtypes import DType
from nnc.core.errors import OperandError, ShapeError
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.model_file import dtype_of
from nnc.formats.onnx.operators.reshaping import reshaped
from nnc.ir.symbols import Symbol


@operator("ai.onnx.preview.FlexAttention")
def _flex_attention(op: Op, q: Symbol, k: Symbol, v: Symbol) -> Symbol:
    if {q.ndim, k.ndim, v.ndim} != {4}:
        raise ShapeError("the queries, keys and values must have rank 4")
    code, scale, result_dtype = op.attribute("softmax_precision"), op.attribute("scale"), q.dtype
    dtype = dtype_of(code) if code else op.widened(q).dtype
    q, k, v = (op.cast(each, dtype) for each in (q, k, v))
    if op.unread.isdisjoint(("score_mod", "prob_mod")):
        fused = cmd.scaled_dot_product_attention(scale=scale)
        return op.cast(op.apply(fused, q, k, v), result_dtype)
    (batch, heads, queries, depth), groups = q.shape, k.shape[1]

    def product(x: Symbol, y: Symbol) -> Symbol:
        """The heads of a group share `y`, and so count as further rows of `x`."""
        rows = reshaped(x, (batch, groups, heads // groups * queries, x.shape[3]))
        return reshaped(op.apply(cmd.gemm(), rows, y), (batch, heads, queries, y.shape[3]))

    def modified(name: str, x: Symbol) -> Symbol:
        results = op.body(name)([x])
        if len(results) != 1 or not isinstance(result := results[0], Symbol):
            raise OperandError(f"{name} must give one tensor")
        rules.require_spec(f"the result of {name}", result.spec, x.spec)
        return result

    root = op.apply(cmd.ewsqrt(), op.constant(depth, DType.FLOAT64))
    scores = product(q, k.permute(0, 1, 3, 2))
    scores = scores / op.cast(root, dtype) if scale is None else op.scaled(scores, scale)
    weights = op.apply(cmd.softmax(-1), modified("score_mod", scores))
    return op.cast(product(modified("prob_mod", weights), v), result_dtype)

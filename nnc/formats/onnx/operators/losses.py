"""Classification losses. The classes lie along axis 1."""

from __future__ import annotations

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core import shapes
from nnc.core.dtypes import DType
from nnc.formats.onnx.converter import Op, operator
from nnc.ir.symbols import Symbol


@operator("NegativeLogLikelihoodLoss")
def _likelihood_loss(op: Op, x: Symbol, labels: Symbol, weights: Symbol | None = None) -> Symbol:
    reduction, ignored = op.choice("reduction", "none", "sum", "mean"), op.attribute("ignore_index")
    rules.require_shape("the labels", labels.spec, (*x.shape[:1], *x.shape[2:]))
    rules.require_shape(
        "the weights", weights and weights.spec, (x.shape[shapes.axis_of(1, x.ndim)],)
    )
    is_ignored = None
    if ignored is not None:
        labels = op.cast(labels, DType.INT64)
        is_ignored = op.apply(cmd.equal(), labels, op.constant(ignored, DType.INT64))

    def without_ignored(terms: Symbol) -> Symbol:
        return op.apply(cmd.masked_fill(), terms, is_ignored) if is_ignored else terms

    labels = without_ignored(labels)
    picked = op.widened(op.apply(cmd.gather_elements(1), x, labels[:, None]))[:, 0]
    class_weights = op.constant(1, picked.dtype).expand(labels.shape)
    if weights:
        class_weights = op.apply(cmd.index_select(), op.cast(weights, picked.dtype), labels)
    loss = without_ignored(op.apply(cmd.mul(-1), picked, class_weights))
    total = cmd.reduce_sum(keepdims=False)
    if reduction != "none":
        loss = op.apply(total, loss)
    if reduction == "mean":
        loss = op.apply(cmd.ewdiv(), loss, op.apply(total, without_ignored(class_weights)))
    return op.cast(loss, x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def _crossentropy(
    op: Op, scores: Symbol, labels: Symbol, weights: Symbol | None = None
) -> tuple[Symbol, Symbol]:
    logarithms = op.apply(cmd.log_softmax(1), op.widened(scores))
    loss = _likelihood_loss(op, logarithms, labels, weights)
    return op.cast(loss, scores.dtype), op.cast(logarithms, scores.dtype)

"""Losses."""

from __future__ import annotations

from nnc import cmd
from nnc.commands.losses import ClassLoss, ElementLoss
from nnc.core import dims
from nnc.core.dtypes import DType
from nnc.core.shapes import Shape
from nnc.formats.onnx.export.commands.activations import softplus
from nnc.formats.onnx.export.commands.elementwise import log1p
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


def _reduced(op: Op, command: ElementLoss, terms: OnnxValue, shape: Shape) -> OnnxValue:
    kept = op.result.rank
    if kept == len(shape):
        return terms
    total = op.reduce("ReduceSum", terms, range(kept, len(shape)), False)
    return total / dims.product(shape[kept:]) if command.averages else total


@converts(cmd.mse)
def _mse(op: Op, command: cmd.mse, x: OnnxValue, target: OnnxValue) -> OnnxValue:
    return _reduced(op, command, (x - target) * (x - target), x.shape)


@converts(cmd.smooth_l1)
def _smooth_l1(op: Op, command: cmd.smooth_l1, x: OnnxValue, target: OnnxValue) -> OnnxValue:
    d, beta = abs(x - target), command.beta
    return _reduced(op, command, op("Where", d < beta, d * d / (2 * beta), d - beta / 2), x.shape)


@converts(cmd.binary_crossentropy)
def _binary(op: Op, command: cmd.binary_crossentropy, x: OnnxValue, target: OnnxValue) -> OnnxValue:
    log_p, log_q = (op("Max", each, -100) for each in (op("Log", x), log1p(op, -x)))
    terms = (target - 1) * log_q - target.scaled(command.pos_weight) * log_p
    return _reduced(op, command, terms, x.shape)


@converts(cmd.sigmoid_binary_crossentropy)
def _sigmoid_binary(
    op: Op, command: cmd.sigmoid_binary_crossentropy, x: OnnxValue, target: OnnxValue
) -> list[OnnxValue]:
    terms = target.scaled(command.pos_weight) * softplus(op, -x) + (1 - target) * softplus(op, x)
    return [_reduced(op, command, terms, x.shape), op("Sigmoid", x)]


@converts(cmd.categorical_crossentropy, cmd.softmax_crossentropy)
def _crossentropy(op: Op, command: ClassLoss, x: OnnxValue, labels: OnnxValue) -> list[OnnxValue]:
    classes, smoothing = x.shape[-1], command.label_smoothing
    logarithms = op("LogSoftmax" if isinstance(command, cmd.softmax_crossentropy) else "Log", x)
    count, is_counted, targets = op.tensor(dims.product(x.shape[:-1])), None, labels
    if labels.ndim < x.ndim:
        column = op("Unsqueeze", labels.to(DType.INT64), [-1])
        targets = column.equals(op.arange(classes)).to(x.dtype)
        if command.ignore_index is not None:
            is_counted = ~column.equals(command.ignore_index)
            count = op.reduce("ReduceSum", is_counted.to(DType.INT64), range(x.ndim), False)
    if smoothing:
        targets = targets * (1 - smoothing) + op.tensor(smoothing, x.dtype) / classes
    targets = targets * is_counted if is_counted else targets
    terms = op("Where", targets.equals(0), 0, -targets * logarithms)
    loss = op.reduce("ReduceSum", terms, range(op.result.rank, x.ndim), False)
    return [loss / count if command.averages else loss, op("Softmax", x)]

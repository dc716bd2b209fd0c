"""The losses."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

from nnc import cmd
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.losses import ClassLoss, ElementLoss
from nnc.core.dtypes import DType

_ELEMENT_LOSSES = (cmd.mse, cmd.smooth_l1, cmd.binary_crossentropy, cmd.sigmoid_binary_crossentropy)
# float32 represents every whole number up to this one.
_MOST_FLOAT32_CLASSES = 2**24


def _with_rank_of(x: Region, loss: Region) -> Region:
    """Views `loss` with size 1 on the axes of `x` that it lacks."""
    return loss.reshape(loss.shape + (1,) * (x.rank - loss.rank))


def _divisor(command: ElementLoss, x: Region, loss: Region) -> int:
    return x.size // loss.size if command.averages else 1


def _scalars(command: ElementLoss) -> list[float]:
    return [value for name, value in command.params.items() if name != "reduction"]


@lowerings.forward(*_ELEMENT_LOSSES)
def _element_loss(
    builder: Primitives,
    command: ElementLoss,
    x: Region,
    target: Region,
    loss: Region,
    prob: Region | None = None,
) -> None:
    divisor = _divisor(command, x, loss)
    if loss.rank == x.rank:
        builder.map(command.name, loss, [x, target], *_scalars(command))
    elif isinstance(command, cmd.mse):
        builder.reduce("squared_errors", _with_rank_of(x, loss), x, y=target, divisor=divisor)
    else:
        terms = builder.mapped(
            command.name, compute_dtype(x.dtype), [x, target], *_scalars(command)
        )
        builder.reduce("sum", _with_rank_of(x, loss), terms, divisor=divisor)
    if prob:
        builder.map("sigmoid", prob, [x])


@lowerings.backward(*_ELEMENT_LOSSES)
def _element_loss_backward(
    builder: Primitives,
    command: ElementLoss,
    dloss: Region,
    x: Region,
    target: Region,
    dx: Region | None,
    dtarget: Region | None,
) -> None:
    inputs, share = [_with_rank_of(x, dloss), x, target], 1 / _divisor(command, x, dloss)
    scalars = _scalars(command)
    if dx:
        builder.map(f"{command.name}_gradient", dx, inputs, share, *scalars)
    if dtarget and isinstance(command, cmd.mse | cmd.smooth_l1):
        # These depend on `x - target` alone.
        builder.map(f"{command.name}_gradient", dtarget, inputs, -share, *scalars)
    elif dtarget:
        builder.map(f"{command.name}_target_gradient", dtarget, inputs[:2], share, *scalars)


class _Labels:
    """The labels of `x`'s rows.

    The constructor emits the check for bad labels, so create this before anything is written.
    """

    def __init__(self, builder: Primitives, command: ClassLoss, x: Region, labels: Region) -> None:
        self._builder, self._command, self._x, self._labels = builder, command, x, labels
        self.real, self.are_classes = compute_dtype(x.dtype), not labels.dtype.is_float
        self.off = command.label_smoothing / max(x.shape[1], 1)
        self.on = 1 - command.label_smoothing + self.off
        if not self.are_classes:
            return
        # An ignored row gets class 0, and does not count.
        self.classes = builder.scratch((labels.size, 1), DType.INT64)
        self.counted = builder.like(self.classes)
        scalars = (command.ignore_index or 0, command.ignore_index is not None)
        builder.map("sift_classes", [self.classes, self.counted], [labels[:, None]], *scalars)
        builder.require_range("labels", self.classes, 0, x.shape[1])

    def one_hot_operands(self) -> list[Region]:
        """Returns the operands from which a formula computes one-hot targets for itself."""
        count = self._x.shape[1]
        dtype = self.real if count <= _MOST_FLOAT32_CLASSES else WIDE
        return [self.counted, self.classes, self._builder.arange(count, dtype)]

    def targets(self) -> Region:
        """Returns the smoothed targets. An ignored row is all zeros."""
        smoothing = self._command.label_smoothing
        if not self.are_classes and not smoothing:
            return self._labels
        targets = self._builder.like(self._x, self.real)
        if self.are_classes:
            self._builder.map("class_targets", targets, self.one_hot_operands(), self.on, self.off)
        else:
            self._builder.map("affine", targets, [self._labels], 1 - smoothing, self.off)
        return targets

    def loss_operands(self) -> list[Region]:
        """Returns the targets and values of `x`, without the columns whose targets must be 0."""
        if not self.are_classes or self._command.label_smoothing or not self._x.size:
            return [self.targets(), self._x]
        x, picked = self._x, self._builder.like(self.classes, self._x.dtype)
        self._builder.emit_gather(picked, x[:, :1], self.classes, x.shape[1], x.strides[1])
        return [self.counted, picked]

    def divide(self, y: Region, values: Region) -> None:
        """Writes `values` to `y`, divided by the number of counted rows if the loss is a mean."""
        if self._command.averages and self.are_classes and self._command.ignore_index is not None:
            count = self._builder.reduced("sum", (1, 1), WIDE, self.counted)
            self._builder.map("divide", y, [values, count])
        else:
            rows = self._x.shape[0] if self._command.averages else 1
            self._builder.map("divide_by", y, [values], rows)


def _softmax_terms(
    builder: Primitives, x: Region, spare: Region | None
) -> tuple[Region, Region, Region]:
    """Returns each row's maximum, `exp(x - maximum)`, and its row sums.

    The exponentials are stored in `spare` if that has the compute dtype.
    """
    column, real = (x.shape[0], 1), compute_dtype(x.dtype)
    maxima = builder.reduced("max", column, real, x)
    exponentials = spare if spare and spare.dtype is real else builder.like(x, real)
    builder.map("shifted_exp", exponentials, [x, maxima])
    return maxima, exponentials, builder.reduced("sum", column, WIDE, exponentials)


def _on_matrices(lower: Callable[..., None]) -> Callable[..., None]:
    """Extends the lowering for an `x` of [rows, classes] to any number of leading axes."""

    def flattened(builder: Primitives, command: ClassLoss, **operands: Any) -> None:
        leading = operands["x"].shape[:-1]
        with contextlib.ExitStack() as outputs:
            for name, region in operands.items():
                if region is None or not region.rank:
                    continue
                shape = (math.prod(leading), *region.shape[len(leading) :])
                if name not in ("x", "labels", "dloss") and not region.layout.reshape(shape):
                    region = outputs.enter_context(builder.dense_output(region, region.dtype))
                operands[name] = builder.reshaped(region, shape)
            lower(builder, command, **operands)

    return flattened


@lowerings.forward(cmd.categorical_crossentropy, cmd.softmax_crossentropy)
@_on_matrices
def _crossentropy(
    builder: Primitives,
    command: ClassLoss,
    x: Region,
    labels: Region,
    loss: Region,
    prob: Region | None = None,
) -> None:
    rows = _Labels(builder, command, x, labels)
    inputs = rows.loss_operands()
    if isinstance(command, cmd.softmax_crossentropy):
        maxima, exponentials, totals = _softmax_terms(builder, x, prob)
        inputs += [maxima, builder.mapped("ewlog", rows.real, [totals])]
        if prob:
            builder.map("divide", prob, [exponentials, builder.copied(totals, rows.real)])
    terms, loss = builder.mapped(command.name, rows.real, inputs), _with_rank_of(x, loss)
    rows.divide(loss, builder.reduced("sum", loss.shape, WIDE, terms))


@lowerings.backward(cmd.categorical_crossentropy, cmd.softmax_crossentropy)
@_on_matrices
def _crossentropy_backward(
    builder: Primitives,
    command: ClassLoss,
    dloss: Region,
    x: Region,
    labels: Region,
    dx: Region | None,
    dlabels: Region | None,
) -> None:
    rows, dloss = _Labels(builder, command, x, labels), _with_rank_of(x, dloss)
    weights = builder.like(dloss, rows.real)
    rows.divide(weights, dloss)
    # `dx` may be the very same view as `x`, so it is written only after `dlabels`.
    share = 1 - command.label_smoothing
    if isinstance(command, cmd.categorical_crossentropy):
        if dlabels:
            builder.map("categorical_label_gradient", dlabels, [weights, x], share)
        if dx:
            builder.map("categorical_gradient", dx, [weights, rows.targets(), x])
        return
    maxima, exponentials, totals = _softmax_terms(builder, x, None if dlabels else dx)
    if dlabels:
        inputs = [weights, x, maxima, builder.mapped("ewlog", rows.real, [totals])]
        builder.map("softmax_label_gradient", dlabels, inputs, share)
    if not dx:
        return
    if rows.are_classes:
        totals = builder.copied(totals, rows.real)
        inputs = [weights, exponentials, totals, *rows.one_hot_operands()]
        builder.map("softmax_class_gradient", dx, inputs, rows.on, rows.off)
    else:
        targets = rows.targets()
        masses = builder.reduced("sum", totals.shape, WIDE, targets)
        ratios = builder.mapped("divide", rows.real, [masses, totals])
        builder.map("softmax_target_gradient", dx, [weights, exponentials, ratios, targets])

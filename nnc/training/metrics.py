"""The metrics of a run: its loss, and the accuracy of a classifier."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnc import cmd
from nnc.core.dtypes import Array
from nnc.core.tensor import Tensor
from nnc.formats.data.casting import upcast_bfloat16
from nnc.ir.nodes import Node
from nnc.ir.values import Value

_MULTICLASS_LOSSES = (cmd.softmax_crossentropy, cmd.categorical_crossentropy)
# For each binary loss, the score above which the prediction is positive.
_THRESHOLDS: Mapping[type, float] = {
    cmd.sigmoid_binary_crossentropy: 0.0,
    cmd.binary_crossentropy: 0.5,
}


class Epoch(NamedTuple):
    """One line of the log. A metric that the run does not measure is None."""

    epoch: int
    step: int
    rate: float
    """The learning rate at the epoch's last step."""
    loss: float
    accuracy: float | None
    validation_loss: float | None
    validation_accuracy: float | None


@dataclasses.dataclass
class MetricSums:
    """Running sums over batches. Checkpoints store them under these field names."""

    samples: int = 0
    weighted_loss: float = 0.0
    answers: int = 0
    """The number of predictions, of which `right` were correct."""
    right: int = 0

    def add(self, other: MetricSums) -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value

    @property
    def loss(self) -> float:
        return self.weighted_loss / self.samples

    @property
    def accuracy(self) -> float | None:
        return self.right / self.answers if self.answers else None


class Meter:
    """Reads the loss from a plan's results, and the accuracy from its cross-entropy's inputs."""

    def __init__(self, nodes: Sequence[Node], loss: Value) -> None:
        losses = (*_MULTICLASS_LOSSES, *_THRESHOLDS)
        self._cross_entropy = next((n for n in nodes if isinstance(n.operation, losses)), None)
        self.outputs = [loss, *(self._cross_entropy.operands if self._cross_entropy else ())]

    def count(self, results: Mapping[str, Tensor], samples: int) -> MetricSums:
        """Returns the sums for one batch."""
        loss, *operands = (upcast_bfloat16(results[s.name].to("cpu").numpy()) for s in self.outputs)
        sums = MetricSums(samples, samples * loss.item())
        if operands:
            correct = self._is_correct(*operands)
            sums.answers, sums.right = correct.size, int(np.count_nonzero(correct))
        return sums

    def _is_correct(self, scores: Array, labels: Array) -> Array:
        assert self._cross_entropy
        command = self._cross_entropy.operation
        if not isinstance(command, _MULTICLASS_LOSSES):
            return np.asarray((scores > _THRESHOLDS[type(command)]) == (labels > 0.5))
        if labels.ndim == scores.ndim:
            labels = labels.argmax(-1)
        else:
            counted = labels != command.ignore_index
            scores, labels = scores[counted], labels[counted]
        return np.asarray(scores.argmax(-1) == labels)

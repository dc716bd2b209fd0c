"""What a run measures: the loss, and the accuracy of a classifier."""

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

_OF_CLASSES = (cmd.softmax_crossentropy, cmd.categorical_crossentropy)
# The score above which each binary loss means yes.
_THRESHOLDS: Mapping[type, float] = {
    cmd.sigmoid_binary_crossentropy: 0.0,
    cmd.binary_crossentropy: 0.5,
}


class Epoch(NamedTuple):
    """A line of the log. What a run does not measure is None."""

    epoch: int
    step: int
    rate: float
    """At the epoch's last step."""
    loss: float
    accuracy: float | None
    validation_loss: float | None
    validation_accuracy: float | None


@dataclasses.dataclass
class Tally:
    """Sums over batches."""

    samples: int = 0
    weighted_loss: float = 0.0
    answers: int = 0
    right: int = 0

    def add(self, other: Tally) -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value

    @property
    def loss(self) -> float:
        return self.weighted_loss / self.samples

    @property
    def accuracy(self) -> float | None:
        return self.right / self.answers if self.answers else None


class Meter:
    """Takes the loss from a plan's results, and judges the scores that its cross-entropy read."""

    def __init__(self, nodes: Sequence[Node], loss: Value) -> None:
        entropies = (n for n in nodes if isinstance(n.operation, (*_OF_CLASSES, *_THRESHOLDS)))
        self._entropy = next(entropies, None)
        self.outputs = [loss, *(self._entropy.operands if self._entropy else ())]

    def count(self, results: Mapping[str, Tensor], samples: int) -> Tally:
        """The sums over one batch."""
        loss, *judged = (upcast_bfloat16(results[s.name].to("cpu").numpy()) for s in self.outputs)
        tally = Tally(samples, samples * loss.item())
        if judged:
            verdicts = self._verdicts(*judged)
            tally.answers, tally.right = verdicts.size, int(np.count_nonzero(verdicts))
        return tally

    def _verdicts(self, scores: Array, labels: Array) -> Array:
        assert self._entropy
        command = self._entropy.operation
        if not isinstance(command, _OF_CLASSES):
            return np.asarray((scores > _THRESHOLDS[type(command)]) == (labels > 0.5))
        if labels.ndim == scores.ndim:
            labels = labels.argmax(-1)
        else:
            counted = labels != command.ignore_index
            scores, labels = scores[counted], labels[counted]
        return np.asarray(scores.argmax(-1) == labels)

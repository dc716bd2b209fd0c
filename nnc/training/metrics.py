"""The metrics of a run: its loss, the accuracy of a classifier, and the user's own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnc import cmd
from nnc.core.dtypes import Array
from nnc.core.errors import ParameterError, brief
from nnc.core.tensor import Tensor
from nnc.formats.data.casting import upcast_bfloat16
from nnc.ir.nodes import Node
from nnc.ir.values import Value

Metric: TypeAlias = Callable[[dict[str, Array], dict[str, Array]], Any]
"""Takes a batch's outputs and inputs. Returns numbers to average, or a total and a count."""

_MULTICLASS_LOSSES = (cmd.softmax_crossentropy, cmd.categorical_crossentropy)
# For each binary loss, the score above which the prediction is positive.
_THRESHOLDS: Mapping[type, float] = {
    cmd.sigmoid_binary_crossentropy: 0.0,
    cmd.binary_crossentropy: 0.5,
}


class EpochFields(NamedTuple):
    epoch: int
    step: int
    rate: float
    """The learning rate at the epoch's last step."""
    loss: float
    accuracy: float | None
    validation_loss: float | None
    validation_accuracy: float | None


class Epoch(EpochFields):
    """One line of the log. A metric that the run does not measure is None."""

    metrics: Mapping[str, float] = MappingProxyType({})
    """The user's metrics by name. They are no field, since programs unpack the others."""

    def with_metrics(self, metrics: Mapping[str, float]) -> Epoch:
        epoch = Epoch(*self)
        epoch.metrics = dict(metrics)
        return epoch

    def columns(self) -> dict[str, float | None]:
        """The whole line, by the names that the log has for its columns."""
        return {**self._asdict(), **self.metrics}


@dataclasses.dataclass
class MetricSums:
    """Running sums over batches. Checkpoints store them under these field names."""

    samples: int = 0
    weighted_loss: float = 0.0
    answers: int = 0
    """The number of predictions, of which `right` were correct."""
    right: int = 0
    metrics: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """The total and the count of each of the user's metrics."""

    def add(self, other: MetricSums) -> None:
        for name in vars(other).keys() - {"metrics"}:
            vars(self)[name] += vars(other)[name]
        for name, pair in other.metrics.items():
            self.metrics[name] = np.add(self.metrics.get(name, 0.0), pair).tolist()

    def means(self, prefix: str = "") -> dict[str, float]:
        return {prefix + name: a / b if b else np.nan for name, (a, b) in self.metrics.items()}

    @property
    def loss(self) -> float:
        return self.weighted_loss / self.samples

    @property
    def accuracy(self) -> float | None:
        return self.right / self.answers if self.answers else None


class Meter:
    """Reads the loss from a plan's results, and the accuracy from its cross-entropy's inputs."""

    def __init__(
        self,
        nodes: Sequence[Node],
        loss: Value,
        metrics: Mapping[str, Metric | Value],
        model_outputs: Mapping[str, Value],
    ) -> None:
        self._cross_entropy = cross_entropy(nodes)
        self._own = [loss, *(self._cross_entropy.operands if self._cross_entropy else ())]
        self._metrics = metrics
        self._shown = model_outputs if any(map(callable, metrics.values())) else {}
        averaged = [each for each in metrics.values() if isinstance(each, Value)]
        self.outputs = [*self._own, *averaged, *self._shown.values()]

    def count(
        self, results: Mapping[str, Tensor], inputs: dict[str, Array], samples: int
    ) -> MetricSums:
        """Returns the sums for one batch."""

        def array(value: Value) -> Array:
            return upcast_bfloat16(results[value.name].to("cpu").numpy())

        loss, *operands = map(array, self._own)
        sums = MetricSums(samples, samples * loss.item())
        if operands:
            correct = self._is_correct(*operands)
            sums.answers, sums.right = correct.size, int(np.count_nonzero(correct))
        outputs = {name: array(value) for name, value in self._shown.items()}
        for name, metric in self._metrics.items() if samples else ():
            found = array(metric) if isinstance(metric, Value) else metric(outputs, inputs)
            sums.metrics[name] = _total_and_count(name, found, samples)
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


def cross_entropy(nodes: Sequence[Node]) -> Node | None:
    """The node from whose operands the accuracy is computed."""
    losses = (*_MULTICLASS_LOSSES, *_THRESHOLDS)
    return next((node for node in nodes if isinstance(node.operation, losses)), None)


def class_count(node: Node) -> int | None:
    """How many classes a cross-entropy tells apart, if the graph fixes that."""
    count = node.operands[0].shape[-1] if isinstance(node.operation, _MULTICLASS_LOSSES) else 2
    return count if isinstance(count, int) else None


def _total_and_count(name: str, found: Any, samples: int) -> list[float]:
    try:
        if isinstance(found, tuple):
            total, count = map(float, found)
            return [total, count]
        return [float(np.mean(np.asarray(found) * 1.0, dtype=np.float64)) * samples, float(samples)]
    except (TypeError, ValueError):
        raise ParameterError(
            f"metric {name!r} must return numbers, or a total and a count, found {brief(found)}"
        ) from None

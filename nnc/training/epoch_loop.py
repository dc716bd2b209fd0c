"""The training loop over epochs and batches, with validation. It does no file I/O."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from nnc.backends.distributed.group import ProcessGroup
from nnc.core.dtypes import Array
from nnc.core.errors import Error, error_context
from nnc.core.tensor import Tensor
from nnc.graph.graph import Graph
from nnc.graph.plan import Plan
from nnc.graph.subgraphs import subgraph
from nnc.ir.initializers import random_stream
from nnc.training.batches import Batches
from nnc.training.metrics import Epoch, MetricSums
from nnc.training.recipe import Recipe

MASTER = "/master"
"""The suffix under which a trainer's state holds the float32 copy of a 16-bit parameter."""


class DivergenceError(Error, ArithmeticError):
    """A loss or a weight that is NaN or infinite."""


class Snapshot(NamedTuple):
    """The state that a run needs to resume. Random numbers follow from the seed and the step."""

    weights: Mapping[str, Array]
    optimizer: Mapping[str, Array]
    step: int
    tally: MetricSums
    """The metrics of the epoch in progress."""
    history: list[Epoch]


class Run:
    """A training run in progress: its compiled plans, its weights and its metrics."""

    def __init__(self, recipe: Recipe, device: str, world: ProcessGroup) -> None:
        self.recipe, self.world = recipe, world
        self._graph, self._trainer, self._meter = recipe.prepare(data_parallel=world.size > 1)
        self._train = self._trainer.compile(device=device)
        device = self._train.device
        self._evaluate = self._graph.compile(device=device) if recipe.validation_batches else None
        self.tally = MetricSums()
        self.history: list[Epoch] = []

    @property
    def step(self) -> int:
        """The number of completed steps."""
        return self._trainer.step

    def advance(self) -> Iterator[Epoch | None]:
        """Trains to the end, yielding None after each batch and the metrics after each epoch.

        The caller may take a snapshot or stop at any of these points.
        """
        recipe, rank, ranks = self.recipe, self.world.rank, self.world.size
        for done in range(len(self.history), recipe.epochs):
            batches = recipe.training_batches
            if recipe.shuffle:
                batches = batches.shuffled(random_stream(f"epoch {done + 1}", recipe.seed))
            for index in range(self.step - done * len(batches), len(batches)):
                rows = batches.shard_of(index, rank, ranks)
                self._run_batch(self._train, batches, rows, self.tally, f"step {self.step + 1}")
                yield None
            held_out = MetricSums()
            if self._evaluate and (validation := recipe.validation_batches):
                place = f"validation after step {self.step}"
                # Each rank takes whole batches, so that the losses match those of a single process.
                for first in range(0, len(validation), ranks):
                    index = first + rank
                    own = validation.rows_of(index) if index < len(validation) else None
                    self._run_batch(self._evaluate, validation, own, held_out, place)
                    yield None
            yield self._end_epoch(held_out)

    def optimizer_state(self) -> dict[str, Array]:
        return _arrays(self._trainer.state())

    def snapshot(self) -> Snapshot:
        """Returns the current state, valid until the next step. Raises if it has diverged."""
        graph = self.recipe.graph
        trained, optimizer = _arrays(self._graph.parameters), self.optimizer_state()
        weights = _arrays({**graph.constants, **graph.parameters})
        for name, array in (*trained.items(), *optimizer.items()):
            # A mask among the weights may hold infinities from the start.
            first = weights.get(name, weights.get(name.removesuffix(MASTER), ()))
            if not np.isfinite(array).all() and not np.array_equal(array, first):
                raise DivergenceError(f"step {self.step}: {name!r} has become NaN or infinite")
        return Snapshot(weights | trained, optimizer, self.step, self.tally, self.history)

    def restore(self, snapshot: Snapshot) -> None:
        for name in self._graph.parameters:
            self._graph.assign(name, snapshot.weights[name])
        self._trainer.restore(snapshot.optimizer)
        self.tally, self.history = snapshot.tally, snapshot.history

    def follow_first_rank(self) -> None:
        """Copies rank 0's weights, optimiser state and metrics to every rank."""
        self._trainer.follow_first_rank()
        logs = self.world.all_gather("the log so far", (self.tally, self.history))
        self.tally, self.history = logs[0]

    def model(self) -> Graph:
        """Returns the graph for inference, with the current weights."""
        model = subgraph(self.recipe.graph, self.recipe.model_outputs())
        for name in model.parameters.keys() & self._graph.parameters.keys():
            model.assign(name, self._graph.parameters[name])
        return model

    def _run_batch(
        self, plan: Plan, batches: Batches, rows: Array | None, tally: MetricSums, place: str
    ) -> None:
        """Runs `plan` on this rank's `rows`, if any, and adds all ranks' metrics to `tally`."""
        own = MetricSums()
        if rows is not None:
            with error_context(place):
                own = self._meter.count(plan.run(batches.read(rows)), len(rows))
        for part in self.world.all_gather(f"the metrics of {place}", own):
            if not math.isfinite(part.weighted_loss):
                raise DivergenceError(f"{place}: the loss is {part.weighted_loss}")
            tally.add(part)

    def _end_epoch(self, held_out: MetricSums) -> Epoch:
        epoch = Epoch(
            epoch=len(self.history) + 1,
            step=self.step,
            rate=self.recipe.optimizer.params["rate"] * self.recipe.factor(self.step),
            loss=self.tally.loss,
            accuracy=self.tally.accuracy,
            validation_loss=held_out.loss if held_out.samples else None,
            validation_accuracy=held_out.accuracy,
        )
        self.history.append(epoch)
        self.tally = MetricSums()
        return epoch


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    return {name: value.to("cpu").numpy() for name, value in tensors.items()}

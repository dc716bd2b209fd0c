"""The state of a training run, and the work that moves it on. It knows no files."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from nnc.backends.distributed.group import ProcessGroup
from nnc.core.dtypes import Array
from nnc.core.errors import Error
from nnc.core.tensor import Tensor
from nnc.graph.graph import Graph
from nnc.graph.plan import Plan
from nnc.graph.subgraphs import subgraph
from nnc.ir.initializers import random_stream
from nnc.training.batches import Batches
from nnc.training.metrics import Epoch, Tally
from nnc.training.recipe import Recipe

MASTER = "/master"
"""What a trainer's state adds to the name of a 16-bit parameter, for its float32 copy."""


class DivergenceError(Error, ArithmeticError):
    """A loss or a weight that is NaN or infinite."""


class Snapshot(NamedTuple):
    """All that a run needs to go on. Its random numbers follow from the seed and the step."""

    weights: Mapping[str, Array]
    optimizer: Mapping[str, Array]
    step: int
    tally: Tally
    """Of the epoch in progress."""
    history: list[Epoch]


class Run:
    def __init__(self, recipe: Recipe, device: str, world: ProcessGroup) -> None:
        self.recipe, self.world = recipe, world
        self._graph, self._trainer, self._meter = recipe.prepare(data_parallel=world.size > 1)
        self._learn = self._trainer.compile(device=device)
        device = self._learn.device
        self._evaluate = self._graph.compile(device=device) if recipe.validation_batches else None
        self.tally = Tally()
        self.history: list[Epoch] = []

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self._trainer.step

    def advance(self) -> Iterator[Epoch | None]:
        """Do the rest of the run. It pauses after each batch, and each epoch, for snapshots."""
        recipe, rank, ranks = self.recipe, self.world.rank, self.world.size
        for done in range(len(self.history), recipe.epochs):
            batches = recipe.training_batches
            if recipe.shuffle:
                batches = batches.shuffled(random_stream(f"epoch {done + 1}", recipe.seed))
            for index in range(self.step - done * len(batches), len(batches)):
                rows = batches.share_of(index, rank, ranks)
                self._feed(self._learn, batches, rows, self.tally, f"step {self.step + 1}")
                yield None
            held = Tally()
            if self._evaluate and (validation := recipe.validation_batches):
                place = f"validation after step {self.step}"
                # Ranks take whole batches, whose losses are then those of one process.
                for first in range(0, len(validation), ranks):
                    is_spare = first + rank >= len(validation)
                    own = None if is_spare else validation.rows_of(first + rank)
                    self._feed(self._evaluate, validation, own, held, place)
                    yield None
            yield self._end_epoch(held)

    def optimizer_state(self) -> dict[str, Array]:
        return _arrays(self._trainer.state())

    def snapshot(self) -> Snapshot:
        """The present state, which must be finite. Its arrays last until the next step."""
        graph = self.recipe.graph
        trained, optimizer = _arrays(self._graph.parameters), self.optimizer_state()
        weights = _arrays({**graph.constants, **graph.parameters})
        for name, array in (*trained.items(), *optimizer.items()):
            # A mask among the weights may hold infinities from the start.
            first = weights.get(name, weights.get(name.removesuffix(MASTER), ()))
            if not _is_finite(array) and not np.array_equal(array, first):
                raise DivergenceError(f"step {self.step}: {name!r} has become NaN or infinite")
        return Snapshot(weights | trained, optimizer, self.step, self.tally, self.history)

    def restore(self, snapshot: Snapshot) -> None:
        for name in self._graph.parameters:
            self._graph.assign(name, snapshot.weights[name])
        self._trainer.restore(snapshot.optimizer)
        self.tally, self.history = snapshot.tally, snapshot.history

    def follow_first_rank(self) -> None:
        """Bring every rank to where rank 0 is."""
        self._trainer.follow_first_rank()
        logs = self.world.all_gather("the log so far", (self.tally, self.history))
        self.tally, self.history = logs[0]

    def model(self) -> Graph:
        """The graph for inference, with the present weights."""
        model = subgraph(self.recipe.graph, self.recipe.model_outputs())
        for name in model.parameters.keys() & self._graph.parameters.keys():
            model.assign(name, self._graph.parameters[name])
        return model

    def _feed(
        self, plan: Plan, batches: Batches, rows: Array | None, tally: Tally, place: str
    ) -> None:
        """Run `plan` on this rank's `rows`, if it has any part, and count those of all ranks."""
        own = Tally()
        try:
            if rows is not None:
                own = self._meter.count(plan.run(batches.read(rows)), len(rows))
        except Error as error:
            raise error.within(place) from None
        for part in self.world.all_gather(f"the metrics of {place}", own):
            if not math.isfinite(part.weighted_loss):
                raise DivergenceError(f"{place}: the loss is {part.weighted_loss}")
            tally.add(part)

    def _end_epoch(self, held: Tally) -> Epoch:
        epoch = Epoch(
            epoch=len(self.history) + 1,
            step=self.step,
            rate=self.recipe.optimizer.params["rate"] * self.recipe.factor(self.step),
            loss=self.tally.loss,
            accuracy=self.tally.accuracy,
            validation_loss=held.loss if held.samples else None,
            validation_accuracy=held.accuracy,
        )
        self.history.append(epoch)
        self.tally = Tally()
        return epoch


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    return {name: value.to("cpu").numpy() for name, value in tensors.items()}


def _is_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())

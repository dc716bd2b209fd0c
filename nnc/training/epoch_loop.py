"""The training loop over epochs and batches, with validation. It does no file I/O."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from nnc.backends.distributed.group import ProcessGroup
from nnc.compiler.training.parameter_groups import first_optimizer
from nnc.compiler.training.updates import MASTER
from nnc.core.dtypes import Array
from nnc.core.errors import Error, GraphError, error_context
from nnc.core.tensor import Tensor
from nnc.graph.graph import Graph
from nnc.graph.plan import Plan
from nnc.graph.subgraphs import extract, subgraph
from nnc.ir.values import Kind
from nnc.training.batches import Batches
from nnc.training.metrics import Epoch, MetricSums
from nnc.training.recipe import Recipe
from nnc.training.sources import Batch, Feed, Stream, prefetched

# A rank's part of a batch, if it has one, and the number of samples in that.
_Part = tuple[Feed | None, int]


class DivergenceError(Error, ArithmeticError):
    """A loss or a weight that is NaN or infinite."""


class Snapshot(NamedTuple):
    """The state that a run needs to resume. Random numbers follow from the seed and the step."""

    weights: Mapping[str, Array]
    optimizer: Mapping[str, Array]
    step: int
    position: int
    """How many batches of the epoch in progress are done."""
    tally: MetricSums
    """The metrics of the epoch in progress."""
    history: list[Epoch]
    best: Mapping[str, Array]
    """With `keep_best`, the parameters that training has changed, as of the best epoch."""


class Run:
    """A training run in progress: its compiled plans, its weights and its metrics."""

    def __init__(self, recipe: Recipe, device: str, world: ProcessGroup) -> None:
        self.recipe, self.world = recipe, world
        self._graph, self._trainer, self._meter = recipe.prepare(data_parallel=world.size > 1)
        self._train = self._trainer.compile(device=device)
        device = self._train.device
        # The moving averages are validated in a copy, so that training keeps its own weights.
        self._judged, self._evaluate = self._graph, None
        if recipe.validation_batches:
            if recipe.ema is not None:
                self._judged = Graph.from_function(extract(self._graph.function()))
            self._evaluate = self._judged.compile(device=device)
        self.tally, self.position = MetricSums(), 0
        self.history: list[Epoch] = []
        self.last_loss: float | None = None
        """The loss of the latest training batch."""
        self._best: Mapping[str, Array] = {}

    @property
    def step(self) -> int:
        """The number of completed steps."""
        return self._trainer.step

    @property
    def best_epoch(self) -> Epoch | None:
        return self.recipe.watched.best(self.history) if self.history else None

    @property
    def is_out_of_patience(self) -> bool:
        patience, best = self.recipe.patience, self.best_epoch
        return bool(patience and best and len(self.history) - best.epoch >= patience)

    def advance(self) -> Generator[Epoch | None, None, None]:
        """Trains to the end, yielding None after each batch and the metrics after each epoch.

        The caller may take a snapshot or stop at any of these points, and must close the generator.
        """
        training, validation = self.recipe.training_batches, self.recipe.validation_batches
        for number in range(1, len(self.history) + 1 if self._has_epochs_left() else 0):
            for batches in filter(None, (training, validation)):
                batches.skip_epoch(number)
        while self._has_epochs_left():
            number, held_out = len(self.history) + 1, MetricSums()
            with self._prefetched(self._shards(training, number)) as parts:
                for part in parts:
                    sums = self._run_batch(self._train, part, f"step {self.step + 1}")
                    self.tally.add(sums)
                    self.position, self.last_loss = self.position + 1, sums.loss
                    yield None
            if self._evaluate and validation:
                if self._judged is not self._graph:
                    _assign(self._judged, {**self._graph.parameters, **self._weights()})
                place = f"validation after step {self.step}"
                with self._prefetched(self._turns(validation, number)) as parts:
                    for part in parts:
                        held_out.add(self._run_batch(self._evaluate, part, place))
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
        return Snapshot(
            weights | trained,
            optimizer,
            self.step,
            self.position,
            self.tally,
            self.history,
            self._best,
        )

    def restore(self, snapshot: Snapshot) -> None:
        for name in self._graph.parameters:
            self._graph.assign(name, snapshot.weights[name])
        self._trainer.restore(snapshot.optimizer)
        self.tally, self.history = snapshot.tally, snapshot.history
        self.position, self._best = snapshot.position, snapshot.best

    def follow_first_rank(self) -> None:
        """Copies rank 0's weights, optimiser state and metrics to every rank."""
        self._trainer.follow_first_rank()
        own = self.tally, self.history, self.position, self._best
        self.tally, self.history, self.position, self._best = self.world.all_gather(
            "the log so far", own
        )[0]

    def model(self, best: bool = False) -> Graph:
        """Returns the graph for inference, with the current weights or the best ones kept."""
        model = subgraph(self.recipe.graph, self.recipe.model_outputs())
        _assign(
            model,
            {**self._graph.parameters, **(self._best if best and self._best else self._weights())},
        )
        return model

    def _weights(self) -> dict[str, Tensor]:
        """The parameters that steps write, with the moving averages where there are any."""
        graph = self._graph
        written = {
            n: graph.parameters[n]
            for n in graph.parameters
            if self._trainer[n].kind is Kind.UPDATED
        }
        return written | (self._trainer.averages() if self.recipe.ema is not None else {})

    def _has_epochs_left(self) -> bool:
        return len(self.history) < self.recipe.epochs and not self.is_out_of_patience

    def _prefetched(
        self, parts: Iterator[_Part]
    ) -> contextlib.AbstractContextManager[Iterator[_Part]]:
        return contextlib.closing(prefetched(parts, self.recipe.prefetch))

    def _shards(self, batches: Batches | Stream, number: int) -> Iterator[_Part]:
        """This rank's part of each training batch, from where the epoch was left."""
        epoch, done = batches.epoch(number, is_training=True), self.position
        if sum(1 for _ in itertools.islice(epoch, done)) < done:
            raise GraphError(
                f"epoch {number} had {done} batches before, but now the data has fewer"
            )
        for batch in epoch:
            own = batch.shard(self.world.rank, self.world.size, batches.min_size)
            yield batch.read(own), own.stop - own.start

    def _turns(self, batches: Batches | Stream, number: int) -> Iterator[_Part]:
        """Each rank takes whole batches, so that the losses match those of a single process."""
        epoch = batches.epoch(number, is_training=False)
        while turn := list(itertools.islice(epoch, self.world.size)):
            own: Batch | None = next(iter(turn[self.world.rank :]), None)
            yield (own.read(slice(None)), own.size) if own else (None, 0)

    def _run_batch(self, plan: Plan, part: _Part, place: str) -> MetricSums:
        """Runs `plan` on this rank's part, if any, and returns the metrics of all ranks."""
        (feed, samples), own, total = part, MetricSums(), MetricSums()
        if feed is not None:
            with error_context(place):
                own = self._meter.count(plan.run(feed), feed, samples)
        for sums in self.world.all_gather(f"the metrics of {place}", own):
            if not math.isfinite(sums.weighted_loss):
                raise DivergenceError(f"{place}: the loss is {sums.weighted_loss}")
            total.add(sums)
        return total

    def _end_epoch(self, held_out: MetricSums) -> Epoch:
        recipe = self.recipe
        epoch = Epoch(
            epoch=len(self.history) + 1,
            step=self.step,
            rate=first_optimizer(recipe.optimizer).params["rate"]
            * recipe.factor(max(self.step, 1)),
            loss=self.tally.loss,
            accuracy=self.tally.accuracy,
            validation_loss=held_out.loss if held_out.samples else None,
            validation_accuracy=held_out.accuracy,
        ).with_metrics(self.tally.means() | held_out.means("validation_"))
        self.history.append(epoch)
        self.tally, self.position = MetricSums(), 0
        if recipe.keep_best and self.best_epoch is epoch:
            self._best = {name: x.copy("cpu").numpy() for name, x in self._weights().items()}
        return epoch


def _assign(graph: Graph, weights: Mapping[str, object]) -> None:
    for name in weights.keys() & graph.parameters.keys():
        graph.assign(name, weights[name])


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    return {name: value.to("cpu").numpy() for name, value in tensors.items()}

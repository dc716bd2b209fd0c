"""The recipe: everything that determines the outcome of a training run."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from nnc import cmd
from nnc.commands.framework import parameters
from nnc.commands.framework.parameters import Converter, checked
from nnc.compiler.gradients.autodiff import upstream
from nnc.compiler.passes.dead_code import live_nodes
from nnc.compiler.training.global_batch import with_named_batch
from nnc.compiler.training.mixed_precision import product_dtype_name
from nnc.compiler.training.parameter_groups import (
    Optimizers,
    assigned,
    checked_optimizers,
    matches,
    with_aliases,
)
from nnc.compiler.training.step import with_frozen_statistics
from nnc.core import shapes
from nnc.core.errors import Error, GraphError, ParameterError, ShapeError, brief, suggestion
from nnc.formats import as_path
from nnc.formats.data.picture_folders import Pictures, labelled_pictures
from nnc.graph.graph import Graph
from nnc.graph.subgraphs import extract
from nnc.graph.trainer import Trainer
from nnc.ir.control import all_nodes
from nnc.ir.initializers import random_stream
from nnc.ir.nodes import Node
from nnc.ir.preprocessing import Augmentation
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind
from nnc.schedules import Schedule
from nnc.training.batches import Batches, batches_of
from nnc.training.metrics import Epoch, Meter, Metric, class_count, cross_entropy
from nnc.training.monitor import Monitor
from nnc.training.sources import Collator, Stream

SETTINGS: Mapping[str, Converter] = {
    "epochs": parameters.count,
    "batch_size": parameters.count,
    "shuffle": parameters.flag,
    "clip_norm": parameters.optional(parameters.between(0, math.inf)),
    "seed": parameters.between(0, 2**63 - 1, parameters.integer),
    "accumulate": parameters.count,
    "recompute": parameters.flag,
    "ema": parameters.optional(parameters.between(0, 1)),
    "product_dtype": product_dtype_name,
    "prefetch": parameters.between(0, 1024, parameters.integer),
    "mode": parameters.optional(parameters.one_of("min", "max")),
    "keep_best": parameters.flag,
    "patience": parameters.optional(parameters.count),
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """A graph, its loss, and how to minimise that. Vary one with `dataclasses.replace`.

    A module and a loss function may stand for the graph and its loss, and are traced into those.
    """

    graph: Any
    loss: Symbol | str | Callable[..., Any]
    optimizer: Optimizers
    data: Any
    """An array for each input, a source of samples or batches, or a folder of pictures."""
    _: dataclasses.KW_ONLY
    epochs: int = 1
    """How many times the run goes through `data`."""
    batch_size: int = 32
    """The number of samples in a batch, over all ranks together."""
    validation: Any = None
    """The share of `data` to hold out, or other data."""
    shuffle: bool = True
    """Whether each epoch takes the samples in a new order."""
    schedule: Schedule | None = None
    """Gives a factor for the learning rate at each step."""
    clip_norm: float | None = None
    """The global norm to which the gradients are clipped."""
    freeze: Sequence[str] | str = ()
    """Patterns, such as "layer1.*", for the parameters to leave as they are."""
    seed: int = 0
    """Decides the validation split, the shuffling and dropout."""
    unfreeze: Sequence[str] | str = ()
    """Patterns for parameters to train although they are frozen, buffers, masks or soft labels."""
    accumulate: int = 1
    """The number of batches whose mean gradient makes one update."""
    recompute: bool = False
    """Whether the backward pass computes activations again, which saves memory."""
    ema: float | None = None
    """The decay of a moving average of the weights, which is then validated and returned."""
    product_dtype: str | None = None
    """With "bfloat16", matrix products round both operands to that."""
    padding: Mapping[str, float] | None = None
    """For each input whose samples vary in length, the number that fills up the shorter ones."""
    shapes: Mapping[str, Sequence[int | str]] | None = None
    """For a module, the shapes of the inputs for which the data's first items would mislead."""
    augment: Mapping[str, Any] | None = None
    """The random `flip` and `crop` of pictures."""
    prefetch: int = 2
    """How many batches a thread reads ahead."""
    metrics: Mapping[str, Metric | Symbol | str] | None = None
    """By name: symbols to average, or functions of a batch's outputs and inputs."""
    monitor: str | None = None
    """The column of the log by which `keep_best` and `patience` judge an epoch."""
    mode: str | None = None
    """Whether the "min" or the "max" of `monitor` is best."""
    keep_best: bool = False
    """Whether the run returns the model of the best epoch instead of the last."""
    patience: int | None = None
    """The run stops after this many epochs without an improvement."""

    training_batches: Batches | Stream = dataclasses.field(init=False)
    validation_batches: Batches | Stream | None = dataclasses.field(init=False)
    watched: Monitor = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        fields = vars(self)  # A frozen dataclass allows no assignment to its attributes.
        for field, convert in SETTINGS.items():
            fields[field] = checked(field, fields[field], convert)
        if not isinstance(self.graph, Graph):
            self._trace()
        with _checking("optimizer"):
            fields["optimizer"] = checked_optimizers(self.optimizer)
            assigned(self.optimizer, map(self.graph.symbol, self.graph.parameters))
        with _checking("loss"):
            nodes, loss = self.nodes(), self.graph.symbol(self.loss)
            if any(size != 1 for size in loss.shape):
                raise GraphError(f"expected one number, but {loss.name!r} is {loss.spec}")
            if not self.model_outputs():
                raise GraphError("the graph needs an output besides it, for the model to return")
        with _checking("unfreeze"):
            self._select(self.unfreeze)
        with _checking("freeze"):
            self.frozen()
        self._batch(nodes)
        with _checking("metrics"):
            logged = self._logged(nodes)
        with _checking("monitor"):
            fields["watched"] = Monitor.of(self.monitor, self.mode, logged)
        if self.known_steps == 0:
            message = f"accumulate: the whole run has fewer than {self.accumulate} batches"
            raise ParameterError(message, "accumulate")

    @property
    def steps(self) -> int:
        """How many steps the whole run takes."""
        if self.known_steps is None:
            raise GraphError("the length of an iterable is not known beforehand: count the steps")
        return self.known_steps

    @property
    def known_steps(self) -> int | None:
        count = self.training_batches.count
        return None if count is None else self.epochs * count // self.accumulate

    @property
    def classes(self) -> list[str]:
        """The names of the folders of pictures, in the order of their labels."""
        return [name for pictures in _pictures(self.training_batches) for name in pictures.classes]

    def factor(self, step: int) -> float:
        """Returns the schedule's factor on the learning rate at a step."""
        return float(self.schedule(step)) if self.schedule else 1.0

    def model_outputs(self) -> list[str]:
        """Returns the outputs that the trained model keeps: all that do not depend on the loss."""
        dropped: set[Symbol | None] = {self.graph.symbol(self.loss)}
        for node in self.graph.nodes:
            if not dropped.isdisjoint(node.inputs):
                dropped.update(node.results)
        return [name for name, symbol in self.graph.outputs.items() if symbol not in dropped]

    def prepare(self, data_parallel: bool = False) -> tuple[Graph, Trainer, Meter]:
        """Returns a copy of the subgraph that the loss needs, its trainer and its meter."""
        function = self.graph.function()
        loss = function[self.graph.symbol(self.loss).name]
        frozen = {function[symbol.name] for symbol in self.frozen()}
        function = with_frozen_statistics(function, frozen)
        nodes = live_nodes(function.nodes, [loss])
        metrics = {
            name: each if callable(each) else function[self.graph.symbol(each).name]
            for name, each in (self.metrics or {}).items()
        }
        shown = {name: function[name] for name in self.model_outputs() if not self._unfed(name)}
        meter = Meter(nodes, loss, metrics, shown)
        function = extract(function.returning(*meter.outputs), frozen)
        graph = Graph.from_function(with_named_batch(function) if data_parallel else function)
        trainer = graph.minimize(
            graph[loss.name],
            self._optimizers_for(graph),
            wrt=self._trained(graph, graph[loss.name]),
            schedule=self.schedule,
            clip_norm=self.clip_norm,
            seed=self.seed,
            data_parallel=data_parallel,
            accumulate=self.accumulate,
            recompute=self.recompute,
            ema=self.ema,
            product_dtype=self.product_dtype,
        )
        return graph, trainer, meter

    def nodes(self) -> list[Node[Symbol]]:
        """Returns the nodes that the loss needs."""
        return live_nodes(self.graph.nodes, [self.graph.symbol(self.loss)])

    def frozen(self) -> set[Symbol]:
        """Returns the frozen parameters. Patterns also match buffers, like running statistics."""
        return self._select(self.freeze, buffers=True) - self._select(self.unfreeze, buffers=True)

    def _select(self, patterns: Sequence[str] | str, buffers: bool = False) -> set[Symbol]:
        listed = shapes.listed(patterns)
        return set(self.graph.select_parameters(*listed, buffers=buffers)) if listed else set()

    def _trained(self, graph: Graph, loss: Symbol) -> list[str] | None:
        """Returns `wrt` for `minimize`: its default choice, plus the parameters in `unfreeze`."""
        if not (added := {symbol.name for symbol in self._select(self.unfreeze)}):
            return None
        reached = upstream(graph.nodes, loss, auxiliary=False)
        usual = {symbol.name for symbol in reached if symbol.trainable}
        return [name for name in graph.parameters if name in usual or name in added]

    def _trace(self) -> None:
        from nnc.nn.module import Module
        from nnc.training import tracing

        if not isinstance(self.graph, Module):
            raise GraphError(f"expected a graph or a module, found {brief(self.graph)}")
        if not callable(self.loss):
            raise ParameterError(f"a module's loss is a function, found {brief(self.loss)}", "loss")
        with _checking("shapes"):
            stated = _mapping(self.shapes)
        graph, data = tracing.traced(self.graph, self.loss, self.data, stated, bool(self.padding))
        vars(self).update(graph=graph, loss=tracing.LOSS, data=data)

    def _optimizers_for(self, graph: Graph) -> Optimizers:
        """Leaves out the patterns that match only frozen or unused parameters."""
        if not isinstance(self.optimizer, Mapping):
            return self.optimizer
        names = with_aliases(map(graph.symbol, graph.parameters)).values()
        kept = {p: each for p, each in self.optimizer.items() if any(matches(p, n) for n in names)}
        if not any(kept.values()):
            raise GraphError("there is nothing to train: every optimiser's parameters are frozen")
        return kept

    def _unfed(self, reference: Symbol | str) -> set[str]:
        """The inputs that a symbol needs, but that the data does not supply."""
        symbol = self.graph.symbol(reference)
        read = [
            symbol,
            *(s for node in live_nodes(self.graph.nodes, [symbol]) for s in node.operands),
        ]
        return {
            s.name for s in read if s.kind is Kind.INPUT
        } - self.training_batches.collator.inputs.keys()

    def _logged(self, nodes: Sequence[Node]) -> list[str]:
        """Checks the user's metrics, and returns the names of all that the log will have."""
        for name, metric in _mapping(self.metrics).items():
            if not isinstance(name, str) or name in Epoch._fields or name.startswith("validation_"):
                raise ParameterError(f"{brief(name)} cannot name a metric's column in the log")
            if not callable(metric) and (unfed := self._unfed(metric)):
                raise GraphError(
                    f"{name!r} needs the input {min(unfed)!r}, which the loss does not"
                )
        names = ["loss", *["accuracy"] * bool(cross_entropy(nodes)), *(self.metrics or ())]
        return names + [f"validation_{name}" for name in names if self.validation_batches]

    def _batch(self, nodes: Sequence[Node]) -> None:
        """Sets the batches, and keeps of the data what has been read or listed already."""
        fields, read = vars(self), {symbol for node in nodes for symbol in node.inputs}
        inputs = {name: s.spec for name, s in self.graph.inputs.items() if s in read}
        with _checking("loss"):
            if not inputs:
                raise GraphError("it depends on no input, so there is nothing to learn from")
        with _checking("padding"):
            for name, filler in (padding := _mapping(self.padding)).items():
                if name not in inputs:
                    raise GraphError(f"unknown input {brief(name)}{suggestion(name, inputs)}")
                checked(name, filler, parameters.number)
        collator = Collator(inputs, padding)
        training = fields["training_batches"] = self._batches_of("data", collator, ())
        validation: Batches | Stream | None = None
        if isinstance(self.validation, numbers.Real):
            with _checking("validation"):
                if isinstance(training, Stream):
                    raise ParameterError("no share of an iterable can be held out: give other data")
                random = random_stream("split", self.seed)
                training, validation = training.split(float(self.validation), random)
        elif self.validation is not None:
            validation = self._batches_of("validation", collator, self.classes)
        with _checking("augment"):
            augmentation = Augmentation.of(self.augment) if self.augment else None
            if augmentation and not _pictures(training):
                raise ParameterError("it applies to folders of pictures, and the data has none")
        if isinstance(training, Batches):
            training = dataclasses.replace(
                training, shuffle=self.shuffle, seed=self.seed, augmentation=augmentation
            )
        if any(isinstance(node.operation, cmd.batch_norm) for node in all_nodes(nodes)):
            # Batch norm over a single sample may have no variance to normalise by.
            training = dataclasses.replace(training, min_size=2)
        for field, batches in (("data", training), ("validation", validation)):
            with _checking(field):
                if isinstance(batches, Batches):
                    batches.check()
        fields.update(training_batches=training, validation_batches=validation)
        with _checking("data"):
            most = (node := cross_entropy(nodes)) and class_count(node)
            if most and len(self.classes) > most:
                raise ShapeError(f"it has {len(self.classes)} classes, but the model has {most}")

    def _batches_of(
        self, field: str, collator: Collator, classes: Sequence[str]
    ) -> Batches | Stream:
        with _checking(field):
            data = getattr(self, field)
            if isinstance(data, str | os.PathLike):
                data = labelled_pictures(as_path(data), self.graph, list(collator.inputs), classes)
            if isinstance(data, Iterator) and self.epochs > 1:
                raise ParameterError(
                    "an iterator serves only one epoch: give the function that makes it instead"
                )
            batches = batches_of(data, collator, self.batch_size)
        if isinstance(batches, Batches):
            vars(self)[field] = batches.data
        return batches


def _pictures(batches: Batches | Stream) -> list[Pictures]:
    columns = batches.columns.values() if isinstance(batches, Batches) else ()
    return [column for column in columns if isinstance(column, Pictures)]


def _mapping(value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise ParameterError(f"expected a mapping by name, found {brief(value)}")
    return value or {}


@contextlib.contextmanager
def _checking(field: str) -> Iterator[None]:
    """Attributes errors to a field of the recipe, so that a graph file can point at its key."""
    try:
        yield
    except Error as error:
        raise ParameterError(f"{field}: {error}", field) from None

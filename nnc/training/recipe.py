"""The recipe: everything that determines the outcome of a training run."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nnc import cmd
from nnc.commands.framework import parameters
from nnc.commands.framework.parameters import Converter, checked
from nnc.commands.optimizers import Optimizer
from nnc.compiler.autodiff import upstream
from nnc.compiler.global_batch import with_named_batch
from nnc.compiler.passes.dead_code import live_nodes
from nnc.compiler.training import converted_parameters
from nnc.core import shapes
from nnc.core.errors import Error, GraphError, ParameterError, brief
from nnc.graph.graph import Graph
from nnc.graph.subgraphs import extract
from nnc.graph.trainer import Trainer
from nnc.ir.control import all_nodes, inside_bodies
from nnc.ir.initializers import random_stream
from nnc.ir.nodes import Node
from nnc.ir.symbols import Symbol
from nnc.ir.values import Value
from nnc.schedules import Schedule
from nnc.training.batches import Batches
from nnc.training.metrics import Meter

SETTINGS: Mapping[str, Converter] = {
    "epochs": parameters.count,
    "batch_size": parameters.count,
    "shuffle": parameters.flag,
    "clip_norm": parameters.optional(parameters.between(0, math.inf)),
    "seed": parameters.between(0, 2**63 - 1, parameters.integer),
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """A graph, its loss, and how to minimise that. Vary one with `dataclasses.replace`."""

    graph: Graph
    loss: Symbol | str
    optimizer: Optimizer
    data: Mapping[str, Any]
    """An array for each input that the loss needs, with the samples along its first axis."""
    _: dataclasses.KW_ONLY
    epochs: int = 1
    batch_size: int = 32
    validation: float | Mapping[str, Any] | None = None
    """The share of `data` to hold out, or other data."""
    shuffle: bool = True
    schedule: Schedule | None = None
    clip_norm: float | None = None
    freeze: Sequence[str] | str = ()
    """Patterns, such as "layer1.*", for the parameters to leave as they are."""
    seed: int = 0
    unfreeze: Sequence[str] | str = ()
    """Patterns for parameters to train although they are frozen, buffers, masks or soft labels."""

    training_batches: Batches = dataclasses.field(init=False)
    validation_batches: Batches | None = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        fields = vars(self)  # A frozen dataclass allows no assignment to its attributes.
        for field, convert in SETTINGS.items():
            fields[field] = checked(field, fields[field], convert)
        if not isinstance(self.graph, Graph):
            raise GraphError(f"expected a graph, found {brief(self.graph)}")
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
        training, validation = self._batches(nodes)
        fields.update(training_batches=training, validation_batches=validation)
        fields["data"] = training.arrays
        if validation and isinstance(self.validation, Mapping):
            fields["validation"] = validation.arrays

    @property
    def steps(self) -> int:
        """How many steps the whole run takes."""
        return self.epochs * len(self.training_batches)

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
        fixed = frozen | {k for k, v in converted_parameters(function.nodes).items() if v in frozen}
        nodes = [_freeze_batch_norm(node, fixed) for node in live_nodes(function.nodes, [loss])]
        meter = Meter(nodes, loss)
        function = extract(function.with_nodes(nodes).returning(*meter.outputs), frozen)
        graph = Graph.from_function(with_named_batch(function) if data_parallel else function)
        trainer = graph.minimize(
            graph[loss.name],
            self.optimizer,
            wrt=self._trained(graph, graph[loss.name]),
            schedule=self.schedule,
            clip_norm=self.clip_norm,
            seed=self.seed,
            data_parallel=data_parallel,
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

    def _batches(self, nodes: Sequence[Node]) -> tuple[Batches, Batches | None]:
        read = {symbol for node in nodes for symbol in node.inputs}
        inputs = {name: s.spec for name, s in self.graph.inputs.items() if s in read}
        with _checking("loss"):
            if not inputs:
                raise GraphError("it depends on no input, so there is nothing to learn from")
        with _checking("data"):
            training = Batches.of(self.data, inputs, self.batch_size)
        validation = None
        with _checking("validation"):
            if isinstance(self.validation, numbers.Real):
                random = random_stream("split", self.seed)
                training, validation = training.split(float(self.validation), random)
            elif self.validation is not None:
                validation = Batches.of(self.validation, inputs, self.batch_size)
        if any(isinstance(node.operation, cmd.batch_norm) for node in all_nodes(nodes)):
            # Batch norm over a single sample may have no variance to normalise by.
            training = dataclasses.replace(training, min_size=2)
        for field, batches in (("data", training), ("validation", validation)):
            with _checking(field):
                if batches:
                    batches.check()
        return training, validation


def _freeze_batch_norm(node: Node, frozen: set[Value]) -> Node:
    """Puts a batch norm in inference mode if its running statistics are frozen."""
    command = node.operation
    if isinstance(command, cmd.batch_norm) and not frozen.isdisjoint(node.inputs[3:]):
        return node._replace(operation=command.replace(training=False))
    return inside_bodies(node, lambda nodes: [_freeze_batch_norm(each, frozen) for each in nodes])


@contextlib.contextmanager
def _checking(field: str) -> Iterator[None]:
    """Attributes errors to a field of the recipe, so that a graph file can point at its key."""
    try:
        yield
    except Error as error:
        raise ParameterError(f"{field}: {error}", field) from None

"""Transforms a model into a function that takes one step of an optimiser.

The step runs the model in training mode, then its backward pass, then the updates. Each update is
an ordinary node whose results alias the parameter and the optimiser's state.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nnc import cmd
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import between, checked
from nnc.commands.optimizers import Optimizer, clipped, scheduled
from nnc.commands.random import keyed
from nnc.compiler.autodiff import differentiate, upstream
from nnc.compiler.data_parallel import Exchange, Gradients, all_reduced_gradients
from nnc.compiler.passes.dead_code import live_nodes
from nnc.compiler.pipeline import in_mode
from nnc.core.creation import zeros
from nnc.core.dtypes import DType
from nnc.core.errors import GraphError, ParameterError
from nnc.core.shapes import Spec, concrete
from nnc.ir.emitter import Emitter, NameSupply
from nnc.ir.function import Function
from nnc.ir.nodes import Node, view_roots
from nnc.ir.values import Kind, Value
from nnc.ir.variables import Variable
from nnc.ir.views import Slice

STEP = "step"


class StepOperands(NamedTuple):
    """The variables that a training step reads and writes, apart from the model's own."""

    hyperparameters: Value
    """The step number, the learning rate and a factor on the gradients, set before each step."""
    key: Value
    """The seed and the step number, from which random nodes derive their numbers."""
    state: Mapping[str, Value]
    """The step count, the optimiser's slots and the master weights, by name."""
    masters: Mapping[Value, Value]
    """Maps each 16-bit parameter to its float32 master copy."""
    exchange: Exchange | None


def training_step(
    model: Function,
    loss: Value,
    optimizer: Optimizer,
    wrt: Sequence[Value] | None,
    clip_norm: float | None,
    rank: int | None,
) -> tuple[Function, StepOperands]:
    """Builds the step. With a `rank`, it is that rank's part of a data-parallel step."""
    step = _Step(in_mode(model, training=True).nodes, NameSupply(model.values))
    hyperparameters = step.hyperparameters
    statistics = step.track_statistics([loss, *model.outputs.values()])
    trained = _trained(model, step.nodes, loss, wrt, {*statistics, *step.masters})

    function = model.with_nodes(step.nodes)
    if rank is None:
        function, values = differentiate(function, loss, trained, step.names)
        gradients = Gradients(hyperparameters, values, statistics, None)
    else:
        function, gradients = all_reduced_gradients(
            function, loss, trained, statistics, hyperparameters, step.names
        )
    step.nodes = _with_random_key(function.nodes, step.key, first_stream=(rank or 0) << 32)
    return step.finish(function, trained, gradients, optimizer, clip_norm)


def update_step(
    parameters: Sequence[Value],
    optimizer: Optimizer,
    clip_norm: float | None,
    whole: StepOperands | None = None,
) -> tuple[Function, StepOperands]:
    """Builds the updates alone. The inputs are the gradients, under their parameters' names.

    A step for only some of the parameters shares the operands of the `whole` one.
    """
    step = _Step((), NameSupply({value.name for value in parameters}), whole)
    inputs = {value.name: Value(value.name, value.spec, Kind.INPUT) for value in parameters}
    gradients = Gradients(step.hyperparameters, list(inputs.values()), {}, None)
    function = Function(inputs, parameters, (), {}, {}, {}, {})
    return step.finish(function, parameters, gradients, optimizer, clip_norm)


def converted_parameters(nodes: Sequence[Node]) -> dict[Value, Value]:
    """Maps each value that is a float parameter in another dtype to that parameter."""
    conversions = (node for node in nodes if isinstance(node.operation, cmd.datatype_conversion))
    pairs = ((node.results[0], node.operands[0]) for node in conversions)
    return {new: old for new, old in pairs if old.kind is Kind.PARAMETER and old.dtype.is_float}


class _Step(Emitter):
    def __init__(
        self, nodes: Sequence[Node], names: NameSupply, shared: StepOperands | None = None
    ) -> None:
        super().__init__(nodes, names)
        self.hyperparameters = (
            shared.hyperparameters if shared else self.capture("controls", zeros(3, DType.FLOAT64))
        )
        self.key = shared.key if shared else self.capture("key", zeros(2, DType.INT64))
        self.state: dict[str, Value] = dict(shared.state) if shared else {}
        self.masters: dict[Value, Value] = {}
        self.new: dict[Value, Value] = {}
        """Maps each updated variable to the value that it has after the step."""

    def finish(
        self,
        function: Function,
        trained: Sequence[Value],
        gradients: Gradients,
        optimizer: Optimizer,
        clip_norm: float | None,
    ) -> tuple[Function, StepOperands]:
        """Appends the updates, and returns `function` with all the nodes."""
        count = self.apply(Slice(1), self.key)
        controls = self.clip(gradients, optimizer, clip_norm)
        for parameter, gradient in zip(trained, gradients.values, strict=True):
            weights, names = self.master(parameter), optimizer.state_slots
            targets = weights, *(self.slot(f"{parameter.name}/{n}", weights.spec) for n in names)
            self.update(scheduled(optimizer), (controls, gradient, *targets), targets)
        for statistic, value in gradients.statistics.items():
            self.update(cmd.data_transfer(), (value,), (statistic,))
        for parameter, master in self.masters.items():
            self.update(cmd.datatype_conversion(parameter.dtype), (self.new[master],), (parameter,))
        # The count is an update like the others, so that it cannot disagree with them.
        self.update(cmd.data_transfer(), (count,), (self.slot(STEP, Spec((), DType.INT64)),))

        def marked(value: Value) -> Value:
            if value.kind is Kind.PARAMETER and value in self.new:
                return Value(value.name, value.spec, Kind.UPDATED, value.variable, value.origin)
            return value

        aliases = {new: old for old, new in self.new.items()}
        function = dataclasses.replace(function, nodes=self.nodes, aliases=aliases).clone(marked)
        return function, StepOperands(
            self.hyperparameters, self.key, self.state, self.masters, gradients.exchange
        )

    def slot(self, name: str, spec: Spec) -> Value:
        if name not in self.state:
            variable = Variable(zeros(concrete(spec.shape), spec.dtype))
            self.state[name] = Value(name, spec, Kind.UPDATED, variable)
        return self.state[name]

    def master(self, parameter: Value) -> Value:
        """The weights to update. In 16 bits, most small steps would be rounded away."""
        if parameter.dtype.itemsize > 2:
            return parameter
        if parameter not in self.masters:
            spec = Spec(parameter.shape, DType.FLOAT32)
            self.masters[parameter] = self.slot(f"{parameter.name}/master", spec)
        return self.masters[parameter]

    def update(self, command: Forward, inputs: Sequence[Value], targets: Sequence[Value]) -> None:
        self.new |= {old: Value(old.name, old.spec, Kind.UPDATED) for old in targets}
        self.nodes.append(Node(command, tuple(inputs), tuple(self.new[old] for old in targets)))

    def track_statistics(self, results: list[Value]) -> dict[Value, Value]:
        """Makes batch norms output their running statistics, and maps each to its final value."""
        live = {value for node in live_nodes(self.nodes, results) for value in node.results}
        roots, stored = view_roots(self.nodes), converted_parameters(self.nodes)
        latest: dict[Value, Value] = {}
        nodes, self.nodes = self.nodes, []
        for node in nodes:
            norm, inputs, outputs = node
            if not (isinstance(norm, cmd.batch_norm) and norm.training and outputs[0] in live):
                self.nodes.append(node)
                continue
            old, new, conversions = list(inputs[3:]), list(outputs[1:]), []
            for slot, statistic in enumerate(inputs[3:]):
                if (root := roots.get(statistic)) and root.kind is Kind.PARAMETER:
                    raise GraphError(
                        f"{node.title}: running statistics must be whole "
                        f"parameters to be updated, found a view of {root.name!r}"
                    )
                if statistic and (statistic.kind is Kind.PARAMETER or statistic in stored):
                    master, named = self.master(stored.get(statistic, statistic)), new[slot]
                    if (master.dtype is DType.FLOAT64) != (statistic.dtype is DType.FLOAT64):
                        raise GraphError(
                            f"{node.title}: running statistics cannot be updated through a "
                            f"conversion from or to float64, as {stored[statistic].name!r} has"
                        )
                    # A norm that is used twice updates its statistics twice.
                    old[slot] = latest.get(master, master)
                    result = named if master is statistic else None
                    latest[master] = new[slot] = result = result or self.value("new", master.spec)
                    if named and named is not result:
                        narrow = cmd.datatype_conversion(named.dtype)
                        conversions.append(Node(narrow, (result,), (named,)))
            self.nodes += [Node(norm, (*inputs[:3], *old), (outputs[0], *new)), *conversions]
        return latest

    def clip(self, gradients: Gradients, optimizer: Optimizer, clip_norm: float | None) -> Value:
        """Returns the hyperparameters, with a factor that limits the gradients' joint norm."""
        if clip_norm is None:
            return gradients.hyperparameters
        if not checked("clip_norm", clip_norm, between(0, float("inf"))):
            raise ParameterError("clip_norm must be above 0, or None", "clip_norm")
        # The limit applies to the gradients after the optimiser has scaled them.
        scale = abs(optimizer.params["scale"])
        limit = min(clip_norm / scale if scale else clip_norm, sys.float_info.max)
        limited = self.value("controls", gradients.hyperparameters.spec)
        inputs = (gradients.hyperparameters, *gradients.values)
        self.nodes.append(Node(clipped(limit), inputs, (limited,)))
        return limited


def _trained(
    model: Function,
    nodes: Sequence[Node],
    loss: Value,
    wrt: Sequence[Value] | None,
    statistics: set[Value],
) -> list[Value]:
    for value in wrt or ():
        if value.kind is not Kind.PARAMETER:
            raise GraphError(
                f"wrt: {value.name!r} is no parameter, but of kind {value.kind.value!r}"
            )
    chosen = {value for value in model.variables if value.trainable} if wrt is None else set(wrt)
    chosen &= upstream(nodes, loss, auxiliary=wrt is not None) - statistics
    # The model's order is kept, since the order of a sum affects its last bits.
    trained = [value for value in model.variables if value in chosen and value.dtype.is_float]
    if not trained:
        raise GraphError(
            f"there is nothing to train: no chosen parameter has a gradient of {loss.name!r}"
        )
    return trained


def _with_random_key(nodes: Sequence[Node], key: Value, first_stream: int) -> list[Node]:
    """Gives each random node a stream of its own under `key`, so that a step can be repeated."""
    return [
        Node(keyed(command, stream), (key, *inputs), outputs)
        if isinstance(command, Forward) and command.is_random
        else Node(command, inputs, outputs)
        for stream, (command, inputs, outputs) in enumerate(nodes, first_stream)
    ]

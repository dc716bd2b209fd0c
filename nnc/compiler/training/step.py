"""Transforms a model into a function that takes one step of an optimiser.

The step runs the model in training mode, then its backward pass, then the nodes of `updates`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nnc import cmd
from nnc.commands.optimizers import Optimizer
from nnc.compiler.gradients.autodiff import differentiate, upstream
from nnc.compiler.passes.dead_code import live_nodes
from nnc.compiler.pipeline import in_mode
from nnc.compiler.training.control_flow import Latest, with_random_key, with_statistics
from nnc.compiler.training.data_parallel import Gradients, all_reduced_gradients
from nnc.compiler.training.mixed_precision import with_rounded_products
from nnc.compiler.training.parameter_groups import Optimizers, assigned
from nnc.compiler.training.updates import StepOperands, UpdateRule, Updates
from nnc.core.dtypes import DType
from nnc.core.errors import GraphError
from nnc.ir.control import ControlFlow, OpenBody, all_nodes, inside_bodies
from nnc.ir.emitter import NameSupply
from nnc.ir.function import Function
from nnc.ir.nodes import Node, view_roots
from nnc.ir.values import Kind, Value


class Choice(NamedTuple):
    """Which parameters a step trains, and by which optimisers."""

    optimizers: Optimizers
    wrt: Sequence[Value] | None
    frozen: Collection[Value]


def training_step(
    model: Function,
    loss: Value,
    choice: Choice,
    rule: UpdateRule,
    product_dtype: DType | None,
    rank: int | None,
) -> tuple[Function, StepOperands]:
    """Builds the step. With a `rank`, it is that rank's part of a data-parallel step."""
    parameters = [value for value in model.variables if value.kind is Kind.PARAMETER]
    optimizers = assigned(choice.optimizers, parameters) | dict.fromkeys(choice.frozen)
    model = with_frozen_statistics(model, _frozen_statistics(model, optimizers))
    step = Updates(in_mode(model, training=True).nodes, NameSupply(model.values))
    hyperparameters = step.run.hyperparameters
    statistics = _track_statistics(step, [loss, *model.outputs.values()], {}, {})
    unchosen = [parameter for parameter in parameters if not optimizers.get(parameter)]
    trained = _trained(model, step.nodes, loss, choice.wrt, {*statistics, *step.masters, *unchosen})

    function = model.with_nodes(step.nodes)
    if rank is None:
        function, values = differentiate(function, loss, trained, step.names)
        by_parameter = dict(zip(trained, values, strict=True))
        gradients = Gradients(hyperparameters, by_parameter, statistics, None)
    else:
        function, gradients = all_reduced_gradients(
            function, loss, trained, statistics, hyperparameters, step.names
        )
    step.nodes = with_random_key(function.nodes, step.run.key, (rank or 0) << 32, step.names)
    if product_dtype:
        step.nodes = with_rounded_products(step.nodes, step.names, product_dtype)
    chosen = {parameter: each for parameter in trained if (each := optimizers[parameter])}
    return step.finish(function, chosen, gradients, rule)


def update_step(
    optimizers: Mapping[Value, Optimizer],
    rule: UpdateRule,
    given: Collection[str],
    whole: StepOperands | None = None,
) -> tuple[Function, StepOperands]:
    """Builds the updates alone. The inputs are the `given` gradients, by their parameters' names.

    A step for only some of the parameters shares the operands of the `whole` one.
    """
    step = Updates((), NameSupply({value.name for value in optimizers}), whole)
    values = {v: Value(v.name, v.spec, Kind.INPUT) for v in optimizers if v.name in given}
    gradients = Gradients(step.run.hyperparameters, values, {}, None)
    function = Function({v.name: v for v in values.values()}, list(optimizers), (), {}, {}, {}, {})
    return step.finish(function, optimizers, gradients, rule)


def with_frozen_statistics(function: Function, frozen: Collection[Value]) -> Function:
    """Puts each batch norm whose running statistics are `frozen` in inference mode."""
    stored: dict[Value, Value] = {}

    def changed(nodes: Sequence[Node]) -> list[Node]:
        stored.update(converted_parameters(nodes))
        return [
            node._replace(operation=node.operation.replace(training=False))
            if isinstance(node.operation, cmd.batch_norm)
            and any(value and stored.get(value, value) in frozen for value in node.inputs[3:])
            else inside_bodies(node, changed)
            for node in nodes
        ]

    return function.with_nodes(changed(function.nodes))


def converted_parameters(nodes: Sequence[Node]) -> dict[Value, Value]:
    """Maps each value that is a float parameter in another dtype to that parameter."""
    conversions = (node for node in nodes if isinstance(node.operation, cmd.datatype_conversion))
    pairs = ((node.results[0], node.operands[0]) for node in conversions)
    return {new: old for new, old in pairs if old.kind is Kind.PARAMETER and old.dtype.is_float}


def _frozen_statistics(model: Function, optimizers: Mapping[Value, Optimizer | None]) -> set[Value]:
    """The running statistics that are frozen, or that no pattern matches.

    The latter still follow the data if their norm's scale or bias has an optimiser, as patterns
    such as "*.weight" and "*.bias" are meant to train whole layers.
    """
    nodes = list(all_nodes(model.nodes))
    stored, frozen = converted_parameters(nodes), set()
    for node in nodes:
        if isinstance(node.operation, cmd.batch_norm):
            operands = [value and stored.get(value, value) for value in node.inputs]
            is_trained = any(value and optimizers.get(value) for value in operands[1:3])
            for value in operands[3:]:
                if value and value.kind is Kind.PARAMETER and not optimizers.get(value, is_trained):
                    frozen.add(value)
    return frozen


def _track_statistics(
    step: Updates, results: Sequence[Value], latest: Latest, converted: Mapping[Value, Value]
) -> Latest:
    """Makes batch norms output their running statistics, and maps each to its final value.

    For a body, `latest` and the `converted` parameters are those of the nodes before it.
    """
    live = {value for node in live_nodes(step.nodes, results) for value in node.results}
    roots, stored = view_roots(step.nodes), {**converted, **converted_parameters(step.nodes)}

    def track(body: OpenBody, before: Latest) -> OpenBody:
        outer, step.nodes = step.nodes, list(body.nodes)
        _track_statistics(step, body.results, before, stored)
        inner, step.nodes = step.nodes, outer
        return body._replace(nodes=inner)

    nodes, step.nodes = step.nodes, []
    for node in nodes:
        norm, inputs, outputs = node
        if isinstance(norm, ControlFlow) and outputs[0] in live:
            node = with_statistics(node, latest, track, step.names)
        if not (isinstance(norm, cmd.batch_norm) and norm.training and outputs[0] in live):
            step.nodes.append(node)
            continue
        old, new, conversions = list(inputs[3:]), list(outputs[1:]), []
        for slot, statistic in enumerate(inputs[3:]):
            if (root := roots.get(statistic)) and root.kind is Kind.PARAMETER:
                raise GraphError(
                    f"{node.title}: running statistics must be whole "
                    f"parameters to be updated, found a view of {root.name!r}"
                )
            if statistic and (statistic.kind is Kind.PARAMETER or statistic in stored):
                master, named = step.master(stored.get(statistic, statistic)), new[slot]
                if (master.dtype is DType.FLOAT64) != (statistic.dtype is DType.FLOAT64):
                    raise GraphError(
                        f"{node.title}: running statistics cannot be updated through a "
                        f"conversion from or to float64, as {stored[statistic].name!r} has"
                    )
                # A norm that is used twice updates its statistics twice.
                old[slot] = latest.get(master, master)
                result = named if master is statistic else None
                latest[master] = new[slot] = result = result or step.value("new", master.spec)
                if named and named is not result:
                    narrow = cmd.datatype_conversion(named.dtype)
                    conversions.append(Node(narrow, (result,), (named,)))
        step.nodes += [Node(norm, (*inputs[:3], *old), (outputs[0], *new)), *conversions]
    return latest


def _trained(
    model: Function,
    nodes: Sequence[Node],
    loss: Value,
    wrt: Sequence[Value] | None,
    excluded: set[Value],
) -> list[Value]:
    for value in wrt or ():
        if value.kind is not Kind.PARAMETER:
            raise GraphError(
                f"wrt: {value.name!r} is no parameter, but of kind {value.kind.value!r}"
            )
    chosen = {value for value in model.variables if value.trainable} if wrt is None else set(wrt)
    chosen &= upstream(nodes, loss, auxiliary=wrt is not None) - excluded
    # The model's order is kept, since the order of a sum affects its last bits.
    trained = [value for value in model.variables if value in chosen and value.dtype.is_float]
    if not trained:
        raise GraphError(
            f"there is nothing to train: no chosen parameter has a gradient of {loss.name!r}"
        )
    return trained

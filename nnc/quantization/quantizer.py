"""`nnc.quantize`: checks its arguments, and takes a graph through the steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from nnc.commands.framework.parameters import checked, count, one_of, optional
from nnc.compiler.passes.bodies import has_bodies, transform_bodies
from nnc.compiler.training.lora import adapters_of
from nnc.compiler.training.parameter_groups import matching, with_aliases
from nnc.core import shapes
from nnc.core.errors import GraphError, ParameterError, brief, error_context
from nnc.graph.graph import Graph
from nnc.ir.function import Function
from nnc.ir.values import Kind, Value
from nnc.quantization import activations as rounded
from nnc.quantization.calibration import find_ranges
from nnc.quantization.folding import fold_into_weights
from nnc.quantization.storage import Format, replace_weights
from nnc.quantization.weights import Weight, find_weights

WEIGHT_FORMATS = ("float16", "bfloat16", "int8", "int4")
ACTIVATION_FORMATS = ("bfloat16", "int8")
Feeds: TypeAlias = Iterable[Mapping[str, Any]]
Chooser: TypeAlias = Callable[[Function], list[Weight]]


def quantize(
    graph: Graph,
    weights: Literal["float16", "bfloat16", "int8", "int4"] = "int8",
    activations: Literal["bfloat16", "int8"] | None = None,
    group: int | None = None,
    exclude: Sequence[str] | str = (),
    calibration: Feeds | None = None,
    *,
    progress: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> Graph:
    """A new graph whose products, convolutions and embeddings have smaller weights.

    `group` is the number of weights that share a scale. `exclude` holds patterns, such as
    "head.*", for the weights to leave as they are. With `activations`, products also round their
    other operand: to int8 by ranges that each run finds, or that the feeds in `calibration` fix.
    `progress` wraps the list of weights as they are worked through, as `tqdm.tqdm` does.
    """
    with error_context("quantize"):
        if not isinstance(graph, Graph):
            raise GraphError(f"expected a graph, found {brief(graph)}")
        form = Format(
            checked("weights", weights, one_of(*WEIGHT_FORMATS)),
            checked("group", group, optional(count)),
            calibration is not None,
        )
        checked("activations", activations, optional(one_of(*ACTIVATION_FORMATS)))
        if calibration is not None:
            _check_calibration(calibration, activations)
        original = graph.function()
        if original.updates:
            raise GraphError("a trainer cannot be quantised: quantise the graph that it trains")
        choose = _chooser(original, exclude)

        function = original
        if activations == "int8":
            function = fold_into_weights(function, choose(function))
        if calibration is not None:
            sites = rounded.with_joins(function, rounded.product_sites(function, choose(function)))
            values = {value: None for operands in sites.values() for value in operands}
            ranges = find_ranges(function, values, calibration)
            function = rounded.quantize_statically(function, sites, ranges)
        function = replace_weights(function, progress(choose(function)), form)
        if activations:
            function = _rounded_in_each_run(function, activations, choose)
        return Graph.from_function(_detached(function, original))


def _check_calibration(calibration: object, activations: str | None) -> None:
    if activations != "int8":
        raise ParameterError("calibration goes only with activations='int8'", "calibration")
    if isinstance(calibration, Mapping | str) or not isinstance(calibration, Iterable):
        raise ParameterError(
            "calibration must be an iterable of feeds, such as [{'x': x}], "
            f"found {type(calibration).__name__}",
            "calibration",
        )


def _chooser(function: Function, exclude: object) -> Chooser:
    """Returns a function that lists the weights which no pattern excludes.

    LoRA's adapters are small, and must stay as they are to be trained, saved or merged.
    """
    names = with_aliases(function.variables)
    names |= {w.value: (w.value.name, *w.aliases) for w in find_weights(function)}
    patterns = exclude if isinstance(exclude, set | frozenset) else shapes.listed(exclude)
    excluded = {value.name for pattern in patterns for value in matching(pattern, names)}
    excluded |= {value.name for adapter in adapters_of(function).values() for value in adapter}
    return lambda each: [w for w in find_weights(each) if w.value.name not in excluded]


def _rounded_in_each_run(function: Function, activations: str, choose: Chooser) -> Function:
    """Rounds the operands that calibration has not. It cannot see into branches and loops."""
    if has_bodies(function):
        # Making every value an output keeps the nodes that no output needs.
        whole = dataclasses.replace(function, outputs=function.values)
        whole = transform_bodies(
            whole, lambda body: _rounded_in_each_run(body, activations, choose)
        )
        function = function.with_nodes(whole.nodes)
    sites = rounded.product_sites(function, weights := choose(function))
    if activations == "int8":
        return rounded.quantize_dynamically(function, sites, weights)
    return rounded.round_to_bfloat16(function, sites)


def _detached(function: Function, original: Function) -> Function:
    """Drops the variables that are no longer read, and copies those that `original` has too."""
    shared = {value.variable for value in original.variables}
    was_read, is_read = (
        {value.variable for node in each.nodes for value in node.operands}
        | {value.variable for value in each.results}
        for each in (original, function)
    )

    def copy(value: Value) -> Value:
        variable = value.variable
        if variable in shared and variable and value.kind is not Kind.BOUND:
            variable = type(variable)(
                variable.tensor.copy("cpu").read_only(), value.trainable, variable.aliases
            )
        # A checkpoint of the imported model does not fit this graph, so the origins go.
        return Value(value.name, value.spec, value.kind, variable)

    unread = was_read - is_read
    variables = [value for value in function.variables if value.variable not in unread]
    return dataclasses.replace(function, variables=variables).clone(copy)

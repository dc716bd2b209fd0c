"""Compares a quantised graph with its original: size, speed, error and the lossiest layers."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnc import cmd
from nnc.compiler.passes.constant_folding import constant_values
from nnc.compiler.passes.dead_code import live_nodes
from nnc.core.dtypes import Array, DType
from nnc.graph.graph import Graph
from nnc.inspection import text
from nnc.ir.emitter import Emitter, NameSupply
from nnc.ir.nodes import Node, producers_of
from nnc.ir.values import Value
from nnc.quantization.folding import fold_into_weights
from nnc.quantization.weights import find_weights

Feed = Mapping[str, Any]
_LAYERS_SHOWN = 5
_TIMING_SECONDS, _LEAST_RUNS = 1, 3


def compare(original: Graph, small: Graph, feeds: Sequence[Feed]) -> str:
    """Returns tables for a terminal. Without feeds, they have only the sizes."""
    before, after = map(stored_bytes, (original, small))
    rows = [
        ["", "original", "quantised", "ratio"],
        ["size", text.quantity(before, "B"), text.quantity(after, "B"), _ratio(after, before)],
    ]
    tables = []
    if feeds:
        seconds, errors = _run_both(original, small, feeds)
        rows.append(
            ["time", *(f"{1000 * each:.3g} ms" for each in seconds), _ratio(*seconds[::-1])]
        )
        tables.append([["output", "error"], *([name, f"{e:.2%}"] for name, e in errors.items())])
        layers = sorted(layer_errors(original, small, feeds).items(), key=lambda pair: -pair[1])
        worst = [[name, f"{error:.2%}"] for name, error in layers[:_LAYERS_SHOWN]]
        tables += [[["layers that lose most", "error"], *worst]] if worst else []
    right = ("original", "quantised", "ratio", "error")
    return "\n\n".join(text.table(each, right) for each in (rows, *tables))


def stored_bytes(graph: Graph) -> int:
    specs = (graph[name].spec for name in (*graph.parameters, *graph.constants))
    return sum(int(spec.size) * spec.dtype.itemsize for spec in specs)


def layer_errors(original: Graph, small: Graph, feeds: Sequence[Feed]) -> dict[str, float]:
    """Returns the relative error that each weight's own layers add, by the weight's name.

    Beside each layer of `small` runs a twin with the original weight and the same input, unrounded.
    So a layer is not blamed for the error that reaches it.
    """
    ours, theirs = small.function(), original.function()
    # The product before a batch norm is gone if that was folded, and then so must its twin's be.
    gone = [w for w in find_weights(theirs) if w.main_use.node.results[0].name not in ours.values]
    theirs = fold_into_weights(theirs, gone)
    fixed, outer, names = (
        constant_values(theirs),
        producers_of(theirs.nodes),
        NameSupply(ours.values),
    )
    derivations = [node for node in theirs.nodes if not fixed.isdisjoint(node.results)]
    copies = {v: Value(names.fresh("original"), v.spec, v.kind, v.variable) for v in fixed}
    emitter = Emitter([*(node.renamed(copies) for node in derivations), *ours.nodes], names)
    norms: list[tuple[str, Value, Value]] = []
    for weight in find_weights(theirs):
        for node in (use.node for use in weight.uses if use.node.results[0] in outer):
            y = ours.values.get(node.results[0].name)
            operands = {x: copies.get(x) or ours.values.get(x.name) for x in node.operands}
            if y and all(operands.values()):
                exact = emitter.value("exact", y.spec)
                inputs = tuple(x and operands[x] for x in node.inputs)
                emitter.nodes.append(Node(node.operation, inputs, (exact,)))
                error = emitter.apply(cmd.sub(), y, exact)
                # An exporter numbers the weights that it transposes, but their aliases say more.
                name = (weight.value.name, *weight.aliases)[-1 if "::" in weight.value.name else 0]
                norms.append((name, _norm(emitter, error), _norm(emitter, exact)))
    if not norms:
        return {}
    outputs = [value for _, *pair in norms for value in pair]
    both = dataclasses.replace(
        ours.returning(*outputs),
        nodes=live_nodes(emitter.nodes, outputs),
        variables=[*ours.variables, *(value for value in copies.values() if value.variable)],
    )
    plan = Graph.from_function(both).compile()
    squares = {name: np.zeros(2) for name, _, _ in norms}
    for feed in feeds:
        found = plan.run(feed)
        for name, *pair in norms:
            squares[name] += [float(found[value.name].item()) ** 2 for value in pair]
    return {name: _relative(*sums) for name, sums in squares.items() if sums[0]}


def _norm(emitter: Emitter, x: Value) -> Value:
    wide = emitter.apply(cmd.datatype_conversion(DType.FLOAT32), x)
    return emitter.apply(cmd.reduce_norm2(), wide)


def _run_both(
    original: Graph, small: Graph, feeds: Sequence[Feed]
) -> tuple[list[float], dict[str, float]]:
    """Returns each graph's median time on the first feed, and each output's relative error."""
    plans = original.compile(), small.compile()
    squares = {name: np.zeros(2) for name in original.outputs}
    for feed in feeds:
        expected, found = (plan.run(feed) for plan in plans)
        for name, sums in squares.items():
            sums += _squares(expected[name].numpy(), found[name].numpy())
    times: tuple[list[float], ...] = ([], [])
    end = time.perf_counter() + _TIMING_SECONDS
    while len(times[0]) < _LEAST_RUNS or (time.perf_counter() < end and len(times[0]) < 100):
        for plan, own in zip(plans, times, strict=True):
            start = time.perf_counter()
            plan.run(feeds[0])
            own.append(time.perf_counter() - start)
    errors = {name: _relative(*sums) for name, sums in squares.items()}
    return list(map(statistics.median, times)), errors


def _squares(expected: Array, found: Array) -> tuple[float, float]:
    """Returns the sums of squares of the error and of the values. Equal infinities agree."""
    if expected.shape != found.shape:  # a size may depend on the data
        return np.inf, 0
    expected, found = expected.astype(np.float64), found.astype(np.float64)
    differs = (expected != found) & ~(np.isnan(expected) & np.isnan(found))
    errors, finite = found[differs] - expected[differs], expected[np.isfinite(expected)]
    return float(errors @ errors), float(finite @ finite)


def _relative(error: float, whole: float) -> float:
    return float(np.sqrt(error / whole)) if whole else np.inf if error else 0


def _ratio(part: float, whole: float) -> str:
    return f"{part / whole:.2f}" if whole else ""

"""Folds batch norms into stored weights, so that an integer product ends a layer."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from nnc import cmd
from nnc.compiler.passes.batch_norm_folding import fold_batch_norm
from nnc.compiler.passes.dead_code import live_nodes
from nnc.ir.function import Function
from nnc.ir.interpreter import evaluate_stored
from nnc.ir.nodes import producers_of
from nnc.ir.values import Kind, Value
from nnc.ir.variables import Variable
from nnc.quantization.weights import Weight, unused_name


def fold_into_weights(function: Function, weights: Iterable[Weight]) -> Function:
    """Folds the norms that follow the products of these weights, if nothing else reads those.

    A new weight keeps the name of the old one, and a new bias takes that of the norm's.
    """
    originals = {
        weight.uses[0].node.results[0]: weight.value
        for weight in weights
        if len(weight.uses) == 1 and weight.decoder is None
    }
    norms = [node for node in function.nodes if isinstance(node.operation, cmd.batch_norm)]
    # The compiler's pass leaves a product alone if its result is an output too.
    spared = {x.name: x for node in norms if (x := node.operands[0]) not in originals}
    nodes = fold_batch_norm(
        dataclasses.replace(function, outputs={**spared, **function.outputs})
    ).nodes
    producers, models = producers_of(nodes), dict[Value, Value]()
    for norm in norms:
        if not isinstance((product := producers[norm.results[0]]).operation, cmd.batch_norm):
            _, w, bias = product.operands
            models |= {w: originals[norm.operands[0]], bias: norm.inputs[2] or bias}
    if not models:
        return function
    tensors = evaluate_stored(live_nodes(nodes, models))

    # What nothing read before stays, since a user may still ask for it by name.
    was_read = {value for node in function.nodes for value in node.operands}
    ends = [v for v in function.values.values() if v not in was_read] + function.results
    nodes = live_nodes([node for node in nodes if models.keys().isdisjoint(node.results)], ends)
    kept = {*ends, *(value for node in nodes for value in (*node.operands, *node.results))}
    taken, stored = {value.name for value in kept}, {}
    for value, model in models.items():
        taken.add(name := unused_name(model.name, taken))
        aliases = model.variable.aliases if model.variable else ()
        variable = Variable(tensors[value].read_only(), model.trainable, aliases)
        stored[value] = Value(name, value.spec, Kind.PARAMETER, variable)
    return dataclasses.replace(
        function,
        variables=[*(value for value in function.variables if value in kept), *stored.values()],
        nodes=[node.renamed(stored) for node in nodes],
    )

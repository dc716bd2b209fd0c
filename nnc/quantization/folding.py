"""Folds batch norms into stored weights, so that an integer product ends a layer."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from nnc import cmd
from nnc.compiler.passes.batch_norm_folding import fold_batch_norm
from nnc.compiler.passes.constant_folding import constant_values
from nnc.compiler.passes.dead_code import eliminate_dead_code, live_nodes
from nnc.core.tensor import Tensor
from nnc.ir.function import Function
from nnc.ir.interpreter import evaluate
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value, variable_of
from nnc.ir.variables import Variable
from nnc.quantization.weights import Weight, producers_of


def fold_into_weights(function: Function, weights: Iterable[Weight]) -> Function:
    """Folds the norms that follow the products of these weights, if nothing else reads those.

    A new weight keeps the name of the old one. Its bias keeps that of the norm's.
    """
    names = {
        use.node.results[0]: weight.value
        for weight in weights
        for use in weight.uses
        if len(weight.uses) == 1 and weight.decoder is None
    }
    norms = [node for node in function.nodes if isinstance(node.operation, cmd.batch_norm)]
    # The compiler's pass leaves a product alone if its result is an output too.
    spared = {
        node.operands[0].name: node.operands[0] for node in norms if node.inputs[0] not in names
    }
    folded = fold_batch_norm(dataclasses.replace(function, outputs={**spared, **function.outputs}))
    folded = dataclasses.replace(folded, outputs=function.outputs)
    producers, fixed = producers_of(folded.nodes), constant_values(folded)
    stored: dict[Value, Value] = {}
    models: dict[Value, Value] = {}
    for norm in norms:
        product = producers[norm.results[0]]
        if not isinstance(product.operation, cmd.batch_norm):
            originals = names[norm.operands[0]], norm.inputs[2] or norm.operands[-1]
            models.update(zip(product.operands[1:], originals, strict=True))
    nodes = [node for node in folded.nodes if not fixed.isdisjoint(node.results)]
    tensors = _evaluated(live_nodes(nodes, models))
    rest = folded.with_nodes(
        node for node in folded.nodes if models.keys().isdisjoint(node.results)
    )
    rest = eliminate_dead_code(rest)
    taken = {value.name for node in rest.nodes for value in (*node.operands, *node.results)}
    for value, model in models.items():
        name = model.name
        while name in taken:
            name += "'"
        taken.add(name)
        variable = Variable(
            tensors[value].read_only(),
            model.trainable,
            model.variable.aliases if model.variable else (),
        )
        stored[value] = Value(name, value.spec, Kind.PARAMETER, variable)
    read = {value for node in rest.nodes for value in node.operands} | set(rest.results)
    variables = [*(value for value in rest.variables if value in read), *stored.values()]
    return dataclasses.replace(
        rest, variables=variables, nodes=[node.renamed(stored) for node in rest.nodes]
    )


def _evaluated(nodes: Iterable[Node]) -> dict[Value, Tensor]:
    tensors: dict[Value, Tensor] = {}
    for node in nodes:
        inputs = [
            x and (tensors[x] if x in tensors else variable_of(x).tensor) for x in node.inputs
        ]
        results = evaluate(node, inputs)
        tensors.update(
            {y: t for y, t in zip(node.outputs, results, strict=False) if y and t is not None}
        )
    return tensors

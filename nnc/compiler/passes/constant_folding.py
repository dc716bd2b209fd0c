"""Constant folding: takes the nodes that depend on weights alone out of the runs."""

from __future__ import annotations

from nnc.commands.quantization import dequantize
from nnc.compiler.passes.dead_code import eliminate_dead_code
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value


def fold_constants(function: Function) -> tuple[Function, list[Node]]:
    """Returns what remains for each run, and the nodes to evaluate beforehand.

    A view of a constant is in both, since it costs a run nothing and saves a copy.
    """
    constant = constant_values(function)
    folded = [node for node in function.nodes if not constant.isdisjoint(node.outputs)]
    rest = (n for n in function.nodes if n.operation.is_view or constant.isdisjoint(n.outputs))
    return eliminate_dead_code(function.with_nodes(rest)), folded


def constant_values(function: Function, decoded: bool = False) -> set[Value]:
    """The values that follow from parameters and constants alone, whatever the inputs' sizes.

    Without `decoded`, dequantised weights are left out, so that no pass keeps them as floats.
    """
    constant: set[Value] = set()
    for node in function.nodes:
        operands = node.operands
        constant.update(v for v in operands if v.kind in (Kind.PARAMETER, Kind.CONSTANT))
        is_fixed = operands and constant.issuperset(operands) and node.is_pure and _is_static(node)
        if is_fixed and (decoded or not decodes_weight(node)):
            constant.update(node.results)
    return constant


def decodes_weight(node: Node) -> bool:
    """Whether a node dequantises more than a vector. A bias costs little as floats."""
    is_decoder = isinstance(node.operation, dequantize)
    return is_decoder and sum(size != 1 for size in node.results[0].shape) > 1


def _is_static(node: Node) -> bool:
    sizes = (size for value in node.results for size in value.shape)
    return not node.operation.names_sizes and all(isinstance(size, int) for size in sizes)

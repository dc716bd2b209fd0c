"""Has products round the operand that is not their weight."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from nnc import cmd
from nnc.commands.elementwise import Elementwise
from nnc.compiler.passes.constant_folding import constant_values
from nnc.core.creation import tensor
from nnc.core.dtypes import DType
from nnc.ir.emitter import Emitter, NameSupply
from nnc.ir.function import Function
from nnc.ir.nodes import Node, producers_of
from nnc.ir.values import Kind, Value
from nnc.ir.variables import Variable
from nnc.quantization.storage import DEFAULT_GROUP
from nnc.quantization.weights import Weight, summed_axis

# Between two quantised layers, these commands read 8 bits too.
_JOINS = (cmd.add, cmd.concat, cmd.average_pool, cmd.max_pool, cmd.reduce_mean)
# For each node, by its first result, the inputs that it is to read rounded.
Sites = Mapping[Value, Collection[Value]]


def product_sites(function: Function, weights: Iterable[Weight]) -> dict[Value, list[Value]]:
    """Returns the other operand of each product of these weights, unless it is rounded already."""
    producers, fixed = producers_of(function.nodes), constant_values(function)
    sites = {}
    for use in (use for weight in weights for use in weight.uses if not use.is_lookup):
        if use.node.results[0] not in producers:  # it lies in a body
            continue
        x = source = use.node.operands[1 - use.slot]
        while (node := producers.get(source)) and node.operation.is_view:
            source = node.operands[0]
        if x not in fixed and not (node and isinstance(node.operation, cmd.dequantize)):
            sites[use.node.results[0]] = [x]
    return sites


def with_joins(function: Function, products: Sites) -> dict[Value, Collection[Value]]:
    """Adds the residual sums, concatenations and pools that lie wholly between such products."""
    fixed, sites = constant_values(function), dict(products)

    def varying(node: Node) -> list[Value]:
        return [value for value in node.operands if value not in fixed]

    def passes(node: Node) -> bool:
        """Views, biases and activations pass a product's result on to whatever rounds it."""
        is_pointwise = node.operation.is_view or isinstance(
            node.operation, Elementwise | cmd.dropout
        )
        return is_pointwise and len(varying(node)) == 1

    def joins(node: Node) -> bool:
        return isinstance(node.operation, _JOINS) and not passes(node)

    after: set[Value] = set(products)
    for node in function.nodes:
        if (passes(node) or joins(node)) and after.issuperset(varying(node)):
            after.add(node.results[0])
    exact: set[Value] = set(function.results)
    for node in reversed(function.nodes):
        if not node.results:
            continue
        y = node.results[0]
        if y in products:
            exact.update(value for value in node.operands if value not in products[y])
        elif y not in after or not exact.isdisjoint(node.results):
            exact.update(node.operands)
        elif joins(node):
            sites[y] = [value for value in varying(node) if value.dtype.is_float]
    return sites


def round_to_bfloat16(function: Function, sites: Sites) -> Function:
    def rounded(emitter: Emitter, x: Value) -> Value:
        narrow = emitter.apply(cmd.datatype_conversion(DType.BFLOAT16), x)
        return emitter.apply(cmd.datatype_conversion(x.dtype), narrow)

    return _rounded(function, sites, lambda node, x: None if x.dtype == "bfloat16" else rounded)


def quantize_dynamically(function: Function, sites: Sites, weights: Iterable[Weight]) -> Function:
    """A matrix product gets ranges like its weight's, and a convolution one for the whole input."""
    coders: dict[Value, Rounding] = {}
    for weight in weights:
        for node, slot, depth, _ in weight.uses:
            if isinstance(node.operation, cmd.gemm):
                rank = node.operands[1 - slot].ndim
                axis = summed_axis(node.operation, 1 - slot, rank) - rank
                command = cmd.dynamic_quantize("int8", axis, _group_along(weight, depth))
            else:
                command = cmd.dynamic_quantize()
            coders[node.results[0]] = _Dynamic(command)
    return _rounded(function, sites, lambda node, x: coders[node.results[0]])


def quantize_statically(
    function: Function, sites: Sites, ranges: Mapping[Value, tuple[float, float]]
) -> Function:
    ranges = dict(ranges)
    for node in function.nodes:
        # A maximum of codes is one of those codes, if both sides have the same range.
        if isinstance(node.operation, cmd.max_pool) and node.results[0] in sites:
            ranges[node.results[0]] = ranges[node.operands[0]]
    added: list[Value] = []

    def rounded(emitter: Emitter, x: Value) -> Value:
        low, high = ranges[x]
        scale = np.float32(high / 255 - low / 255) or np.float32(1)
        parts = []
        for slot, number in (("scale", scale), ("offset", np.uint8(min(round(-low / scale), 255)))):
            name, stored = f"{x.name}.{slot}", tensor(number).read_only()
            name = emitter.names.fresh(name) if name in function.values else name
            parts.append(Value(name, stored.layout.spec, Kind.CONSTANT, Variable(stored)))
        added.extend(parts)
        codes = emitter.apply(cmd.quantize(dtype="uint8"), x, *parts)
        return emitter.apply(cmd.dequantize(dtype=x.dtype.value), codes, *parts)

    result = _rounded(function, sites, lambda node, x: rounded)
    return dataclasses.replace(result, variables=[*function.variables, *added])


Rounding = Callable[[Emitter, Value], Value]


@dataclasses.dataclass(frozen=True)
class _Dynamic:
    command: cmd.dynamic_quantize

    def __call__(self, emitter: Emitter, x: Value) -> Value:
        command = self.command
        specs = command.resolve([x.spec]).outputs
        parts = tuple(emitter.value(command.name, spec) for spec in specs if spec)
        emitter.nodes.append(Node(command, (x,), parts))
        axis = -1 if command.axis is None else command.axis
        decode = cmd.dequantize(axis=axis, group=command.group, dtype=x.dtype.value)
        return emitter.apply(decode, *parts[: 2 if command.dtype == "int8" else 3])


def _group_along(weight: Weight, axis: int) -> int | None:
    """Floats have no groups of their own, but their products are still more exact with some."""
    if weight.decoder is None:
        return DEFAULT_GROUP
    command = weight.decoder.operation
    assert isinstance(command, cmd.dequantize)
    return command.group if command.axis % weight.value.ndim == axis else None


def _rounded(
    function: Function, sites: Sites, choose: Callable[[Node, Value], Rounding | None]
) -> Function:
    """Rounds the operands at `sites`. Readers that round a value in the same way share it."""
    emitter = Emitter((), NameSupply(function.values))
    made: dict[tuple[Value, Rounding], Value] = {}
    for node in function.nodes:
        replacements = {}
        for x in sites.get(node.results[0], ()) if node.results else ():
            if rounding := choose(node, x):
                if (x, rounding) not in made:
                    made[x, rounding] = rounding(emitter, x)
                replacements[x] = made[x, rounding]
        emitter.nodes.append(node.renamed(replacements))
    return function.with_nodes(emitter.nodes)

"""Epilogue fusion for products and pools of codes, up to the `quantize` of their result.

A statically quantised network then stays in 8 bits from one layer to the next. A residual block
quantises its last convolution before it adds the other branch. That rounding is kept, but happens
in registers.
"""

from __future__ import annotations

from nnc import cmd
from nnc.commands.fusion import quantized_pool, quantized_product
from nnc.compiler.passes.dead_code import eliminate_dead_code
from nnc.compiler.passes.dequantize_fusion import codes_whole_tensor
from nnc.compiler.passes.epilogue_fusion import is_activation, is_plain_sum
from nnc.compiler.passes.rewriting import Rewriter
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Value


def fuse_quantize(function: Function) -> Function:
    if not any(isinstance(n.operation, quantized_product | quantized_pool) for n in function.nodes):
        return function
    rewriter = Rewriter(function)
    decoders: dict[Value | None, Node] = {}
    for node in function.nodes:
        if isinstance(node.operation, cmd.dequantize) and codes_whole_tensor(node):
            decoders[node.outputs[0]] = node
        # As for other products, the latest producer is tried first, since it moves the least.
        for value in sorted(node.inputs, key=rewriter.position, reverse=True):
            producer, decoder = rewriter.sole_producer(value), None
            if producer and value in decoders:
                producer, decoder = rewriter.sole_producer(producer.inputs[0]), producer
            if not (value and producer):
                continue
            if combined := _fused(producer, decoder, value, node, decoders):
                rewriter.append(combined, replacing=producer)
                break
        else:
            rewriter.append(node)
    return eliminate_dead_code(rewriter.result())


def _fused(
    producer: Node,
    decoder: Node | None,
    value: Value,
    node: Node,
    decoders: dict[Value | None, Node],
) -> Node | None:
    """Merges `node` into the producer of its `value`, which a `decoder` may lie between."""
    command, follower = producer.operation, node.operation
    if not isinstance(command, quantized_product | quantized_pool) or follower.names_sizes:
        return None
    inputs = dict(zip((slot.name for slot in command.reads), producer.inputs, strict=True))
    is_open = isinstance(command, quantized_product) and not (command.activation or command.result)
    if decoder is None and isinstance(follower, cmd.quantize):
        if command.result or node.inputs[0] is not value or not codes_whole_tensor(node):
            return None
        command = command.replace(result=node.results[0].dtype)
        inputs["y_scale"], inputs["y_offset"] = node.inputs[1:]
    elif isinstance(command, quantized_pool):
        return None
    elif is_open and is_activation(follower):
        command = command.replace(activation=follower)
    elif is_plain_sum(node, value) and not inputs["second"]:
        other = node.inputs[node.inputs[0] is value]
        residual = decoders.get(other) if command.source else None
        if inputs["bias"] and inputs["first"]:
            return None
        if decoder:
            same_codes = decoder.inputs[1:] == (inputs["y_scale"], inputs["y_offset"])
            if not (residual and same_codes) or command.activation:
                return None
            command = command.replace(rounding=command.result, result=None)
            inputs["rounding_scale"], inputs["rounding_offset"] = decoder.inputs[1:]
            inputs["y_scale"] = inputs["y_offset"] = None
        elif not is_open:
            return None
        if residual:
            inputs["second"], inputs["second_scale"], inputs["second_offset"] = residual.inputs
        else:
            inputs["second" if inputs["first"] else "first"] = other
    else:
        return None
    return Node(command, tuple(inputs.values()), node.outputs)

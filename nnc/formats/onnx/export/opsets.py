"""Finds the lowest opset that has all of a model's operators."""

from __future__ import annotations

from nnc.formats.onnx.export.emitter import OnnxGraph, OnnxNode

# The first with Reshape's `allowzero`, without which a named size could not be 0.
LOWEST_OPSET = 14
# The later opsets that brought an operator, one of its attributes, or a value of that.
_SINCE: dict[tuple[str, ...], int] = {
    ("AveragePool", "dilations"): 19,
    ("BitCast",): 26,
    **{(f"Bitwise{name}",): 18 for name in ("And", "Not", "Or", "Xor")},
    ("DFT",): 17,
    ("DequantizeLinear", "block_size"): 21,
    ("GridSample",): 16,
    ("LayerNormalization",): 17,
    ("Pad", "mode", "wrap"): 19,
    ("RoiAlign",): 16,
    **{
        (name, "reduction", reduction): opset
        for name in ("ScatterElements", "ScatterND")
        for reduction, opset in (("add", 16), ("mul", 16), ("min", 18), ("max", 18))
    },
}
_VOLUMES_SINCE = 20


def needed_opset(graph: OnnxGraph) -> int:
    return max(map(_needed_by, graph.nodes), default=LOWEST_OPSET)


def _needed_by(node: OnnxNode) -> int:
    operator, inputs, _, attributes = node
    opsets = [LOWEST_OPSET, _SINCE.get((operator,), 0), *map(needed_opset, node.bodies)]
    for name, value in attributes.items():
        opsets.append(_SINCE.get((operator, name), 0))
        if isinstance(value, str):
            opsets.append(_SINCE.get((operator, name, value), 0))
    if operator == "GridSample" and inputs[0] and len(inputs[0].known_shape or ()) == 5:
        opsets.append(_VOLUMES_SINCE)
    return max(opsets)

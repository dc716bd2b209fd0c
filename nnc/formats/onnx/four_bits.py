"""Tells which of a model's tensors are int4 or uint4. Graphs hold those as int8 or uint8."""

from __future__ import annotations

from nnc.core.dtypes import DType
from nnc.formats.onnx.protos import GraphProto, TensorProto

FOUR_BITS: dict[int, DType] = {TensorProto.INT4: DType.INT8, TensorProto.UINT4: DType.UINT8}
# The standard operators that take 4 bits and give them again, other than through a subgraph.
_MOVING = ("Flatten", "Identity", "Pad", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def four_bit_names(graph: GraphProto, names: set[str] | None = None) -> set[str]:
    """Adds those of `graph` and its subgraphs to `names`, and returns that."""
    names = set() if names is None else names
    names.update(each.name for each in graph.initializer if each.data_type in FOUR_BITS)
    names.update(each.name for each in graph.input if each.type.tensor_type.elem_type in FOUR_BITS)
    for node in graph.node:
        # For QuantizeLinear the zero point decides, and for the others the data.
        source = 2 if node.op_type == "QuantizeLinear" else 0 if node.op_type in _MOVING else None
        if source is not None and names.intersection(node.input[source : source + 1]):
            names.update(node.output)
        for attribute in node.attribute:
            if attribute.t.data_type in FOUR_BITS or (
                attribute.name == "output_dtype" and attribute.i in FOUR_BITS
            ):
                names.update(node.output)
            if attribute.HasField("g"):
                four_bit_names(attribute.g, names)
    return names

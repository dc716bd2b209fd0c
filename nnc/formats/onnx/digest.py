"""A digest of an ONNX file, by which a checkpoint recognises the model that it was trained from.

Unlike `nnc.ir.fingerprint`, it does not depend on how nnc translates the model. Checkpoints store
it, so any change to how it is computed changes their format.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence

from nnc.formats.onnx.protos import AttributeProto, ModelProto, NodeProto
from nnc.ir.symbols import Symbol

# These operators are still translated as they were for version 2 checkpoints. Remove an operator
# from this list when its translation changes.
_STABLE_OPERATORS = frozenset(
    ("Add", "Conv", "Flatten", "Gemm", "Identity", "MatMul", "MaxPool", "Relu", "Sigmoid", "Tanh")
)


def has_stable_translation(model: ModelProto, translated: int) -> bool:
    """Returns True if a model is imported as it was for version 2 checkpoints.

    `translated` is the number of nodes that are left after inlining and pruning.
    """
    nodes = model.graph.node
    return len(nodes) == translated and all(node.op_type in _STABLE_OPERATORS for node in nodes)


def model_digest(model: ModelProto, initializers: Iterable[Symbol]) -> str:
    """Returns the SHA-256 of a model's nodes and of the values that may become command parameters.

    It leaves out the weights, which are slow to read and which a checkpoint compares by name. It
    also leaves out metadata such as stack traces, which differs between two exports of one network.
    """
    state = hashlib.sha256()
    for part in _describe(model):
        state.update(part if isinstance(part, bytes) else ascii(part).encode())
    resizes = (node for node in model.graph.node if node.op_type in ("Resize", "Upsample"))
    scales = {name for node in resizes for name in node.input[1:]}
    for symbol in initializers:
        is_digested = symbol.spec.size == 1 or not symbol.dtype.is_float or symbol.name in scales
        if symbol.variable and is_digested:
            state.update(symbol.variable.tensor.to("cpu").numpy().tobytes())
    return state.hexdigest()


def _describe(model: ModelProto) -> Iterator[object]:
    yield [(each.domain, each.version) for each in model.opset_import]
    yield [(t.name, t.data_type, list(t.dims)) for t in model.graph.initializer]
    yield from _describe_nodes(model.graph.node, ())
    for function in model.functions:
        yield [function.name, list(function.input), list(function.output)]
        yield from _describe_nodes(function.node, function.attribute_proto)


def _describe_nodes(
    nodes: Sequence[NodeProto], defaults: Iterable[AttributeProto]
) -> Iterator[object]:
    for node in nodes:
        yield [node.op_type, node.input[:], node.output[:], len(node.attribute)]
    for attribute in (*defaults, *(each for node in nodes for each in node.attribute[:])):
        yield attribute.SerializeToString()

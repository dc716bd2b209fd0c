"""Names a model by what its file says, so that checkpoints do not depend on how nnc translates it.

Checkpoints store this digest: to change how it is worked out is to change their format.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

import onnx

from nnc.core.tensor import Tensor

# Models of only these operators are translated as they were when checkpoints had version 2.
# Whoever changes the translation of one must take it off this list.
_PLAIN_OPERATORS = frozenset(
    ("Add", "Conv", "Flatten", "Gemm", "Identity", "MatMul", "MaxPool", "Relu", "Sigmoid", "Tanh")
)


def is_plain(model: onnx.ModelProto, needed: Sequence[onnx.NodeProto]) -> bool:
    nodes = model.graph.node
    return len(nodes) == len(needed) and all(node.op_type in _PLAIN_OPERATORS for node in nodes)


class Fingerprint:
    """A digest of a model's nodes and of the numbers that may end up inside commands.

    It leaves out the weights, which are slow to read and which a checkpoint compares by name. It
    also leaves out notes such as stack traces, which differ between two exports of one network.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._digest = hashlib.sha256()
        self._add([(each.domain, each.version) for each in model.opset_import])
        self._add([(t.name, t.data_type, list(t.dims)) for t in model.graph.initializer])
        self._add_nodes(model.graph.node, ())
        for function in model.functions:
            self._add([function.name, list(function.input), list(function.output)])
            self._add_nodes(function.node, function.attribute_proto)
        resizes = (node for node in model.graph.node if node.op_type == "Resize")
        self._scales = {name for node in resizes for name in node.input[1:]}

    def add_initialiser(self, name: str, value: Tensor) -> None:
        if value.size == 1 or not value.dtype.is_float or name in self._scales:
            self._digest.update(value.to("cpu").numpy().tobytes())

    def __str__(self) -> str:
        return self._digest.hexdigest()

    def _add_nodes(
        self, nodes: Iterable[onnx.NodeProto], defaults: Iterable[onnx.AttributeProto]
    ) -> None:
        attributes = list(defaults)
        for node in nodes:
            self._add([node.op_type, list(node.input), list(node.output), len(node.attribute)])
            attributes += node.attribute
        for attribute in attributes:
            self._digest.update(attribute.SerializeToString())

    def _add(self, plain: object) -> None:
        self._digest.update(ascii(plain).encode())

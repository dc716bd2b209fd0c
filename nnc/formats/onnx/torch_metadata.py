"""Reads the metadata that PyTorch's exporters record about a network's parameters and buffers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nnc.formats.onnx.initializer_roles import Use
from nnc.formats.onnx.protos import ModelProto, StringStringEntryProto

_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_CALL = "pkg.torch.onnx.fx_node"

# For each ATen call, the ONNX operators that take its tensors in the same order. True means that
# the exporter transposes or reshapes the tensor first.
_OPERATORS = {
    **{name: {name.title(): False} for name in ("add", "div", "mul", "pow", "sub")},
    "batch_norm": {"BatchNormalization": False},
    "conv": {"Conv": False, "ConvTranspose": False},
    "embedding": {"Gather": False},
    "group_norm": {"Add": True, "GroupNormalization": False, "Mul": True},
    "instance_norm": {"InstanceNormalization": False},
    "layer_norm": {"LayerNormalization": False},
    "linear": {"Add": False, "Gemm": False, "MatMul": True},
    "matmul": {"MatMul": False},
    "prelu": {"PRelu": True},
    "rms_norm": {"Mul": False, "RMSNormalization": False},
}
_ATEN_CALL = re.compile(
    rf"target=torch\.ops\.aten\.(?:_?native_)?({'|'.join(_OPERATORS)})"
    r"(?:\dd|olution|_transpose\dd|_legit\w*)?\."
)


class Owner(NamedTuple):
    """A parameter or buffer of the network."""

    name: str
    is_learned: bool


LITERAL = Owner("", False)
"""The owner of a number in the network's code, or of a tensor that the exporter invented."""


class TorchMetadata:
    """The metadata of one model. If it has none, every lookup gives None."""

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        annotated = [value for value in graph.value_info if value.metadata_props]
        kinds = {v.name: _entry(v.metadata_props, _KIND) for v in annotated}
        self.marks = {name: kind == "PARAMETER" for name, kind in kinds.items() if kind}
        """True for each initializer that is marked as a parameter, and False for other marks.

        Only `torch.export` writes marks, and it also stores literals as initializers.
        """
        self._folded = {v.name: _entry(v.metadata_props, _FOLDED_FROM) for v in annotated}
        signature = _entry(graph.metadata_props, _SIGNATURE)
        self._owners = {
            argument: Owner(name, kind == "PARAMETER")
            for argument, kind, name in re.findall(r"^(\w+): (\w+) target='(.+?)'", signature, re.M)
        }
        self.owners_by_name = {owner.name: owner for owner in self._owners.values()}
        self._scopes = {node.name.rpartition("/")[0] for node in graph.node}

    def is_folded_from_learned(self, name: str) -> bool | None:
        """Tells whether a constant-folded initializer, such as a transposed weight, was learned."""
        sources = re.findall(r"'(.+?)'", self._folded.get(name, ""))
        owners = list(filter(None, map(self.owners_by_name.get, sources)))
        return any(owner.is_learned for owner in owners) if owners else None

    def owner(self, use: Use) -> Owner | None:
        """Returns the tensor that a node read before the exporter deduplicated equal ones."""
        node, position = use
        text = _entry(node.metadata_props, _CALL) if self._owners else ""
        if not (call := _ATEN_CALL.search(text)):
            return None
        if (call[1], node.op_type) == ("group_norm", "InstanceNormalization"):
            return LITERAL  # its own scale and bias are applied afterwards
        if node.op_type not in _OPERATORS[call[1]]:
            return None
        tensors = re.findall(r"%(\w+)", text[call.end() :])
        if len(tensors) == 1:
            # Fusing a batch norm gives a convolution a learned bias that its call did not have.
            return LITERAL if call[1] != "conv" and tensors[0] not in self._owners else None
        if node.op_type == "Add" and call[1] != "add":
            position = len(tensors) - 1
        operand = tensors[position] if position < len(tensors) else ""
        if not (owner := self._owners.get(operand)):
            return LITERAL if operand.startswith("scalar_tensor") else None
        is_rearranged = _OPERATORS[call[1]][node.op_type]
        return owner._replace(name=f"{owner.name}.folded") if is_rearranged else owner

    def module(self, alias: str, uses: Sequence[Use]) -> str | None:
        """Returns the module that reads a tensor which the TorchScript exporter computed.

        That exporter transposes a weight again for each call of its layer, so the names of the
        results cannot distinguish a second call from a second layer. The names of the nodes can:
        those of a second call of `fc` start with `/fc_1/`.
        """
        if not (alias.startswith("onnx::") and uses and uses[0].node.name.startswith("/")):
            return None
        scope = uses[0].node.name.rpartition("/")[0]
        first_call = re.sub(r"_\d+(?=/|$)", "", scope)
        return first_call if first_call in self._scopes else scope


def _entry(entries: Iterable[StringStringEntryProto], key: str) -> str:
    return next((entry.value for entry in entries if entry.key == key), "")

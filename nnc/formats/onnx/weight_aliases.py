"""Names by which a user can choose a weight that an exporter has called `onnx::MatMul_863`."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nnc.formats.onnx.node_passes import OnnxNode

_MADE_UP = re.compile(r"(onnx::\w+_|val_|_v_)?\d+(_\w+)?")
# The nodes that read these operators' results are the ones that a user thinks of.
_PASSING = ("Transpose", "Cast", "Identity", "DequantizeLinear")


class WeightAliases:
    def __init__(self, nodes: Sequence[OnnxNode]) -> None:
        self._readers = defaultdict[str, list[OnnxNode]](list)
        for node in nodes:
            for name in node.input:
                self._readers[name].append(node)

    def of(self, name: str, rank: int) -> tuple[str, ...]:
        """The names of the nodes that read a tensor and, if its own is made up, its module's."""
        is_made_up = _MADE_UP.fullmatch(name)
        if rank < (1 if is_made_up else 2):
            return ()
        nodes = list(self._nodes(name))
        modules = filter(None, [*map(_module, nodes), *self._biased(nodes)]) if is_made_up else ()
        parameters = (f"{module}.{'weight' if rank > 1 else 'bias'}" for module in modules)
        return tuple(dict.fromkeys([*(node.name for node in nodes if node.name), *parameters]))

    def _biased(self, nodes: Sequence[OnnxNode]) -> Iterator[str]:
        """The modules whose biases are added to the products among `nodes`."""
        products = [node for node in nodes if node.op_type == "MatMul"]
        for reader in (
            reader for node in products for y in node.output for reader in self._readers[y]
        ):
            if reader.op_type == "Add":
                yield from (n.removesuffix(".bias") for n in reader.input if n.endswith(".bias"))

    def _nodes(self, name: str) -> Iterator[OnnxNode]:
        names = [name]
        for each in names:
            for node in self._readers[each]:
                if node.op_type in _PASSING:
                    names += node.output
                else:
                    yield node


def _module(node: OnnxNode) -> str:
    """The dotted path of the PyTorch module that a node was exported from, or ""."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":  # ['', 'encoder', 'encoder.fc', 'linear']
            return str(["", "", *re.findall(r"'([^']*)'", entry.value)][-2])
    # TorchScript repeats the name of a sequential module: "/layer1/layer1.0/conv1/Conv".
    scopes = node.name.split("/")[1:-1] if node.name.startswith("/") else []
    pairs = itertools.pairwise([*scopes, ""])
    return ".".join(scope for scope, inner in pairs if not inner.startswith(f"{scope}."))

"""Rewrites exports/: small networks with random weights, from both of PyTorch's exporters.

They are kept because exporting takes minutes. Run `python -m tests.onnx.export` with the
`benchmark` extra installed.
"""

import tempfile
from pathlib import Path

import onnx
import torch

from benchmarks import exports

FOLDER = Path(__file__).with_name("exports")


class _Idioms(torch.nn.Module):
    def forward(self, x):
        y = x.squeeze(1) * 2
        y[y < 0] = 0
        return y


def idioms(small, attention):
    """Two plain lines, which an exporter may write as an If and as a scatter at nonzero indices."""
    named = {"x": {0: "batch", 1: "channels", 2: "length"}}
    return exports.Subject(_Idioms(), {"x": torch.randn(2, 1, 5)}, named, ["y"])


SUBJECTS = [
    *((a, kind) for a in (exports.bert, exports.gpt2) for kind in ("sdpa", "eager")),
    *((a, "sdpa") for a in (exports.vit, exports.llama)),
    *((a, "") for a in (exports.resnet50, exports.unet, idioms)),
]

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for architecture, attention in SUBJECTS:
        for exporter in exports.EXPORTERS:
            torch.manual_seed(0)
            with tempfile.TemporaryDirectory() as draft:
                exports.export(architecture(True, attention), exporter, Path(draft, "model.onnx"))
                model = onnx.load(Path(draft, "model.onnx"))
            for message in (model.graph, *model.graph.node):
                del message.metadata_props[:]  # stack traces, which would be most of the file
            name = "-".join(filter(None, (architecture.__name__, attention, exporter)))
            onnx.save(model, FOLDER / f"{name}.onnx")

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
SUBJECTS = [
    *((a, kind) for a in (exports.bert, exports.gpt2) for kind in ("sdpa", "eager")),
    *((a, "sdpa") for a in (exports.vit, exports.llama)),
    *((a, "") for a in (exports.resnet50, exports.unet)),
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

"""Rewrites untrained/: networks whose tensors are still equal, so that exporters store them once.

Beside each are its outputs after three steps in PyTorch. With the `benchmark` extra installed, run
`python -m tests.onnx.export_untrained`.
"""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

FOLDER = Path(__file__).with_name("untrained")


def linear():
    layer = nn.Linear(4, 4)
    nn.init.zeros_(layer.bias)
    return layer


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Layers(nn.Module):
    """It has buffers, and a learned 2 beside an exponent and a divisor of 2."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(4))
        self.register_buffer("std", 1 + torch.rand(4))
        self.first, self.second = (
            nn.Sequential(linear(), nn.LayerNorm(4), nn.PReLU(), RMSNorm()) for _ in range(2)
        )
        self.plain = nn.LayerNorm(4, elementwise_affine=False)
        self.t = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        hidden = self.first((x - self.mean) / self.std) ** 2 / 2
        return self.plain(self.second(hidden)) * self.t


class Repeated(nn.Module):
    """One block runs twice, and must stay one."""

    def __init__(self):
        super().__init__()
        self.shared, self.last = (nn.Sequential(linear(), nn.LayerNorm(4)) for _ in range(2))

    def forward(self, x):
        return self.last(self.shared(self.shared(x).tanh()).tanh())


def encoder():
    """Its layers start as copies of each other."""
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    nn.init.ones_(layer.self_attn.out_proj.bias)  # The exporter drops a Gemm's bias of zeros.
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def norms():
    kinds = (nn.BatchNorm1d(4), nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4))
    return nn.Sequential(
        nn.Conv1d(4, 4, 1), *(part for norm in kinds for part in (nn.Tanh(), norm))
    )


def export(network, x, path, dynamo):
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(network, (x,), path, dynamo=dynamo, external_data=False, **names)
    model = onnx.load(path)
    for node in model.graph.node:  # Stack traces would be most of the file.
        kept = [entry for entry in node.metadata_props if entry.key.endswith("fx_node")]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    onnx.save(model, path)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for build in (Layers, Repeated, encoder, norms):
        torch.manual_seed(0)
        name, network = build.__name__.lower(), build().eval()
        x, target = torch.randn(2, 3, 4, 4)
        for exporter in ("script", "dynamo"):
            export(network, x, FOLDER / f"{name}-{exporter}.onnx", exporter == "dynamo")
        optimizer = torch.optim.SGD(network.train().parameters(), 0.05)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.mse_loss(network(x), target).backward()
            optimizer.step()
        np.savez(FOLDER / f"{name}.npz", x=x, target=target, y=network.eval()(x).detach())

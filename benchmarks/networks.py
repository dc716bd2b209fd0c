"""The example networks in PyTorch, with random weights under the same names."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

import nnc

EXAMPLES = Path(__file__).parent.parent / "examples"


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        outputs = 4 * width if bottleneck else width
        layers = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            layers = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        self.pairs = [_conv_bn(*layer) for layer in layers]
        for number, (conv, bn) in enumerate(self.pairs, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", bn)
        projects = stride != 1 or inputs != outputs
        self.downsample = nn.Sequential(*_conv_bn(inputs, outputs, 1, stride) if projects else ())
        self.outputs = outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for index, (conv, bn) in enumerate(self.pairs):
            y = bn(conv(y.relu_() if index else y))
        return y.add_(self.downsample(x)).relu_()


def _conv_bn(
    inputs: int, outputs: int, kernel: int, stride: int
) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    conv, bn = (
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )
    # Random values keep an ONNX exporter from merging these tensors as duplicates.
    for statistic in (bn.weight, bn.bias, bn.running_var):
        assert statistic is not None
        nn.init.uniform_(statistic, 0.5, 1.5)
    return conv, bn


def resnet(depth: int) -> nn.Sequential:
    torch.manual_seed(depth)
    conv, bn = _conv_bn(3, 64, 7, 2)
    parts: dict[str, nn.Module] = {
        "conv1": conv,
        "bn1": bn,
        "relu": nn.ReLU(True),
        "pool": nn.MaxPool2d(3, 2, 1),
    }
    channels = 64
    for stage, count in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        blocks = []
        for index in range(count):
            blocks.append(
                Residual(channels, 64 << stage, 2 if stage and not index else 1, depth >= 50)
            )
            channels = blocks[-1].outputs
        parts[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    parts |= {
        "mean": nn.AdaptiveAvgPool2d(1),
        "flat": nn.Flatten(),
        "fc": nn.Linear(channels, 1000),
    }
    network = nn.Sequential()
    for name, part in parts.items():
        network.add_module(name, part)
    return network.eval()


def mobilenet_v2(layers: Any) -> Any:
    """Builds the network from the modules in `layers`, which is `torch.nn` or `nnc.nn`."""

    class Shortcut(layers.Sequential):  # type: ignore[misc]
        def forward(self, x: Any) -> Any:
            return x + super().forward(x)

    def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[Any]:
        conv = layers.Conv2d(
            inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False
        )
        return [conv, layers.BatchNorm2d(outputs), layers.ReLU6(inplace=True)]

    parts, channels = unit(3, 32, 3, 2), 32
    stages = zip((16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), strict=True)
    for outputs, count in stages:
        for index in range(count):
            stride = 2 if outputs in (24, 32, 64, 160) and not index else 1
            wide = channels if outputs == 16 else 6 * channels
            block = unit(channels, wide, 1) if wide != channels else []
            block += unit(wide, wide, 3, stride, wide) + unit(wide, outputs, 1)[:-1]
            parts.append((Shortcut if index else layers.Sequential)(*block))
            channels = outputs
    head = layers.AdaptiveAvgPool2d(1), layers.Flatten(), layers.Linear(1280, 1000)
    return layers.Sequential(*parts, *unit(channels, 1280, 1), *head)


def graph_of(network: nn.Module, name: str) -> nnc.Graph:
    weights = {key: value.numpy() for key, value in network.state_dict().items()}
    return nnc.load(EXAMPLES / f"{name}.yaml", weights=weights)


def export(network: nn.Module, example: torch.Tensor, path: Path) -> Path:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (example,), path, input_names=["image"], dynamo=False)
    return path

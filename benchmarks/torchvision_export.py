"""Exports one of torchvision's architectures with seeded weights: torchvision_export.py NAME FILE.

This runs in an environment of its own, so it imports nothing from the project. The weights are
random, but calibrated so that activations keep their scale and detectors find some tens of objects.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any

import torch
import torchvision
from torch import nn


def pictures(count: int, side: int) -> torch.Tensor:
    """Makes noise that, like a photograph, has most of its energy in large patches."""
    layers = (torch.rand(count, 3, cells, cells) for cells in (4, 16, 64))
    resized = [nn.functional.interpolate(layer, (side, side)) for layer in layers]
    return torch.stack(resized).mean(0)


def randomise(network: nn.Module) -> None:
    """Replaces the zeros and ones of a fresh network, which an exporter would drop or merge."""
    for name, weight in network.named_parameters():
        if name.endswith("layer_scale"):
            nn.init.uniform_(weight, 0.1, 0.5)
        elif weight.ndim == 1:
            weight += 0.1 * torch.randn_like(weight)
    # A deep network with random weights is chaotic unless its residual branches start out small.
    for block in network.modules():
        if isinstance(block, torchvision.models.resnet.Bottleneck):
            block.bn3.weight *= 0.3


def calibrate(network: nn.Module, images: Any) -> None:
    """Sets each batch norm's statistics to those of its inputs."""
    for norm in network.eval().modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.train().momentum = 1.0
    network(images)
    network.eval()


def spread(layer: Any, network: nn.Module, images: Any, deviation: float) -> None:
    """Scales a layer's weight so that its results have the given standard deviation."""

    def scale(layer: Any, inputs: Any, result: torch.Tensor) -> None:
        hook.remove()
        layer.weight *= deviation / result.std()

    hook = layer.register_forward_hook(scale)
    network(images)


def freeze_norms(network: nn.Module) -> None:
    """Gives a backbone the frozen batch norms that torchvision's trained Faster R-CNNs have."""
    for name, child in network.named_children():
        if isinstance(child, nn.BatchNorm2d):
            frozen = torchvision.ops.FrozenBatchNorm2d(child.num_features, child.eps)
            frozen.load_state_dict(child.state_dict())
            setattr(network, name, frozen)
        else:
            freeze_norms(child)


def detector(name: str) -> nn.Module:
    network: Any = torchvision.models.get_model(name, weights_backbone=None)
    images = list(pictures(4, 320))
    randomise(network)
    calibrate(network, images)
    # In a trained detector, the background (class 0) is by far the likeliest class of most boxes.
    if name.startswith("ssd"):
        network.score_thresh = 0.05
        for head in network.head.classification_head.module_list:
            head[-1].weight *= 4
            head[-1].bias.view(-1, 91)[:, 0] += 11
    else:
        freeze_norms(network.backbone)
        predictor, proposer = network.roi_heads.box_predictor, network.rpn.head
        for layer, deviation in (
            (proposer.cls_logits, 2),
            (proposer.bbox_pred, 0.3),
            (predictor.cls_score, 2),
            (predictor.bbox_pred, 1),
        ):
            spread(layer, network, images[:1], deviation)
        predictor.cls_score.bias[0] += 8
    return network


def export(name: str, path: str) -> None:
    torch.manual_seed(0)
    if name in torchvision.models.list_models(torchvision.models.detection):
        network, image, outputs = detector(name), pictures(1, 320), ["boxes", "scores", "labels"]
        axes = {"image": {2: "height", 3: "width"}} | {output: {0: "found"} for output in outputs}
        if not name.startswith("ssd"):
            outputs = ["boxes", "labels", "scores"]
    else:
        network, image, outputs = torchvision.models.get_model(name), pictures(1, 224), ["logits"]
        axes = {"image": {0: "batch", 2: "height", 3: "width"}}
        randomise(network)
        calibrate(network, pictures(4, 224))
    options: Any = {"input_names": ["image"], "output_names": outputs, "dynamic_axes": axes}
    torch.onnx.export(network, (image,), path, dynamo=False, opset_version=17, **options)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        export(*sys.argv[1:])

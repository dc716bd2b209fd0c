"""Train a small 3-D encoder-decoder to find the balls in noisy volumes. It downloads nothing."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from pathlib import Path

import numpy as np
import numpy.typing as npt

import nnc
from nnc import cmd

SIDE, BALLS = 16, 2
# The noise is as strong as the signal, so a voxel cannot be classified without its neighbours.
NOISE = 1.0

Volumes = npt.NDArray[np.float32]


def make_volumes(count: int, seed: int) -> dict[str, Volumes]:
    random = np.random.default_rng(seed)
    centres = random.uniform(3, SIDE - 3, (count, BALLS, 3, 1, 1, 1))
    radii = random.uniform(2.5, 5, (count, BALLS, 1, 1, 1))
    distances = np.linalg.norm(np.indices((SIDE,) * 3) - centres, axis=2)
    mask = (distances < radii).any(axis=1, keepdims=True).astype(np.float32)
    return {"volume": mask + NOISE * random.standard_normal(mask.shape, np.float32), "mask": mask}


def build() -> nnc.Graph:
    g = nnc.Graph()

    def layer(
        name: str, command: nnc.Command, x: nnc.Symbol, shape: tuple[int, ...], channels: int
    ) -> nnc.Symbol:
        weight = g.parameter(f"{name}.weight", nnc.initialize(name, shape, "kaiming"))
        return g.add(command, [x, weight, g.parameter(f"{name}.bias", nnc.zeros(channels))], name)

    def convolve(name: str, x: nnc.Symbol, channels: int, stride: int = 1) -> nnc.Symbol:
        command = cmd.convolution(stride=stride, padding=1)
        return layer(name, command, x, (channels, x.shape[1], 3, 3, 3), channels)

    def upsample(name: str, x: nnc.Symbol, skip: nnc.Symbol) -> nnc.Symbol:
        command, channels = cmd.convolution_transpose(stride=2), skip.shape[1]
        y = layer(name, command, x, (x.shape[1], channels, 2, 2, 2), channels)
        return relu(g.add(cmd.add(), [y, skip]))

    def relu(x: nnc.Symbol) -> nnc.Symbol:
        return g.add(cmd.relu(), [x])

    shape = ("batch", 1, SIDE, SIDE, SIDE)
    full = relu(convolve("stem", g.input("volume", shape), 8))
    half = relu(convolve("down1", full, 16, stride=2))
    quarter = relu(convolve("down2", half, 32, stride=2))
    decoded = upsample("up1", upsample("up2", quarter, half), full)
    logits = g.output("logits", convolve("head", decoded, 1))
    g.add(cmd.sigmoid_binary_crossentropy(), [logits, g.input("mask", shape)], "loss")
    return g


def iou(found: npt.NDArray[np.bool_], mask: Volumes) -> float:
    """Intersection over union."""
    return float((found & (mask > 0)).sum() / (found | (mask > 0)).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/segment-3d"))
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    held_out = make_volumes(32, seed=1)
    try:
        recipe = nnc.Recipe(
            build(),
            "loss",
            cmd.adamw(rate=5e-3),
            make_volumes(192, seed=0),
            epochs=arguments.epochs,
            batch_size=4,
            validation=held_out,
        )
        recipe = dataclasses.replace(recipe, schedule=nnc.schedules.cosine(recipe.steps))
        model, _ = nnc.train(recipe, arguments.output, device=arguments.device)
    except nnc.Error as error:
        sys.exit(str(error))

    logits = model.compile().run({"volume": held_out["volume"]})["logits"].numpy()
    plain = max(
        iou(held_out["volume"] > level, held_out["mask"]) for level in np.linspace(0, 3, 31)
    )
    print(f"intersection over union on held-out volumes: {iou(logits > 0, held_out['mask']):.3f}")
    print(f"the best threshold on single voxels reaches: {plain:.3f}")


if __name__ == "__main__":
    main()

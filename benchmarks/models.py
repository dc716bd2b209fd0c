"""Whole networks: ResNets from YAML, and MiniLM and a 3-D U-Net from ONNX."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np
import torch

import nnc
from benchmarks import exports, networks
from benchmarks.harness import Case, random
from benchmarks.runtimes import Feed, model_case

TARGET = 1


def models() -> Iterator[Case]:
    for depth in (18, 50):
        for batch in (1, 8):
            yield _resnet(depth, batch, 224, 224)
    yield _minilm(1, 128)
    yield _unet(48, 48, 48)


def drawn(rng: Random) -> Iterator[Case]:
    for depth in (18, 50):
        for batch in (1, rng.randint(2, 12)):
            yield _resnet(depth, batch, rng.randint(128, 320), rng.randint(128, 320))
    yield _minilm(1, rng.randint(16, 400))
    yield _minilm(rng.randint(2, 16), rng.randint(16, 100))
    yield _unet(*(8 * rng.randint(3, 9) for _ in range(3)))


def _resnet(depth: int, batch: int, height: int, width: int) -> Case:
    network, image = networks.resnet(depth), random(batch, 3, height, width)
    plan = networks.graph_of(network, f"resnet{depth}").compile()
    with tempfile.TemporaryDirectory() as folder:
        path = networks.export(network, torch.from_numpy(image), Path(folder, "model.onnx"))
        name = f"ResNet-{depth}, batch {batch}, {height}×{width}"
        return model_case(name, plan, path, {"image": image}, target=TARGET)


def _minilm(batch: int, length: int) -> Case:
    path, name = exports.minilm(), f"MiniLM, batch {batch}, {length} tokens"
    return model_case(name, nnc.load(path).compile(), path, sentences(batch, length), target=TARGET)


def _unet(*sides: int) -> Case:
    path, name = exports.cached(exports.unet, "script"), f"3-D U-Net, {'×'.join(map(str, sides))}"
    feed = {"volume": random(1, 1, *sides)}
    return model_case(name, nnc.load(path).compile(), path, feed, target=TARGET)


def tokens(batch: int, length: int) -> np.typing.NDArray[np.int64]:
    return np.random.default_rng(length).integers(1000, 30000, (batch, length))


def sentences(batch: int, length: int) -> Feed:
    """Makes a padded batch, in which each sentence is one token shorter than the one before."""
    mask = (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)
    ids = tokens(batch, length) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

"""Whole models, imported from the same ONNX file that the peers run."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import nnc
from benchmarks import exports
from benchmarks.harness import Case, random
from benchmarks.models import sentences, tokens
from benchmarks.runtimes import Feed, model_case, onnx_runtime

TARGET = 0.7


def imported() -> Iterator[Case]:
    yield _case("MiniLM, 16 padded sentences of 32 tokens", exports.minilm(), sentences(16, 32))
    for optimiser in ("session", "transformers"):
        yield _optimised_minilm(optimiser)
    image, volume = {"image": random(1, 3, 224, 224)}, {"volume": random(1, 1, 48, 48, 48)}
    for exporter in exports.EXPORTERS:
        for name, architecture, feeds in (
            ("ResNet-50", exports.resnet50, [image]),
            ("ViT-B/16", exports.vit, [image]),
            ("3-D U-Net, 48×48×48", exports.unet, [volume]),
            ("GPT-2, a prompt of 64 tokens", exports.gpt2, [_step(0, 64)]),
        ):
            yield _case(f"{name} ({exporter})", exports.cached(architecture, exporter), *feeds)


def _case(name: str, path: Path, *feeds: Feed) -> Case:
    return model_case(name, nnc.load(path).compile(), path, *feeds, target=TARGET)


def _optimised_minilm(optimiser: str) -> Case:
    path, feed = exports.optimised_minilm(optimiser), sentences(16, 32)
    plan, peer = nnc.load(path).compile(), onnx_runtime(path)
    name = f"MiniLM from ONNX Runtime's {optimiser} optimiser"
    peers = {"ONNX Runtime": lambda: peer(feed)}
    return Case(name, lambda: plan.run(feed), peers, nnc.describe(plan, feed).flops, target=0.9)


def _step(past: int, length: int) -> Feed:
    names = (f"past.{layer}.{part}" for layer in range(12) for part in ("key", "value"))
    return {
        "input_ids": tokens(1, length),
        "attention_mask": np.ones((1, past + length), np.int64),
        **{name: random(1, 12, past, 64, seed=seed) for seed, name in enumerate(names)},
    }

"""Whole models, imported from the same ONNX file that the peers run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import nnc
from benchmarks import exports
from benchmarks.harness import Case, LazyCase, random
from benchmarks.models import exported_case, sentences, tokens
from benchmarks.runtimes import Feed, onnx_runtime

TARGET = 0.7


def imported() -> Iterator[LazyCase]:
    yield _case("MiniLM, 16 padded sentences of 32 tokens", exports.minilm, sentences(16, 32))
    for optimiser in ("session", "transformers"):
        yield _optimised_minilm(optimiser)
    image, volume = {"image": random(1, 3, 224, 224)}, {"volume": random(1, 1, 48, 48, 48)}
    for exporter in exports.EXPORTERS:
        for name, architecture, feed in (
            ("ResNet-50", exports.resnet50, image),
            ("ViT-B/16", exports.vit, image),
            ("3-D U-Net, 48×48×48", exports.unet, volume),
            ("GPT-2, a prompt of 64 tokens", exports.gpt2, _step(0, 64)),
        ):
            export = partial(exports.cached, architecture, exporter)
            yield _case(f"{name} ({exporter})", export, feed)


def _case(name: str, export: Callable[[], Path], feed: Feed) -> LazyCase:
    return exported_case(name, export, feed, TARGET)


def _optimised_minilm(optimiser: str) -> LazyCase:
    name = f"MiniLM from ONNX Runtime's {optimiser} optimiser"

    def make() -> Case:
        path, feed = exports.optimised_minilm(optimiser), sentences(16, 32)
        plan, peers = nnc.load(path).compile(), {"ONNX Runtime": partial(onnx_runtime(path), feed)}
        flops = nnc.describe(plan, feed).flops
        return Case(name, partial(plan.run, feed), peers, flops, target=0.9)

    return LazyCase(name, make)


def _step(past: int, length: int) -> Feed:
    names = (f"past.{layer}.{part}" for layer in range(12) for part in ("key", "value"))
    return {
        "input_ids": tokens(1, length),
        "attention_mask": np.ones((1, past + length), np.int64),
        **{name: random(1, 12, past, 64, seed=seed) for seed, name in enumerate(names)},
    }

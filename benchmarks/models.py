"""Whole models, which nnc and the other runtimes all load from the same ONNX file."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random

import numpy as np

import nnc
from benchmarks import exports
from benchmarks.harness import Case, LazyCase, random, shape_text
from benchmarks.runtimes import Feed, model_case
from nnc.core.dtypes import Array

TARGET = 1.05
# More than a detector gets through while it is timed.
PICTURES = 64
CLASSIFIERS = {
    "ResNet-18": "resnet18",
    "ResNet-50": "resnet50",
    "ResNeXt-50": "resnext50_32x4d",
    "MobileNetV3": "mobilenet_v3_large",
    "EfficientNet-B0": "efficientnet_b0",
    "ConvNeXt-tiny": "convnext_tiny",
}
DETECTORS = {
    "SSDLite": "ssdlite320_mobilenet_v3_large",
    "Faster R-CNN": "fasterrcnn_mobilenet_v3_large_320_fpn",
}
_BERT = partial(exports.pretrained, "bert", "script")


def models() -> Iterator[LazyCase]:
    for title, name in CLASSIFIERS.items():
        yield _vision(title, name, 1, 224, 224)
    yield _vision("ResNet-50", "resnet50", 8, 224, 224)
    for title, name in DETECTORS.items():
        yield _detector(title, name, 640, 800)
    yield _vision("Swin-T", "swin_t", 1, 224, 224)
    yield _dinov2(1)
    yield _text("BERT-base", _BERT, 1, 128)
    yield _minilm(1, 128)
    whisper = partial(exports.pretrained, "whisper", "script")
    yield exported_case("Whisper-tiny's encoder", whisper, {"spectrogram": random(1, 80, 3000)})
    yield _unet(48, 48, 48)
    yield _tagger(1, 50)
    yield _piper(100)


def drawn(rng: Random) -> Iterator[LazyCase]:
    for title, name in CLASSIFIERS.items():
        batch = rng.choice([1, rng.randint(2, 12)])
        yield _vision(title, name, batch, rng.randint(128, 320), rng.randint(128, 320))
    for title, name in DETECTORS.items():
        yield _detector(title, name, 640, 40 * rng.randint(16, 30))
    yield _dinov2(rng.randint(1, 4))
    yield _text("BERT-base", _BERT, rng.randint(1, 4), rng.randint(16, 200))
    yield _minilm(1, rng.randint(16, 400))
    yield _minilm(rng.randint(2, 16), rng.randint(16, 100))
    yield _unet(*(8 * rng.randint(3, 9) for _ in range(3)))
    yield _tagger(rng.randint(1, 32), rng.randint(10, 100))
    yield _piper(rng.randint(30, 200))


def held_out() -> Iterator[LazyCase]:
    """Models that are never profiled or tuned on. They show whether the speed carries over."""
    yield _vision("RegNetY-800MF", "regnet_y_800mf", 1, 224, 224)
    yield _vision("Inception-v3", "inception_v3", 1, 299, 299)
    yield _vision("DenseNet-121", "densenet121", 1, 224, 224)
    yield _text("DistilBERT", partial(exports.pretrained, "distilbert", "script"), 1, 128)


def exported_case(
    name: str, export: Callable[[], Path], feed: Feed, target: float = TARGET
) -> LazyCase:
    def make() -> Case:
        path = export()
        return model_case(name, nnc.load(path).compile(), path, feed, target=target)

    return LazyCase(name, make)


def _vision(title: str, name: str, batch: int, height: int, width: int) -> LazyCase:
    feed = {"image": pictures(batch, height, width)}
    title = f"{title}, batch {batch}, {height}×{width}"
    return exported_case(title, partial(exports.torchvision, name), feed)


def _detector(title: str, name: str, height: int, width: int) -> LazyCase:
    """Each call gets another picture, so that the numbers of boxes are new, as they are in use.

    The sizes are ones that a detector resizes by an exact binary fraction. At others, the peers'
    float32 coordinates are off by enough for Faster R-CNN's boxes to differ by 3 parts in 10,000.
    """
    title = f"{title}, {height}×{width}"

    def make() -> Case:
        path = exports.torchvision(name)
        feeds = [{"image": pictures(1, height, width, seed)} for seed in range(PICTURES)]
        case = model_case(title, nnc.load(path).compile(), path, *feeds, target=TARGET)
        # Rounding can tip a box over a threshold, so even the peers differ on a rare picture.
        return dataclasses.replace(case, normalise=_by_position, attempts=2)

    return LazyCase(title, make)


def _by_position(detections: list[Array]) -> list[Array]:
    """Detectors sort by score, so rounding alone swaps two boxes whose scores are nearly equal."""
    boxes, *others = detections
    boxes = boxes.reshape(-1, 4)
    order = np.lexsort([sum(others), boxes.sum(1)])
    return [each[order] for each in (boxes, *others)]


def _dinov2(batch: int) -> LazyCase:
    export, feed = partial(exports.pretrained, "dinov2", "script"), pictures(batch, 224, 224)
    return exported_case(f"DINOv2-small, batch {batch}", export, {"image": feed})


def _text(title: str, export: Callable[[], Path], batch: int, length: int) -> LazyCase:
    feed = dict(sentences(batch, length))
    del feed["token_type_ids"]
    return exported_case(f"{title}, batch {batch}, {length} tokens", export, feed)


def _minilm(batch: int, length: int) -> LazyCase:
    name = f"MiniLM, batch {batch}, {length} tokens"
    return exported_case(name, exports.minilm, sentences(batch, length))


def _unet(*sides: int) -> LazyCase:
    export = partial(exports.cached, exports.unet, "script")
    return exported_case(
        f"3-D U-Net, {shape_text(sides)}", export, {"volume": random(1, 1, *sides)}
    )


def _tagger(batch: int, length: int) -> LazyCase:
    export, feed = partial(exports.cached, exports.tagger, "script"), tokens(batch, length)
    return exported_case(f"LSTM tagger, batch {batch}, {length} words", export, {"words": feed})


def _piper(length: int) -> LazyCase:
    return exported_case(f"Piper, {length} phonemes", exports.piper, phonemes(length))


def phonemes(length: int) -> Feed:
    return {
        "input": np.random.default_rng(length).integers(3, 120, (1, length)),
        "input_lengths": np.array([length]),
        # Both scales of noise are zero, so that the runtimes' waveforms can be compared.
        "scales": np.array([0, 1, 0], np.float32),
    }


def pictures(batch: int, height: int, width: int, seed: int = 0) -> np.typing.NDArray[np.float32]:
    """Makes noise that, like a photograph, has most of its energy in large patches."""
    rng, total = np.random.default_rng(seed), np.zeros((batch, 3, height, width), np.float32)
    for cells in (4, 16, 64):
        rows, columns = (np.arange(size) * cells // size for size in (height, width))
        total += rng.random((batch, 3, cells, cells), np.float32)[:, :, rows[:, None], columns] / 3
    return total


def tokens(batch: int, length: int) -> np.typing.NDArray[np.int64]:
    return np.random.default_rng(length).integers(1000, 30000, (batch, length))


def sentences(batch: int, length: int) -> Feed:
    """Makes a padded batch, in which each sentence is one token shorter than the one before."""
    mask = (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)
    ids = tokens(batch, length) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

"""Quantised ONNX models, which nnc and ONNX Runtime load from the same file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nnc
from benchmarks import exports
from benchmarks.harness import Case, LazyCase
from benchmarks.models import pictures, sentences
from benchmarks.runtimes import Feed, onnx_runtime
from nnc.backends.cpu.library import available_isas, chosen_isa

TARGET = 0.9
NETWORKS = {"ResNet-50": "resnet50", "MobileNetV2": "mobilenet_v2"}


def quantized() -> Iterator[LazyCase]:
    text, image = sentences(1, 128), {"image": pictures(1, 224, 224)}
    yield _case("MiniLM, dynamic int8", _published_minilm, exports.minilm, text)
    yield _case("MiniLM, 4 bits", _minilm_in_4_bits, exports.minilm, text)
    for title, name in NETWORKS.items():
        original = partial(exports.torchvision, name)
        yield _case(f"{title}, static int8", partial(_static, name), original, image)


def _case(name: str, small: Callable[[], Path], large: Callable[[], Path], feed: Feed) -> LazyCase:
    """ONNX Runtime cannot be held to an instruction set, so then nnc's float32 is the peer."""

    def make() -> Case:
        ours, exact = (partial(nnc.load(path()).compile().run, feed) for path in (small, large))
        theirs = partial(onnx_runtime(small()), feed)
        _require_accuracy(name, *exact().values(), *ours().values(), *theirs())
        if chosen_isa() == available_isas()[-1]:
            return Case(name, ours, {"ONNX Runtime": theirs}, target=TARGET, tolerance=None)
        return Case(name, ours, {"nnc in float32": exact}, tolerance=None)

    return LazyCase(name, make)


def _require_accuracy(name: str, exact: Any, ours: Any, theirs: Any) -> None:
    """Checks that nnc's answer is about as close to the float32 model's as ONNX Runtime's is.

    The two cannot be compared directly. A value halfway between two codes may be rounded either
    way, and later layers amplify that: ONNX Runtime's own optimisation levels differ by a tenth.
    """
    own, peer = (np.linalg.norm(np.asarray(x) - np.asarray(exact)) for x in (ours, theirs))
    if not own <= 1.25 * peer:
        raise AssertionError(f"{name}: nnc's error is {own / peer:.2f} times ONNX Runtime's")


def _published_minilm() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))


def _minilm_in_4_bits() -> Path:
    """Accuracy level 4 lets ONNX Runtime multiply with integers, which is its fastest way."""

    def save(path: Path) -> None:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(str(exports.minilm()), block_size=32, accuracy_level=4)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))

    return exports.saved_once("minilm-4-bits", save)


def _static(name: str) -> Path:
    def save(path: Path) -> None:
        from onnxruntime import quantization

        feeds = ({"image": pictures(1, 224, 224, seed)} for seed in range(4))

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> Feed | None:
                return next(feeds, None)

        # Preprocessing folds the batch norms, as ONNX Runtime's manual advises.
        quantization.quant_pre_process(exports.torchvision(name), path, skip_symbolic_shape=True)
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(path, path, Reader(), **options)

    return exports.saved_once(f"static-{name}", save)

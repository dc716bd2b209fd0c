"""Real models, from the very ONNX file that the peers run."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import nnc
from benchmarks import exports, networks
from benchmarks.harness import Case, Contender, random

Feed: TypeAlias = Mapping[str, np.typing.NDArray[Any]]
Runner: TypeAlias = Callable[[Feed], Any]
TARGET = 0.7
# More lengths than a plan keeps programs for, as when a long text is generated.
DECODED = range(100, 140)


def imported() -> Iterator[Case]:
    from huggingface_hub import hf_hub_download

    runners = _runners(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), True)
    yield _case("MiniLM, 128 tokens", runners, _sentences(1, 128))
    yield _case("MiniLM, 16 padded sentences of 32 tokens", runners, _sentences(16, 32))
    for exporter in exports.EXPORTERS:
        image = {"image": random(1, 3, 224, 224)}
        for name, architecture in (("ResNet-50", exports.resnet50), ("ViT-B/16", exports.vit)):
            yield _case(
                f"{name} ({exporter})", _runners(exports.cached(architecture, exporter)), image
            )
        runners = _runners(exports.cached(exports.unet, exporter), True)
        yield _case(f"3-D U-Net, 48³ ({exporter})", runners, {"volume": random(1, 1, 48, 48, 48)})
        runners = _runners(exports.cached(exports.gpt2, exporter))
        yield _case(f"GPT-2, a prompt of 64 tokens ({exporter})", runners, _step(0, 64))
        steps = (_step(past, 1) for past in DECODED)
        yield _case(f"GPT-2, a token at a new length ({exporter})", runners, *steps)


def _runners(path: Path, with_openvino: bool = False) -> dict[str, Runner]:
    runners: dict[str, Runner] = {
        "nnc": nnc.load(path).compile().run,
        "ONNX Runtime": functools.partial(networks.session(path).run, None),
    }
    if with_openvino:
        import openvino

        settings = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": nnc.get_num_threads(),
        }
        compiled = openvino.Core().compile_model(path, "CPU", settings)
        runners["OpenVINO"] = lambda feed: compiled(feed).to_tuple()
    return runners


def _case(name: str, runners: Mapping[str, Runner], *feeds: Feed) -> Case:
    """Each call takes the next of `feeds`."""

    def contender(run: Runner) -> Contender:
        turns = itertools.cycle(feeds)
        return lambda: run(next(turns))

    peers = {peer: contender(run) for peer, run in runners.items()}
    return Case(name, peers.pop("nnc"), peers, target=TARGET)


def _tokens(batch: int, length: int) -> np.typing.NDArray[np.int64]:
    return np.random.default_rng(length).integers(1000, 30000, (batch, length))


def _sentences(batch: int, length: int) -> Feed:
    mask = (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)
    ids = _tokens(batch, length) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _step(past: int, length: int) -> Feed:
    names = (f"past.{layer}.{part}" for layer in range(12) for part in ("key", "value"))
    return {
        "input_ids": _tokens(1, length),
        "attention_mask": np.ones((1, past + length), np.int64),
        **{name: random(1, 12, past, 64, seed=seed) for seed, name in enumerate(names)},
    }

"""Memory and the time to the first answer, the arenas' sizes, and the package's size."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

import nnc
from benchmarks import exports, networks
from benchmarks.harness import Case, Unit
from benchmarks.runtimes import Feed
from benchmarks.training import BATCH, SIDE, trainer
from nnc.compiler import arena

MOST_INSTALLED_BYTES = 15e6
ROUNDS = 5
# Each model's title, and the number of tokens in its first request.
MODELS = {"bert": ("BERT-base", 128), "smollm2": ("SmolLM2", 16)}
# ONNX Runtime maps external data into memory, and so treats the two kinds of file differently.
FILES = {"script": "one file", "dynamo": "external data"}
RUNTIMES = ("nnc", "onnxruntime")


def footprint() -> Iterator[Case]:
    for name, (title, tokens) in MODELS.items():
        for exporter, kind in FILES.items():
            yield from _first_answer(f"{title}, {kind}", exports.pretrained(name, exporter), tokens)

    image = {"batch": 8, "height": 224, "width": 224}
    for depth in (18, 50):
        graph = networks.graph_of(networks.resnet(depth), f"resnet{depth}")
        yield _arena(f"ResNet-{depth}", graph.compile(), image)
    text = {"batch_size": 1, "sequence_length": 128}
    yield _arena("MiniLM", nnc.load(exports.minilm()).compile(), text)
    volume = {"batch": 1, "depth": 48, "height": 48, "width": 48}
    yield _arena("3-D U-Net", nnc.load(exports.cached(exports.unet, "script")).compile(), volume)
    plan = trainer(networks.graph_of(networks.resnet(18), "resnet18"))
    yield _arena("ResNet-18 in training", plan, {"batch": BATCH, "height": SIDE, "width": SIDE})

    packages = (nnc, nnc.backends, nnc.commands, nnc.native)
    files = {file.resolve() for each in packages for file in Path(each.__path__[0]).rglob("*.*")}
    installed = sum(file.stat().st_size for file in files)
    yield _case("the package, with its bytecode", installed, "our limit", MOST_INSTALLED_BYTES, 1)


def _first_answer(name: str, path: Path, tokens: int) -> Iterator[Case]:
    costs = functools.cache(lambda: _fresh_processes(path, _first_request(path, tokens)))

    def least(runtime: str, figure: str) -> float:
        return min(each[figure] for each in costs()[runtime])

    for figure, title, target in (
        ("resident", "resident memory", 1),
        ("peak", "peak memory", None),
        ("seconds", "time to the first answer", 0.8),
    ):
        ours, theirs = (functools.partial(least, runtime, figure) for runtime in RUNTIMES)
        is_time = figure == "seconds"
        yield Case(
            f"{name}: {title}",
            ours,
            {"ONNX Runtime": theirs},
            target=target,
            unit=Unit.SECONDS if is_time else Unit.BYTES,
        )


def _first_request(path: Path, tokens: int) -> Feed:
    """One sequence, and for a decoder an empty KV cache."""
    ids = np.arange(1000, 1000 + tokens)[None]
    feed: dict[str, np.typing.NDArray[np.generic]] = {}
    for name, symbol in nnc.load(path).inputs.items():
        if name.startswith("past"):
            feed[name] = np.zeros((1, symbol.shape[1], 0, symbol.shape[3]), np.float32)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **feed}


def _fresh_processes(path: Path, feed: Feed) -> dict[str, list[dict[str, float]]]:
    """Runs the runtimes in turns, and checks that their answers agree."""
    costs: dict[str, list[dict[str, float]]] = {runtime: [] for runtime in RUNTIMES}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(inputs := f"{folder}/inputs.npz", allow_pickle=False, **feed)
        # The first round writes bytecode, as an installation does, and fills the page cache.
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        for runtime in RUNTIMES * (1 + ROUNDS):
            arguments = runtime, path, nnc.get_num_threads(), inputs, f"{folder}/{runtime}.npy"
            command = [sys.executable, "-m", "benchmarks.first_answer", *map(str, arguments)]
            costs[runtime].append(json.loads(subprocess.check_output(command, env=environment)))
        ours, theirs = (np.load(f"{folder}/{runtime}.npy") for runtime in RUNTIMES)
    if not (error := np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) <= 1e-4:
        raise AssertionError(f"{path}: nnc and ONNX Runtime differ by {error:.1e}")
    return {runtime: rounds[1:] for runtime, rounds in costs.items()}


def _arena(name: str, plan: nnc.Plan, sizes: Mapping[str, int]) -> Case:
    schedule = plan.schedule_for(sizes)
    live = arena.peak(schedule.blocks)
    return _case(f"{name}: the arena", schedule.arena_bytes, "live bytes", live, 1 / 1.1)


def _case(name: str, ours: float, baseline: str, theirs: float, target: float) -> Case:
    return Case(name, lambda: ours, {baseline: lambda: theirs}, target=target, unit=Unit.BYTES)

"""Compares the memory that plans use with its lower bound, and measures the package's size.

Weights are counted as a plan reads them. The process holds more, since the graph keeps the
originals beside the packed copies.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

import nnc
from benchmarks import exports, networks
from benchmarks.harness import Case
from benchmarks.training import BATCH, SIDE, trainer
from nnc.compiler import arena

MOST_INSTALLED_BYTES = 15e6


def footprint() -> Iterator[Case]:
    image = {"batch": 8, "height": 224, "width": 224}
    for depth in (18, 50):
        graph = networks.graph_of(networks.resnet(depth), f"resnet{depth}")
        yield from _inference(f"ResNet-{depth}", graph, image)
    text = {"batch_size": 1, "sequence_length": 128}
    yield from _inference("MiniLM", nnc.load(exports.minilm()), text)
    volume = {"batch": 1, "depth": 48, "height": 48, "width": 48}
    yield from _inference("3-D U-Net", nnc.load(exports.cached(exports.unet, "script")), volume)
    plan = trainer(networks.graph_of(networks.resnet(18), "resnet18"))
    yield _arena("ResNet-18 in training", plan, {"batch": BATCH, "height": SIDE, "width": SIDE})

    packages = (nnc, nnc.backends, nnc.commands, nnc.native)
    files = {file.resolve() for each in packages for file in Path(each.__path__[0]).rglob("*.*")}
    installed = sum(file.stat().st_size for file in files)
    yield _case("the package, with its bytecode", installed, "our limit", MOST_INSTALLED_BYTES, 1)


def _inference(name: str, graph: nnc.Graph, sizes: Mapping[str, int]) -> Iterator[Case]:
    plan = graph.compile()
    yield _arena(name, plan, sizes)
    read = sum(
        need.pack.layout.nbytes if need.pack else nnc.empty(*need.symbol.spec).nbytes
        for need in plan.schedule_for(sizes).constants
    )
    own = 4 * nnc.describe(graph, sizes=sizes).parameters
    yield _case(f"{name}: the weights that a plan reads", read, "the parameters", own, 1 / 1.1)


def _arena(name: str, plan: nnc.Plan, sizes: Mapping[str, int]) -> Case:
    schedule = plan.schedule_for(sizes)
    live = arena.peak(schedule.blocks)
    return _case(f"{name}: the arena", schedule.arena_bytes, "live bytes", live, 1 / 1.1)


def _case(name: str, ours: float, baseline: str, theirs: float, target: float) -> Case:
    return Case(name, lambda: ours, {baseline: lambda: theirs}, target=target, returns_bytes=True)

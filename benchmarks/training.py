"""Training steps of ResNet-18, MobileNetV2, a GPT and an LSTM, against eager and compiled PyTorch.

As a script, this prints one contender's peak memory.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import nnc
from benchmarks.harness import Case, Contender, LazyCase, Unit, random, random_size
from nnc import cmd

BATCH, SIDE, RATE, MOMENTUM = 8, 128, 1e-4, 0.9
TARGET = 1.3
PEERS = {"PyTorch": "contiguous_format", "PyTorch channels-last": "channels_last"}


def training() -> Iterator[LazyCase]:
    yield _resnet(BATCH, SIDE)
    yield _mobilenet(BATCH, SIDE)
    yield _gpt(batch=16, context=64, width=128, heads=4, layers=4)
    yield _lstm(steps=64, batch=32, hidden=256)


def drawn(rng: Random) -> Iterator[LazyCase]:
    yield _resnet(rng.randint(4, 24), rng.randint(64, 192))
    yield _mobilenet(rng.randint(4, 24), rng.randint(64, 192))
    heads, context = rng.randint(2, 6), rng.randint(32, 192)
    yield _gpt(rng.randint(4, 24), context, heads * rng.choice([32, 64]), heads, rng.randint(2, 5))
    yield _lstm(rng.randint(16, 100), rng.randint(8, 64), random_size(rng, 64, 768))


def training_memory() -> Iterator[Case]:
    if sys.platform != "linux":
        return
    with _saved_resnet() as model:
        peak = functools.partial(functools.partial, _peak_bytes, BATCH, SIDE)
        peers: dict[str, Contender] = {peer: peak("torch", order) for peer, order in PEERS.items()}
        name = f"ResNet-18 step, batch {BATCH}, {SIDE}×{SIDE}: peak memory beyond imports"
        yield Case(name, peak("nnc", model), peers, target=1, unit=Unit.BYTES)


@contextlib.contextmanager
def _saved_resnet() -> Iterator[str]:
    from benchmarks import networks

    with tempfile.TemporaryDirectory() as folder:
        model = str(Path(folder, "model.yaml"))
        networks.graph_of(networks.resnet(18), "resnet18").save(model)
        yield model


def _resnet(batch: int, side: int) -> LazyCase:
    name = f"ResNet-18 step, batch {batch}, {side}×{side}"

    def make() -> Case:
        from benchmarks import networks

        peers = _classifier_peers(lambda: networks.resnet(18), batch, side)
        with _saved_resnet() as model:
            return Case(name, our_step(model, batch, side), peers, target=TARGET)

    return LazyCase(name, make)


def _mobilenet(batch: int, side: int) -> LazyCase:
    name = f"MobileNetV2 step, batch {batch}, {side}×{side}"

    def make() -> Case:
        import torch

        from benchmarks import networks

        ours, theirs, graph = *map(networks.mobilenet_v2, (nnc.nn, torch.nn)), nnc.Graph()
        ours.load_state_dict(theirs.state_dict())
        graph.output("logits", ours(graph.input("image", ("batch", 3, "height", "width"))))
        step = functools.partial(trainer(graph).run, _images(batch, side))
        peers = _classifier_peers(lambda: copy.deepcopy(theirs), batch, side)
        return Case(name, step, peers, target=TARGET)

    return LazyCase(name, make)


def _gpt(batch: int, context: int, width: int, heads: int, layers: int) -> LazyCase:
    name = f"GPT step, {layers} layers of {width}, batch {batch}×{context}"

    def make() -> Case:
        from benchmarks import eager

        model, windows = eager.gpt(batch, context, width, heads, layers)
        peers = {
            "PyTorch, fused AdamW": eager.their_step(model, heads, windows, fused=True),
            "PyTorch, compiled": eager.their_step(model, heads, windows, fused=True, compiles=True),
        }
        graph = nnc.Graph()
        loss = model.loss(graph.input("windows", ("batch", context + 1), "int64"))
        plan = graph.minimize(loss, cmd.adamw(rate=eager.RATE), clip_norm=1).compile(outputs=loss)
        return Case(name, functools.partial(plan.run, {"windows": windows}), peers, target=TARGET)

    return LazyCase(name, make)


def _lstm(steps: int, batch: int, hidden: int) -> LazyCase:
    """Has no compiled peer, since torch.compile leaves an LSTM to run eagerly."""
    from benchmarks import recurrence

    return recurrence.training_step("LSTM", steps, batch, hidden)


def _classifier_peers(make: Callable[[], Any], batch: int, side: int) -> dict[str, Contender]:
    peers = {peer: _step_of(make(), order, batch, side) for peer, order in PEERS.items()}
    compiled = make()
    compiled.compile(dynamic=False)
    return peers | {"PyTorch, compiled": _step_of(compiled, "channels_last", batch, side)}


def _images(batch: int, side: int) -> dict[str, Any]:
    return {"image": random(batch, 3, side, side), "labels": np.arange(batch)}


def trainer(graph: nnc.Graph, data_parallel: bool = False) -> nnc.Plan:
    labels = graph.input("labels", ("batch",), "int64")
    loss = graph.add(cmd.softmax_crossentropy(), ["logits", labels])
    optimizer = cmd.sgd(RATE, momentum=MOMENTUM)
    return graph.minimize(loss, optimizer, data_parallel=data_parallel).compile(outputs=loss)


def our_step(
    model: str, batch: int = BATCH, side: int = SIDE, data_parallel: bool = False
) -> Contender:
    return functools.partial(trainer(nnc.load(model), data_parallel).run, _images(batch, side))


def their_step(
    order: str, batch: int = BATCH, side: int = SIDE, data_parallel: bool = False
) -> Contender:
    from benchmarks import networks

    return _step_of(networks.resnet(18), order, batch, side, data_parallel)


def _step_of(
    network: Any, order: str, batch: int, side: int, data_parallel: bool = False
) -> Contender:
    import torch

    network = network.train().to(memory_format=getattr(torch, order))
    if data_parallel:
        network = torch.nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    image = torch.from_numpy(random(batch, 3, side, side))
    image = image.contiguous(memory_format=getattr(torch, order))
    optimizer = torch.optim.SGD(network.parameters(), RATE, MOMENTUM)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(image), torch.arange(batch))
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        return loss.detach()

    return step


def _peak_bytes(batch: int, side: int, library: str, argument: str) -> int:
    numbers = map(str, (batch, side, nnc.get_num_threads()))
    command = [sys.executable, "-m", __name__, library, argument, *numbers]
    return int(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def resident_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def _measure_peak_bytes(library: str, argument: str, batch: int, side: int, threads: int) -> int:
    """Returns how far resident memory rises while a model is built and takes three steps.

    Imports are left out, since PyTorch's own code is larger than the memory of a step.
    """
    make: Callable[[str, int, int], Contender] = our_step
    nnc.set_num_threads(threads)
    if library == "torch":
        import torch

        from benchmarks import networks  # noqa: F401

        torch.set_num_threads(threads)
        torch.optim.SGD([torch.zeros(1)])  # the first optimiser triggers many more imports
        make = their_step
    before = resident_bytes("VmRSS")
    step = make(argument, batch, side)
    for _ in range(3):
        step()
    return resident_bytes("VmHWM") - before


if __name__ == "__main__":
    print(_measure_peak_bytes(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])))

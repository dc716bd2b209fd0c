"""A training step of ResNet-18. As a script, this prints one contender's peak memory."""

from __future__ import annotations

import functools
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random

import numpy as np

import nnc
from benchmarks.harness import Case, Contender, random
from nnc import cmd

BATCH, SIDE, RATE, MOMENTUM = 8, 128, 1e-4, 0.9
PEERS = {"PyTorch": "contiguous_format", "PyTorch channels-last": "channels_last"}


def training() -> Iterator[Case]:
    return _cases(BATCH, SIDE)


def drawn(rng: Random) -> Iterator[Case]:
    return _cases(rng.randint(4, 24), rng.randint(64, 192))


def _cases(batch: int, side: int) -> Iterator[Case]:
    from benchmarks import networks

    name = f"ResNet-18 step, batch {batch}, {side}×{side}"
    with tempfile.TemporaryDirectory() as folder:
        model = str(Path(folder, "model.yaml"))
        networks.graph_of(networks.resnet(18), "resnet18").save(model)
        peers = {peer: their_step(order, batch, side) for peer, order in PEERS.items()}
        yield Case(name, our_step(model, batch, side), peers, target=1.5)
        if sys.platform == "linux":
            peak = functools.partial(functools.partial, _peak_bytes, batch, side)
            peers = {peer: peak("torch", order) for peer, order in PEERS.items()}
            name += ": peak memory beyond imports"
            yield Case(name, peak("nnc", model), peers, target=1, returns_bytes=True)


def trainer(graph: nnc.Graph, data_parallel: bool = False) -> nnc.Plan:
    labels = graph.input("labels", ("batch",), "int64")
    loss = graph.add(cmd.softmax_crossentropy(), ["logits", labels])
    optimizer = cmd.sgd(RATE, momentum=MOMENTUM)
    return graph.minimize(loss, optimizer, data_parallel=data_parallel).compile(outputs=loss)


def our_step(
    model: str, batch: int = BATCH, side: int = SIDE, data_parallel: bool = False
) -> Contender:
    feed = {"image": random(batch, 3, side, side), "labels": np.arange(batch)}
    return functools.partial(trainer(nnc.load(model), data_parallel).run, feed)


def their_step(
    order: str, batch: int = BATCH, side: int = SIDE, data_parallel: bool = False
) -> Contender:
    import torch

    from benchmarks import networks

    network = networks.resnet(18).train().to(memory_format=getattr(torch, order))  # type: ignore[call-overload]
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

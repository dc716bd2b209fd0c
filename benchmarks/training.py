"""A training step of ResNet-18. As a script, this prints one contender's peak memory."""

from __future__ import annotations

import functools
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import nnc
from benchmarks.harness import Case, Contender, random
from nnc import cmd

BATCH, SIDE, RATE, MOMENTUM = 8, 128, 1e-4, 0.9
NAME = f"ResNet-18 step, batch {BATCH}, {SIDE}x{SIDE}"
PEERS = {"PyTorch": "contiguous_format", "PyTorch channels-last": "channels_last"}


def training() -> Iterator[Case]:
    from benchmarks import networks

    with tempfile.TemporaryDirectory() as folder:
        model = str(Path(folder, "model.yaml"))
        networks.graph_of(networks.resnet(18), "resnet18").save(model)
        peers = {name: their_step(order) for name, order in PEERS.items()}
        yield Case(NAME, our_step(model), peers, target=1)
        if sys.platform == "linux":
            ours = functools.partial(_peak_bytes, "nnc", model)
            peers = {
                n: functools.partial(_peak_bytes, "torch", order) for n, order in PEERS.items()
            }
            yield Case(f"{NAME}: peak memory beyond imports", ours, peers, target=1, weighs=True)


def our_step(model: str, data_parallel: bool = False) -> Contender:
    graph = nnc.load(model)
    labels = graph.input("labels", ("batch",), "int64")
    loss = graph.add(cmd.softmax_crossentropy(), ["logits", labels])
    optimizer = cmd.sgd(RATE, momentum=MOMENTUM)
    plan = graph.minimize(loss, optimizer, data_parallel=data_parallel).compile(outputs=loss)
    feed = {"image": random(BATCH, 3, SIDE, SIDE), "labels": np.arange(BATCH)}
    return functools.partial(plan.run, feed)


def their_step(order: str, data_parallel: bool = False) -> Contender:
    import torch

    from benchmarks import networks

    network = networks.resnet(18).train().to(memory_format=getattr(torch, order))  # type: ignore[call-overload]
    if data_parallel:
        network = torch.nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    image = torch.from_numpy(random(BATCH, 3, SIDE, SIDE))
    image = image.contiguous(memory_format=getattr(torch, order))
    optimizer = torch.optim.SGD(network.parameters(), RATE, MOMENTUM)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(image), torch.arange(BATCH))
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        return loss.detach()

    return step


def _peak_bytes(library: str, argument: str) -> int:
    command = [sys.executable, "-m", __name__, library, argument, str(nnc.get_num_threads())]
    return int(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def _resident_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def _weigh(library: str, argument: str, threads: str) -> int:
    """From before the model is made. PyTorch's own code would otherwise outweigh the step."""
    make: Callable[[str], Contender] = our_step
    nnc.set_num_threads(int(threads))
    if library == "torch":
        import torch

        from benchmarks import networks  # noqa: F401

        torch.set_num_threads(int(threads))
        torch.optim.SGD([torch.zeros(1)])  # the first optimiser imports much more
        make = their_step
    before = _resident_bytes("VmRSS")
    step = make(argument)
    for _ in range(3):
        step()
    return _resident_bytes("VmHWM") - before


if __name__ == "__main__":
    print(_weigh(*sys.argv[1:]))

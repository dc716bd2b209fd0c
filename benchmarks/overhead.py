"""Fixed overheads: one call, a graph of tiny nodes, importing nnc, and a cold start."""

from __future__ import annotations

import compileall
import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

import nnc
from benchmarks import networks
from benchmarks.harness import Case, Contender, random
from benchmarks.runtimes import onnx_runtime
from nnc import cmd


def overhead() -> Iterator[Case]:
    a, b, y = (nnc.tensor(random(4, seed=seed)) for seed in range(3))
    ta, tb, ty = (torch.tensor(operand.numpy()) for operand in (a, b, y))
    add = cmd.add()
    yield Case(
        "cmd_exec on four floats",
        lambda: nnc.cmd_exec(add, [a, b], [y]),
        {"PyTorch": lambda: torch.add(ta, tb, out=ty)},
        target=1,
    )
    yield Case("a + b on four floats", lambda: a + b, {"PyTorch": lambda: ta + tb}, target=1)
    yield Case("a * 0.5 on four floats", lambda: a * 0.5, {"PyTorch": lambda: ta * 0.5}, target=1)
    yield Case("a slice of four floats", lambda: a[1:3], {"PyTorch": lambda: ta[1:3]})
    # Compile the bytecode first: an installed package has it, but a checkout may not.
    for package in (nnc, nnc.commands, nnc.backends, nnc.native):
        compileall.compile_dir(package.__path__[0], quiet=1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield _tiny_graph(folder)
        yield Case(
            "import", _process("import nnc"), {"ONNX Runtime": _process("import onnxruntime")}
        )
        yield _cold_start(folder)


class _Chain(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for _ in range(50):
            y = torch.tanh(y + x)
        return y


def _tiny_graph(folder: Path) -> Case:
    graph, image = nnc.Graph(), random(4)
    y = x = graph.input("image", (4,))
    for _ in range(50):
        y = graph.add(cmd.tanh(), [graph.add(cmd.add(), [y, x])])
    graph.output("y", y)
    peer = onnx_runtime(networks.export(_Chain(), torch.from_numpy(image), folder / "chain.onnx"))
    return Case(
        "100 nodes on four floats",
        functools.partial(graph.compile().run, {"image": nnc.from_numpy(image)}),
        {"ONNX Runtime": functools.partial(peer, {"image": image})},
    )


def _cold_start(folder: Path) -> Case:
    network, image = networks.resnet(18), random(1, 3, 224, 224)
    networks.graph_of(network, "resnet18").save(folder / "model.yaml")
    networks.export(network, torch.from_numpy(image), folder / "model.onnx")
    np.save(folder / "image.npy", image)
    start = "import sys, numpy; feed = {'image': numpy.load(sys.argv[1] + '/image.npy')}; "
    ours = "import nnc; y = nnc.load(sys.argv[1] + '/model.yaml').compile().run(feed)['logits']"
    theirs = (
        "from onnxruntime import InferenceSession; "
        "y, = InferenceSession(sys.argv[1] + '/model.onnx').run(None, feed)"
    )
    report = "; print(*numpy.ravel(y))"
    return Case(
        "cold process to ResNet-18's first answer",
        _process(start + ours + report, folder),
        {"ONNX Runtime": _process(start + theirs + report, folder)},
        target=1,
    )


def _process(code: str, *arguments: Path) -> Contender:
    def run() -> np.typing.NDArray[np.float64]:
        printed = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
        return np.array(printed.split(), float)

    return run

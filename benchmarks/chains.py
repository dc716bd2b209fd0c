"""Element-wise fusion, compared with PyTorch and with the same graph left unfused."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import nnc
from benchmarks.harness import Case, random
from nnc import cmd


def chains() -> Iterator[Case]:
    for shape in ((256, 768), (4096, 1024)):
        yield _case("relu backward of a sum", shape, _masked_sum, _torch_masked_sum)
        yield _case("gated sum", shape, _gated, lambda a, b, c: torch.sigmoid(a) * b.tanh() + c)


def _masked_sum(graph: nnc.Graph) -> Any:
    return graph.add(cmd.relu().backward, [graph.add(cmd.add(), ["a", "b"]), None, "c"])


def _torch_masked_sum(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> Any:
    return torch.ops.aten.threshold_backward(a + b, c, 0)


def _gated(graph: nnc.Graph) -> Any:
    factors = [graph.add(cmd.sigmoid(), ["a"]), graph.add(cmd.tanh(), ["b"])]
    return graph.add(cmd.add(), [graph.add(cmd.mul(), factors), "c"])


def _case(
    name: str, shape: tuple[int, ...], build: Callable[[nnc.Graph], Any], peer: Callable[..., Any]
) -> Case:
    graph, feed = nnc.Graph(), {key: random(*shape, seed=seed) for seed, key in enumerate("abc")}
    for key in feed:
        graph.input(key, shape)
    graph.output("y", build(graph))
    tensors = {key: nnc.from_numpy(array) for key, array in feed.items()}
    return Case(
        f"{name} {'×'.join(map(str, shape))}",
        functools.partial(graph.compile().run, tensors),
        {
            "PyTorch": functools.partial(peer, *map(torch.from_numpy, feed.values())),
            "nnc unfused": functools.partial(graph.compile(optimize=False).run, tensors),
        },
        nbytes=4 * feed["a"].nbytes,
        # Data that fits in the caches gains little from fusion, so it has no target.
        target=1.0 if feed["a"].nbytes > 8 << 20 else None,
    )

"""A compiled module against the same network as a graph file."""

from __future__ import annotations

import functools
import runpy
from collections.abc import Iterator

import nnc
from benchmarks.harness import Case, random
from benchmarks.networks import EXAMPLES

# Both run the same steps, so this leaves room only for noise and the cost of the call.
TARGET = 0.95


def modules() -> Iterator[Case]:
    net = runpy.run_path(str(EXAMPLES / "resnet.py"))["ResNet18"]().eval()
    plan = nnc.load(EXAMPLES / "resnet18.yaml", weights=net.state_dict()).compile()
    for batch in (1, 8):
        image = nnc.from_numpy(random(batch, 3, 224, 224))
        ours = functools.partial(nnc.compile(net), image)
        peers = {"nnc from YAML": functools.partial(plan.run, {"image": image})}
        yield Case(f"ResNet-18 of nnc.nn, batch {batch}", ours, dict(peers), target=TARGET)

"""Compares nnc on a GPU with PyTorch and with the copy bandwidth. Every call is synchronous.

The exit status is 1 for a wrong result or an error, and otherwise 3 if a speed target is missed.
"""

from __future__ import annotations

import argparse
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import nnc
from benchmarks import networks
from benchmarks.harness import Case, Contender
from benchmarks.tables import report
from nnc import cmd

WRONG, SLOW = 1, 3


class Bench:
    def __init__(self, device: str, shrink: int) -> None:
        self.device, self.shrink = device, shrink

    def random(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype)

    def synchronous(
        self, function: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Contender:
        def call() -> Any:
            result = function(*arguments, **options)
            if self.device != "cpu":
                torch.cuda.synchronize()
            return result

        return call

    def ours(self, command: nnc.Command, inputs: Sequence[torch.Tensor]) -> Contender:
        tensors = list(map(nnc.from_dlpack, inputs))
        return functools.partial(
            nnc.cmd_exec, command, tensors, list(nnc.cmd_exec(command, tensors))
        )

    def gemm(self) -> Iterator[Case]:
        for dtype, tolerance in ((torch.float32, 1e-4), (torch.float16, 2e-3)):
            for batch, size in (((), 1024), ((), 4096), ((64,), 512)):
                shape = (*batch, size // self.shrink, size // self.shrink)
                a, b, y = (self.random(*shape, dtype=dtype) for _ in range(3))
                yield Case(
                    f"{'×'.join(map(str, shape))} {dtype}",
                    self.ours(cmd.gemm(transpose_b=True), [a, b]),
                    {"PyTorch": self.synchronous(torch.matmul, a, b.mT, out=y)},
                    flops=2 * y.numel() * shape[-1],
                    target=0.95,
                    tolerance=tolerance,
                )

    def bandwidth(self) -> Iterator[Case]:
        """Memory-bound commands, on operands so large that caches and launch time do not matter."""
        rows = 32768 // self.shrink**2
        x, other = self.random(rows, 8192), self.random(rows, 8192)
        y, half = torch.empty_like(x), x.half()
        indices = torch.randperm(rows, device=self.device)
        work = {
            "add": (cmd.add(), [x, other], functools.partial(torch.add, out=y), 3),
            "tanh": (cmd.tanh(), [x], functools.partial(torch.tanh, out=y), 2),
            "relu of float16": (cmd.relu(), [half], torch.relu, 1),
            "index_select": (
                cmd.index_select(),
                [x, indices],
                lambda x, i: x.index_select(0, i),
                2,
            ),
            "sum of all": (cmd.reduce_sum(), [x], torch.sum, 1),
            "sum of each column": (cmd.reduce_sum(0), [x], lambda x: x.sum(0), 1),
            "max of each row": (cmd.reduce_max(1), [x], lambda x: x.amax(1), 1),
        }
        spare = torch.empty(2, 3 * x.nbytes // 2, dtype=torch.uint8, device=self.device)
        for name, (command, inputs, by_torch, passes) in work.items():
            ours, nbytes = self.ours(command, inputs), passes * x.nbytes
            yield Case(
                name,
                ours,
                {"PyTorch": self.synchronous(by_torch, *inputs)},
                nbytes=nbytes,
                tolerance=1e-3,
            )
            copy = self.synchronous(spare[0, : nbytes // 2].copy_, spare[1, : nbytes // 2])
            yield Case(
                f"{name}, beside a copy",
                ours,
                {"copy": copy},
                nbytes=nbytes,
                target=0.8,
                tolerance=None,
            )

    def models(self) -> Iterator[Case]:
        for depth, batch in ((18, 1), (50, 1), (50, max(32 // self.shrink**2, 2))):
            network = networks.resnet(depth)
            plan = networks.graph_of(network, f"resnet{depth}").compile(self.device)
            image = self.random(batch, 3, 224, 224)
            yield Case(
                f"ResNet-{depth}, batch {batch}",
                functools.partial(plan.run, {"image": nnc.from_dlpack(image)}),
                {
                    "PyTorch": self.synchronous(
                        torch.inference_mode()(network.to(self.device)), image
                    )
                },
                target=1 if (depth, batch) == (50, 1) else None,
            )


def run(families: Sequence[Callable[[], Iterator[Case]]]) -> int:
    """Runs every family, and returns the exit status. A failing case does not stop the others."""
    is_wrong = is_slow = False
    for family in families:
        cases = family()
        while True:
            try:
                is_slow |= report(family.__name__, cases).misses > 0
                break
            except Exception as error:
                # The loop starts a new table with the remaining cases. If the family's generator
                # itself raised, none remain.
                traceback.print_exc()
                print(f"WRONG in {family.__name__}: {error}", flush=True)
                is_wrong = True
    return WRONG if is_wrong else SLOW if is_slow else 0


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="'cpu' rehearses on small operands")
    device = parser.parse_args().device
    # PyTorch convolves in TF32 unless told not to.
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    name = "rehearsal on the CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"{name}; torch {torch.__version__}")
    bench = Bench(device, shrink=16 if device == "cpu" else 1)
    return run([bench.gemm, bench.bandwidth, bench.models])


if __name__ == "__main__":
    sys.exit(main())

"""Compares nnc on a GPU with PyTorch and with the copy bandwidth. Every call is synchronous.

PyTorch keeps its own defaults, under which it convolves in TF32. nnc's convolutional networks are
therefore allowed TF32 too.

The exit status is 1 for a wrong result or an error, and otherwise 3 if a speed target is missed.
"""

from __future__ import annotations

import argparse
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

import nnc
from benchmarks import budget_models, networks, transformer_peers
from benchmarks.harness import Case, Contender
from benchmarks.tables import report
from nnc import cmd

WRONG, SLOW = 1, 3
RATE, VOCABULARY = 1e-5, 30522
# TF32 keeps 10 bits of each factor.
TF32_TOLERANCE = 1e-2


class Bench:
    def __init__(self, device: str, shrink: int) -> None:
        self.device, self.shrink = device, shrink
        self.convolver = None if device == "cpu" else "cuda:tf32"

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
        for dtype, tolerance in (
            (torch.float32, 1e-4),
            (torch.float16, 2e-3),
            (torch.bfloat16, 1e-2),
        ):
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
            plan = networks.graph_of(network, f"resnet{depth}").compile(
                self.device, backend=self.convolver
            )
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
                tolerance=TF32_TOLERANCE,
            )

    def transformer(self) -> Iterator[Case]:
        """BERT-base with random weights: its forward pass, and its AdamW step."""
        layers, batch, length = (12, 32, 512) if self.shrink == 1 else (1, 2, 32)
        ids = torch.randint(2, (3, batch, length), device=self.device)
        feed = dict(zip(("words", "types", "positions"), ids, strict=True))
        feed["words"] = torch.randint(VOCABULARY // self.shrink, ids.shape[1:], device=self.device)
        feed["mask"] = torch.rand(batch, length, device=self.device) > 0.1
        for dtype, tolerance in ((torch.float32, 1e-3), (torch.bfloat16, 5e-2)):
            peer = transformer_peers.Weights(self.device, dtype)
            graph = budget_models.bert_graph(
                peer.make, layers, vocabulary=VOCABULARY // self.shrink
            )
            forward = functools.partial(transformer_peers.bert, peer, layers, feed)
            name, inputs = f"BERT, {batch}×{length} {dtype}", _lent(feed)
            plan = graph.compile(self.device)
            theirs = self.synchronous(torch.inference_mode()(forward))
            yield Case(
                name, functools.partial(plan.run, inputs), {"PyTorch": theirs}, tolerance=tolerance
            )

            labels = torch.randint(2, (batch,), device=self.device)
            plan = budget_models.training_step(graph, cmd.adamw(rate=RATE), self.device)
            optimizer = torch.optim.AdamW([each.requires_grad_() for each in peer.values()], RATE)
            yield Case(
                f"{name}, AdamW step",
                functools.partial(plan.run, inputs | _lent({"labels": labels})),
                {"PyTorch": self.synchronous(_step, forward, labels, optimizer)},
                tolerance=tolerance,
            )

    def generation(self) -> Iterator[Case]:
        """A decoder with SmolLM2-135M's sizes and random weights, which is fed fixed tokens."""
        layers, prompt, count = (30, 128, 64) if self.shrink == 1 else (2, 8, 3)
        shapes = budget_models.llama_shapes(layers, vocabulary=49152 // self.shrink)
        peer = transformer_peers.Weights(self.device, torch.bfloat16)
        weights = {name: peer.make(name, shape) for name, shape in shapes.items()}
        graph = nnc.load(
            networks.EXAMPLES / "llama.yaml", weights=weights, arguments={"layers": layers}
        )
        ids = torch.randint(1000, (1, prompt + count))
        pieces = [ids[:, :prompt], *ids[:, prompt:].split(1, dim=1)]

        def ours(plan: nnc.Plan) -> Any:
            session = plan.session()
            return [session.run({"input_ids": x.numpy()})["logits"].to("cpu") for x in pieces][-1]

        @torch.inference_mode()
        def theirs() -> Any:
            decoder = transformer_peers.Llama(peer, layers)
            return [decoder(x.to(self.device)).cpu() for x in pieces][-1]

        name = f"{count} tokens after {prompt}"
        generate = functools.partial(ours, graph.compile(self.device))
        yield Case(f"{name}, bfloat16", generate, {"PyTorch": theirs}, target=1, tolerance=0.1)
        generate = functools.partial(ours, nnc.quantize(graph, "int4").compile(self.device))
        yield Case(f"{name}, int4 beside bfloat16", generate, {"PyTorch": theirs}, tolerance=None)

    def training(self) -> Iterator[Case]:
        batch, side = (32, 224) if self.shrink == 1 else (4, 64)
        network = networks.resnet(50)
        graph, sgd = networks.graph_of(network, "resnet50"), cmd.sgd(RATE, momentum=0.9)
        plan = budget_models.training_step(graph, sgd, self.device, self.convolver)
        image, labels = self.random(batch, 3, side, side), torch.arange(batch, device=self.device)
        forward = functools.partial(network.to(self.device).train(), image)
        optimizer = torch.optim.SGD(network.parameters(), RATE, 0.9)
        yield Case(
            f"ResNet-50, batch {batch}, SGD step",
            functools.partial(plan.run, _lent({"image": image, "labels": labels})),
            {"PyTorch": self.synchronous(_step, forward, labels, optimizer)},
            tolerance=TF32_TOLERANCE,
        )


def _lent(tensors: Mapping[str, torch.Tensor]) -> dict[str, nnc.Tensor]:
    return {name: nnc.from_dlpack(each) for name, each in tensors.items()}


def _step(
    forward: Callable[[], torch.Tensor], labels: torch.Tensor, optimizer: torch.optim.Optimizer
) -> torch.Tensor:
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(forward(), labels)
    loss.backward()  # type: ignore[no-untyped-call]
    optimizer.step()
    return loss.detach()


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
    name = "rehearsal on the CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"{name}; torch {torch.__version__}")
    bench = Bench(device, shrink=16 if device == "cpu" else 1)
    return run(
        [
            bench.gemm,
            bench.bandwidth,
            bench.models,
            bench.transformer,
            bench.generation,
            bench.training,
        ]
    )


if __name__ == "__main__":
    sys.exit(main())

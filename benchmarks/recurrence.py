"""Recurrent layers: imported taggers, single layers, and training steps."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch

import nnc
from benchmarks.harness import Case, LazyCase, random, random_size
from benchmarks.runtimes import model_case
from nnc import cmd

WORDS, FEATURES, HIDDEN, TAGS, LENGTH, RATE = 5000, 128, 256, 17, 50, 1e-3


def recurrence() -> Iterator[Case | LazyCase]:
    for kind in ("LSTM", "GRU"):
        for exporter in ("TorchScript", "dynamo", "packed"):
            yield from _taggers(kind, exporter)
    yield _layer("LSTM", 100, 1, 640, 256, bidirectional=True)  # as in Kokoro's text encoder
    yield _layer("LSTM", 100, 1, 128, 128)
    yield _layer("LSTM", 100, 32, 256, 256)
    yield training_step("GRU", 64, 32, 256)


def drawn(rng: Random) -> Iterator[Case | LazyCase]:
    for kind in ("LSTM", "GRU", "RNN"):
        steps, batch = random_size(rng, 8, 200), random_size(rng, 1, 64)
        features, hidden = (random_size(rng, 32, 768) for _ in range(2))
        yield _layer(kind, steps, batch, features, hidden, bidirectional=rng.random() < 0.5)
        yield training_step(kind, steps, batch, hidden)


class _Tagger(torch.nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(WORDS, FEATURES)
        layers = getattr(torch.nn, kind)
        self.layers = layers(FEATURES, HIDDEN, 2, batch_first=True, bidirectional=True)
        self.head = torch.nn.Linear(2 * HIDDEN, TAGS)

    def forward(self, words: torch.Tensor, lengths: torch.Tensor | None = None) -> Any:
        x, rnn = self.embedding(words), torch.nn.utils.rnn
        if lengths is None:
            return self.head(self.layers(x)[0])
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.head(rnn.pad_packed_sequence(self.layers(packed)[0], batch_first=True)[0])


def _taggers(kind: str, exporter: str) -> Iterator[Case]:
    def feed(batch: int) -> dict[str, Any]:
        rng = np.random.default_rng(batch)
        words = {"words": rng.integers(WORDS, size=(batch, LENGTH))}
        lengths = np.append(LENGTH, rng.integers(5, LENGTH, batch - 1))
        return words | {"lengths": lengths} if exporter == "packed" else words

    example = feed(3)
    axes = {name: dict(enumerate(("batch", "length")[: x.ndim])) for name, x in example.items()}
    options: Any = {"dynamic_shapes" if exporter == "dynamo" else "dynamic_axes": axes}
    with tempfile.TemporaryDirectory() as folder:
        path, inputs = Path(folder, "tagger.onnx"), tuple(map(torch.from_numpy, example.values()))
        with warnings.catch_warnings(action="ignore"):
            options |= {"input_names": list(axes), "dynamo": exporter == "dynamo", "verbose": False}
            torch.onnx.export(_Tagger(kind).eval(), inputs, path, **options)
        plan = nnc.load(path).compile()
        for batch in (1, 32):
            name = f"{kind} tagger ({exporter}), batch {batch}"
            yield model_case(name, plan, path, feed(batch), target=1.1)


def _pair(kind: str, *sizes: int, **options: bool) -> tuple[Any, Any]:
    """The same layers in nnc and in PyTorch."""
    ours, theirs = (getattr(library.nn, kind)(*sizes, **options) for library in (nnc, torch))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def _layer(
    kind: str, steps: int, batch: int, features: int, hidden: int, bidirectional: bool = False
) -> Case:
    ours, theirs = _pair(kind, features, hidden, bidirectional=bidirectional)
    graph, x = nnc.Graph(), random(steps, batch, features)
    graph.output("y", ours(graph.input("x", ("steps", "batch", features)))[0])
    plan, theirs = graph.compile(), theirs.requires_grad_(False)
    return Case(
        f"{'bidirectional ' * bidirectional}{kind}, {steps} steps, batch {batch}, "
        f"{features} to {hidden} units",
        lambda: plan.run({"x": x}),
        {"PyTorch": lambda: theirs(torch.from_numpy(x))[0]},
        nnc.describe(plan, {"x": x}).flops or 0,
    )


def training_step(kind: str, steps: int, batch: int, hidden: int) -> LazyCase:
    name = f"2-layer {kind}'s training step, {steps} steps, batch {batch}, {hidden} units"
    return LazyCase(name, lambda: _training_case(name, kind, steps, batch, hidden))


def _training_case(name: str, kind: str, steps: int, batch: int, hidden: int) -> Case:
    ours, theirs = _pair(kind, hidden, hidden, 2)
    feed = {"x": random(steps, batch, hidden), "wanted": random(steps, batch, hidden, seed=1)}
    graph = nnc.Graph()
    x, wanted = (graph.input(name, ("steps", "batch", hidden)) for name in feed)
    loss = nnc.nn.MSELoss()(ours(x)[0], wanted)
    plan = graph.minimize(loss, cmd.sgd(RATE)).compile(outputs=loss)
    optimizer = torch.optim.SGD(theirs.parameters(), RATE)

    def their_step() -> torch.Tensor:
        x, wanted = map(torch.from_numpy, feed.values())
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(theirs(x)[0], wanted)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        return loss.detach()

    return Case(name, lambda: plan.run(feed), {"PyTorch": their_step}, target=1.3)

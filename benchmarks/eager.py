"""An eager training step of the GPT in examples/gpt.py, written with each library's own modules."""

from __future__ import annotations

import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import nnc
from benchmarks.harness import Case, Contender
from nnc import cmd

VOCABULARY, RATE = 96, 2e-3
# A round holds only two steps, so five would leave to chance who meets a quiet moment of the host.
ROUNDS = 30


def eager() -> Iterator[Case]:
    """The example's own sizes, and sizes so small that the overhead of each operation dominates."""
    yield _case(batch=16, context=64, width=128, heads=4, layers=4)
    yield _case(batch=2, context=16, width=32, heads=2, layers=4)


def drawn(rng: Random) -> Iterator[Case]:
    heads = rng.randint(1, 6)
    width = heads * rng.choice([16, 24, 32])
    yield _case(rng.randint(1, 24), rng.randint(8, 96), width, heads, rng.randint(1, 5))


def gpt(batch: int, context: int, width: int, heads: int, layers: int) -> tuple[Any, Any]:
    """Returns the example's model and a batch for it."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/gpt.py"))
    model = example["GPT"](VOCABULARY, context, width, heads, layers)
    return model, np.random.default_rng(0).integers(VOCABULARY, size=(batch, context + 1))


def _case(batch: int, context: int, width: int, heads: int, layers: int) -> Case:
    model, windows = gpt(batch, context, width, heads, layers)
    peers = {
        "PyTorch": their_step(model, heads, windows, fused=False),
        "PyTorch, fused AdamW": their_step(model, heads, windows, fused=True),
    }
    name = f"GPT step, {layers} layers of {width}, batch {batch}×{context}"
    return Case(name, our_step(model, windows), peers, target=1, rounds=ROUNDS)


def our_step(model: Any, windows: Any) -> Contender:
    optimizer, batch = nnc.Optimizer(model, cmd.adamw(rate=RATE), clip_norm=1), nnc.tensor(windows)

    def step() -> Any:
        loss, gradients = nnc.value_and_grad(type(model).loss)(model, batch)
        optimizer.step(gradients)
        return loss

    return step


def their_step(
    ours: Any, heads: int, windows: Any, fused: bool, compiles: bool = False
) -> Contender:
    import torch

    model, logits_of = _their_model(ours, heads)
    model.load_state_dict({k: torch.tensor(x.numpy()) for k, x in ours.state_dict().items()})
    parameters, batch = list(model.parameters()), torch.from_numpy(windows)
    optimizer = torch.optim.AdamW(parameters, RATE, fused=fused)
    logits_of = torch.compile(logits_of, dynamic=False) if compiles else logits_of

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        logits = logits_of(batch[:, :-1])
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(parameters, 1, foreach=fused)
        optimizer.step()
        return loss.detach()

    return step


def _their_model(ours: Any, heads: int) -> tuple[Any, Callable[[Any], Any]]:
    """The modules, under our names, and their forward, which calls PyTorch's flash attention."""
    from torch import nn

    context, width = ours.positions.weight.shape

    def block() -> nn.Module:
        mlp = (
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )
        attention = nn.MultiheadAttention(width, heads)
        return nn.ModuleDict(
            {"norm": nn.LayerNorm(width), "attention": attention, "mlp": nn.Sequential(*mlp)}
        )

    model: Any = nn.Module()
    model.tokens, model.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(context, width)
    model.blocks = nn.ModuleList(block() for _ in ours.blocks)
    model.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def attend(layer: Any, x: Any) -> Any:
        """Is faster than the layer's own forward, which copies to put the batch second."""
        joint: Any = nn.functional.linear(x, layer.in_proj_weight, layer.in_proj_bias)
        q, k, v = (y.unflatten(2, (heads, -1)).transpose(1, 2) for y in joint.split(width, 2))
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return layer.out_proj(y.transpose(1, 2).flatten(2))

    def forward(ids: Any) -> Any:
        x = model.tokens(ids) + model.positions.weight[: ids.shape[1]]
        for each in model.blocks:
            x = x + attend(each.attention, each.norm(x))
            x = x + each.mlp(x)
        return model.head(x)

    return model, forward

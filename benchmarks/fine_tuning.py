"""Fine-tuning MiniLM in full and with LoRA, and recomputation in a transformer of 12 layers.

As a script, this prints one contender's peak memory.
"""

from __future__ import annotations

import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import nnc
from benchmarks.harness import Case, Contender, Unit, random
from benchmarks.training import resident_bytes
from nnc import cmd, nn
from nnc.core.dtypes import Array

BATCH, TOKENS, RATE, RANK, ALPHA = 16, 64, 1e-5, 8, 16
SHORTEST = 32
ADAPTED = ("query", "value")
METHODS = ("in full", "with LoRA")
PEERS = {"PyTorch": "plain", "PyTorch, fused AdamW": "fused"}


def fine_tuning() -> Iterator[Case]:
    from benchmarks import exports

    model = str(exports.minilm())
    with tempfile.TemporaryDirectory() as folder:
        for method in METHODS:
            name = f"MiniLM step {method}, {BATCH}×{TOKENS} tokens"
            weights = str(Path(folder, f"{method}.safetensors"))
            nnc.save_weights(weights, _by_module(_classifier(model, method)))
            peers = {peer: their_step(weights, form) for peer, form in PEERS.items()}
            yield Case(name, our_step(model, method), peers, target=1.5)
            # Padding has no gradient, and nnc skips it. This shows how much of the gain that is.
            whole = {peer: their_step(weights, form, TOKENS) for peer, form in PEERS.items()}
            yield Case(f"{name}, no padding", our_step(model, method, TOKENS), whole)
            if sys.platform == "linux":
                peak = functools.partial(functools.partial, _peak_bytes)
                peers = {peer: peak("torch", weights, form) for peer, form in PEERS.items()}
                name += ": peak memory beyond imports"
                yield Case(name, peak("nnc", model, method), peers, target=1, unit=Unit.BYTES)
    yield from _recomputation()


def our_step(model: str, method: str, shortest: int = SHORTEST) -> Contender:
    trainer = _classifier(model, method).minimize("loss", cmd.adamw(rate=RATE))
    return functools.partial(trainer.compile(outputs="loss").run, _feed(shortest))


def their_step(weights: str, form: str, shortest: int = SHORTEST) -> Contender:
    from benchmarks import bert_peer

    return bert_peer.step(weights, _feed(shortest), RATE, ALPHA / RANK, is_fused=form == "fused")


def _classifier(model: str, method: str) -> nnc.Graph:
    g = nnc.load(model)
    logits = g["last_hidden_state"][:, 0] @ g.parameter("head.weight", random(384, 2) / 20)
    g.output("loss", cmd.softmax_crossentropy()(logits, g.input("labels", ["batch_size"], "int64")))
    patterns = [f"*.{name}.weight" for name in ADAPTED]
    return g if method == METHODS[0] else nnc.lora(g, patterns, RANK, ALPHA, train="head.*")


def _by_module(g: nnc.Graph) -> dict[str, nnc.Tensor]:
    """The parameters under PyTorch's names, which the exporter has dropped for most matrices."""
    names = {
        name: (name, *variable.aliases) for name in g.parameters if (variable := g[name].variable)
    }
    weights = {}
    for name, value in g.parameters.items():
        stem, dot, rest = name.partition(".lora_")
        module = next(each for each in names[stem] if each.endswith((".weight", ".bias")))
        weights[module + dot + rest] = value
    return weights


def _feed(shortest: int) -> dict[str, Array]:
    ids = np.random.default_rng(0).integers(1000, 30000, (BATCH, TOKENS))
    mask = np.arange(TOKENS) < np.linspace(shortest, TOKENS, BATCH)[:, None]
    return {
        "input_ids": ids,
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": np.zeros_like(ids),
        "labels": np.arange(BATCH) % 2,
    }


class _Layer(nn.Module):
    """A transformer's layer, with the norms first and with dropout."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(0.1)
        self.attention = nn.MultiheadAttention(width, width // 64, batch_first=True)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: nnc.Symbol) -> nnc.Symbol:
        y = self.norm(x)
        x = x + self.drop(self.attention(y, y, y, need_weights=False)[0])
        return x + self.drop(self.mlp(x))


def _recomputation() -> Iterator[Case]:
    net, feed = nn.Sequential(*(_Layer(256) for _ in range(12))), {"x": random(8, 128, 256)}
    g = nnc.Graph()
    g.output("loss", (net(g.input("x", ("batch", "length", 256))) ** 2).mean())
    # At a rate of 0 both plans keep the same weights, so their results can be compared.
    kept, again = (
        g.minimize("loss", cmd.adamw(rate=0), recompute=flag).compile() for flag in (False, True)
    )
    name, peer = "Recomputation, 12 layers on 8×128 tokens", "nnc keeping activations"
    ours, theirs = (functools.partial(plan.run, feed) for plan in (again, kept))
    yield Case(name, ours, {peer: theirs}, target=1 / 1.4, tolerance=0)
    arenas = {peer: lambda: kept.arena_bytes}
    yield Case(f"{name}: arena", lambda: again.arena_bytes, dict(arenas), target=2, unit=Unit.BYTES)


def _peak_bytes(*arguments: str) -> int:
    command = [sys.executable, "-m", __name__, *arguments, str(nnc.get_num_threads())]
    return int(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def _measure_peak_bytes(library: str, path: str, variant: str, threads: str) -> int:
    """Returns how far resident memory rises while a model is loaded and takes three steps."""
    nnc.set_num_threads(int(threads))
    if library == "torch":
        import torch

        from benchmarks import bert_peer  # noqa: F401

        torch.set_num_threads(int(threads))
        torch.optim.AdamW([torch.zeros(1)])  # the first optimiser triggers many more imports
    before = resident_bytes("VmRSS")
    step = (their_step if library == "torch" else our_step)(path, variant)
    for _ in range(3):
        step()
    return resident_bytes("VmHWM") - before


if __name__ == "__main__":
    print(_measure_peak_bytes(*sys.argv[1:]))

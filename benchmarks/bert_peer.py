"""A training step of a BERT classifier in plain PyTorch, with or without low-rank adapters."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import torch
from safetensors.torch import load_file
from torch.nn import functional

from benchmarks.harness import Contender
from nnc.core.dtypes import Array

HEADS, EPSILON = 12, 1e-12


def step(
    path: str, feed: Mapping[str, Array], rate: float, scale: float, is_fused: bool
) -> Contender:
    """The matrices are [inputs, outputs], as in ONNX. Any adapters and the head train alone."""
    p, inputs = load_file(path), {name: torch.from_numpy(x) for name, x in feed.items()}
    adapters = [name for name in p if ".lora_" in name]
    trained = [p[name].requires_grad_() for name in ([*adapters, "head.weight"] if adapters else p)]
    optimizer = torch.optim.AdamW(trained, rate, fused=is_fused)

    def linear(name: str, x: torch.Tensor) -> torch.Tensor:
        y = functional.linear(x, p[f"{name}.weight"].T, p[f"{name}.bias"])
        if f"{name}.weight.lora_A.weight" not in p:
            return y
        low = functional.linear(x, p[f"{name}.weight.lora_A.weight"]) * scale
        return y + functional.linear(low, p[f"{name}.weight.lora_B.weight"])

    def norm(name: str, x: torch.Tensor) -> torch.Tensor:
        weight, bias = (p[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(x, weight.shape, weight, bias, EPSILON)

    def layer(name: str, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            linear(f"{name}.attention.self.{part}", x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        x = norm(f"{name}.attention.output", x + linear(f"{name}.attention.output.dense", mixed))
        wide = functional.gelu(linear(f"{name}.intermediate.dense", x))
        return norm(f"{name}.output", x + linear(f"{name}.output.dense", wide))

    def run() -> torch.Tensor:
        optimizer.zero_grad()
        ids, mask = inputs["input_ids"], inputs["attention_mask"].bool()[:, None, None]
        x = functional.embedding(ids, p["embeddings.word_embeddings.weight"])
        x = x + functional.embedding(
            inputs["token_type_ids"], p["embeddings.token_type_embeddings.weight"]
        )
        x = norm("embeddings", x + p["embeddings.position_embeddings.weight"][: ids.shape[1]])
        names = (f"encoder.layer.{number}" for number in itertools.count())
        for name in itertools.takewhile(lambda name: f"{name}.output.dense.bias" in p, names):
            x = layer(name, x, mask)
        loss = functional.cross_entropy(x[:, 0] @ p["head.weight"], inputs["labels"])
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        return loss.detach()

    return run

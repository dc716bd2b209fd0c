"""The transformers of budget_models.py and examples/llama.yaml, in eager PyTorch."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.nn import functional

import nnc

DEPTH, ROTARY_BASE = 64, 100000


class Weights(dict[str, torch.Tensor]):
    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def make(self, name: str, shape: tuple[int, ...]) -> nnc.Tensor:
        """Draws a weight, keeps it for PyTorch, and returns a copy for nnc."""
        is_scale = len(shape) == 1 and name.endswith("weight")
        values = (0.02 * torch.randn(shape) + is_scale).to(self.dtype)
        self[name] = values.to(self.device)
        return nnc.from_dlpack(values).copy()

    def linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self[f"{name}.weight"], self.get(f"{name}.bias"))

    def heads(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return self.linear(name, x).unflatten(-1, (-1, DEPTH)).transpose(1, 2)


def bert(w: Weights, layers: int, feed: Mapping[str, torch.Tensor]) -> torch.Tensor:
    def norm(name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], 1e-12)

    words, types, positions = (
        functional.embedding(feed[name], w[f"{name}.weight"])
        for name in ("words", "types", "positions")
    )
    x, mask = norm("embeddings", words + types + positions), feed["mask"][:, None, None]
    for layer in range(layers):
        q, k, v = (w.heads(f"{layer}.{name}", x) for name in ("query", "key", "value"))
        mixed = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        x = norm(f"{layer}.attended", w.linear(f"{layer}.merge", mixed) + x)
        wide = functional.gelu(w.linear(f"{layer}.expand", x))
        x = norm(f"{layer}.output", w.linear(f"{layer}.contract", wide) + x)
    return w.linear("head", w.linear("pooler", x[:, 0]).tanh())


class Llama:
    """Takes a prompt and then one token at a time, and returns the logits of the last position."""

    def __init__(self, weights: Weights, layers: int) -> None:
        self._w, self._layers, self._past = weights, layers, 0
        self._cache: dict[str, torch.Tensor] = {}
        self._frequencies = ROTARY_BASE ** -(
            torch.arange(0, DEPTH, 2, device=weights.device) / DEPTH
        )

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        w, is_prompt = self._w, not self._past
        positions = torch.arange(self._past, self._past + ids.shape[1], device=w.device)
        angles, self._past = torch.outer(positions, self._frequencies), self._past + ids.shape[1]
        cos, sin = angles.cos().repeat(1, 2).to(w.dtype), angles.sin().repeat(1, 2).to(w.dtype)

        def rotated(x: torch.Tensor) -> torch.Tensor:
            first, second = x.chunk(2, -1)
            return x * cos + torch.cat((-second, first), -1) * sin

        x = functional.embedding(ids, w["model.embed_tokens.weight"])
        for layer in (f"model.layers.{number}" for number in range(self._layers)):
            h = self._norm(f"{layer}.input_layernorm", x)
            q, k, v = (w.heads(f"{layer}.self_attn.{part}_proj", h) for part in "qkv")
            k, v = self._appended(f"{layer}.k", rotated(k)), self._appended(f"{layer}.v", v)
            mixed = functional.scaled_dot_product_attention(
                rotated(q), k, v, is_causal=is_prompt, enable_gqa=True
            )
            x = x + w.linear(f"{layer}.self_attn.o_proj", mixed.transpose(1, 2).flatten(2))
            h = self._norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (w.linear(f"{layer}.mlp.{part}_proj", h) for part in ("gate", "up"))
            x = x + w.linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up)
        return w.linear("model.embed_tokens", self._norm("model.norm", x[:, -1]))

    def _norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], self._w[f"{name}.weight"], 1e-5)

    def _appended(self, name: str, new: torch.Tensor) -> torch.Tensor:
        self._cache[name] = torch.cat((self._cache[name], new), 2) if name in self._cache else new
        return self._cache[name]

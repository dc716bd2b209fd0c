"""Attention."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from benchmarks.harness import Case, prepared, random
from nnc import cmd


def attention() -> Iterator[Case]:
    for tokens in (128, 1024):
        for causal in (False, True):
            yield _attention(1, 12, tokens, tokens, 64, causal)
    yield _attention(8, 6, 197, 197, 32)
    yield _attention(1, 16, 512, 512, 128, causal=True, key_heads=4)
    yield _attention(1, 12, 1, 4096, 64)
    yield _attention(1, 32, 1, 4096, 128, key_heads=8)
    for batch, tokens, causal in ((8, 128, False), (1, 1024, False), (1, 1024, True)):
        yield _attention_backward(batch, 12, tokens, 64, causal)


def _attention(
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    features: int,
    causal: bool = False,
    key_heads: int | None = None,
) -> Case:
    q = random(batch, heads, queries, features)
    k, v = (random(batch, key_heads or heads, keys, features, seed=seed) for seed in (1, 2))
    peer = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        *map(torch.from_numpy, (q, k, v)),
        is_causal=causal,
        enable_gqa=key_heads is not None,
    )
    name = f"{batch}×{heads} heads of {features}, {queries} queries, {keys} keys"
    name += ", causal" * causal + f", {key_heads} key heads" * bool(key_heads)
    ours = prepared(cmd.scaled_dot_product_attention(is_causal=causal), [q, k, v])
    flops, nbytes = (2 if causal else 4) * q.size * keys, 2 * (q.nbytes + k.nbytes)
    return Case(name, ours, {"PyTorch": peer}, flops, nbytes, target=1.0)


def _attention_backward(batch: int, heads: int, tokens: int, features: int, causal: bool) -> Case:
    """PyTorch's backward reuses the forward's output and statistics. nnc recomputes them."""
    dy, *operands = (random(batch, heads, tokens, features, seed=seed) for seed in range(4))
    leaves = [torch.from_numpy(x).requires_grad_() for x in operands]
    y = torch.nn.functional.scaled_dot_product_attention(
        leaves[0], leaves[1], leaves[2], is_causal=causal
    )
    peer = functools.partial(
        torch.autograd.grad, y, leaves, torch.from_numpy(dy), retain_graph=True
    )
    name = f"{batch}×{heads} heads of {features}, {tokens} tokens{', causal' * causal}, backward"
    ours = prepared(cmd.scaled_dot_product_attention(is_causal=causal).backward, [dy, *operands])
    return Case(name, ours, {"PyTorch": peer}, (5 if causal else 10) * dy.size * tokens)

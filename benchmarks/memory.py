"""Memory-bound commands: reductions, index_select and batch norm, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import numpy as np
import torch

import nnc
from benchmarks.harness import Case, Contender, prepared, random, random_size, shape_text
from nnc import cmd
from nnc.core.dtypes import Array

TARGET = 1

_REDUCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "sum": (np.sum, torch.sum),
    "mean": (np.mean, torch.mean),
    "max": (np.max, torch.amax),
    "std": (functools.partial(np.std, ddof=1), torch.std),
    "norm2": (np.linalg.vector_norm, torch.linalg.vector_norm),
}


def reduction() -> Iterator[Case]:
    matrix = random(2560, 3000)
    for kind in _REDUCTIONS:
        for axis in (0, 1):
            yield from _reduction(kind, matrix, (axis,))
    yield from _reduction("sum", random(128000, 512), (0,))
    yield from _reduction("sum", random(12_800_000), (0,))
    yield from _reduction("mean", random(32, 64, 56, 56), (0, 2, 3))
    yield from _reduction("sum", random(2_000_000, 4), (1,))
    yield from _reduction("sum", np.asfortranarray(matrix), (0,))


def drawn_reductions(rng: Random) -> Iterator[Case]:
    def matrix(low: int, high: int) -> Array:
        width = random_size(rng, low, high)
        return random(random_size(rng, 1_000_000, 30_000_000) // width, width)

    for kind in _REDUCTIONS:
        for axis in (0, 1):
            yield from _reduction(kind, matrix(100, 10000), (axis,))
    yield from _reduction("sum", matrix(1, 1).ravel(), (0,))
    side = random_size(rng, 14, 80)
    shape = random_size(rng, 8, 32), random_size(rng, 32, 256), side, side
    yield from _reduction(rng.choice(("sum", "mean")), random(*shape), (0, 2, 3))
    yield from _reduction(rng.choice(list(_REDUCTIONS)), matrix(2, 12), (1,))
    yield from _reduction("sum", matrix(100, 10000).T, (rng.randint(0, 1),))


def _reduction(kind: str, x: Array, axes: tuple[int, ...]) -> Iterator[Case]:
    by_numpy, by_torch = _REDUCTIONS[kind]
    command, tx = nnc.command(f"reduce_{kind}", axis=axes), torch.from_numpy(x)
    peers: dict[str, Contender] = {
        "NumPy": functools.partial(by_numpy, x, axis=axes),
        "PyTorch": functools.partial(by_torch, tx, dim=axes),
    }
    name = f"{kind} of {shape_text(x.shape)} over {list(axes)}"
    name += ", Fortran order" * (not x.flags.c_contiguous)
    yield Case(name, prepared(command, [x]), peers, nbytes=x.nbytes, target=TARGET)
    if not x.flags.c_contiguous:
        return

    y = command(x).numpy()
    dy = random(*y.shape, seed=1)
    tdy, dx = torch.from_numpy(dy), torch.empty(x.shape)
    if kind in ("sum", "mean"):
        # Autograd would return a broadcast view without writing anything, so the peers copy.
        share = 1 if kind == "sum" else y.size / x.size
        peers = {
            "NumPy": lambda: (np.copyto(dx.numpy(), dy * share), dx)[1],
            "PyTorch": lambda: dx.copy_(tdy * share),
        }
    else:
        leaf = tx.detach().requires_grad_()
        ty = by_torch(leaf, dim=axes, keepdim=True)
        peers = {"PyTorch": lambda: torch.autograd.grad(ty, leaf, tdy, retain_graph=True)}
    ours = prepared(command.backward, [dy, x, y], [x.shape])
    passes = 1 if kind in ("sum", "mean") else 2
    yield Case(f"{name}, backward", ours, peers, nbytes=passes * x.nbytes, target=TARGET)


def index_select() -> Iterator[Case]:
    yield from _index_select(50000, 512, 8192)
    yield from _index_select(100000, 8, 500000)
    yield from _index_select(16, 256, 32768)


def drawn_selections(rng: Random) -> Iterator[Case]:
    for bounds in (
        ((10_000, 80_000), (128, 1024), (2000, 20_000)),
        ((20_000, 500_000), (2, 32), (100_000, 800_000)),
        ((4, 200), (64, 512), (10_000, 60_000)),
    ):
        yield from _index_select(*(random_size(rng, *each) for each in bounds))


def _index_select(rows: int, width: int, count: int) -> Iterator[Case]:
    x, dy = random(rows, width), random(count, width, seed=1)
    indices = np.random.default_rng(0).integers(0, rows, count)
    y, dx = np.empty_like(dy), torch.empty(rows, width)
    tx, tdy, tindices = map(torch.from_numpy, (x, dy, indices))
    name, command = f"{count} rows of {rows}×{width}", cmd.index_select()
    peers: dict[str, Contender] = {
        "NumPy": functools.partial(np.take, x, indices, 0, y, "clip"),
        "PyTorch": functools.partial(torch.index_select, tx, 0, tindices, out=torch.from_numpy(y)),
    }
    moved = min(x.nbytes, y.nbytes) + y.nbytes  # a row that is read again comes from the cache
    yield Case(name, prepared(command, [x, indices]), peers, nbytes=moved, target=TARGET)
    yield Case(
        f"{name}, backward",
        prepared(command.backward, [dy, None, indices], [x.shape]),
        {"PyTorch": lambda: dx.zero_().index_add_(0, tindices, tdy)},
        nbytes=x.nbytes + dy.nbytes,
        target=TARGET,
    )


def batch_norm() -> Iterator[Case]:
    """Training-mode batch norm on channels-last images. PyTorch's backward reuses statistics."""
    for shape in ((8, 64, 64, 64), (8, 32, 32, 64), (8, 8, 8, 256), (32, 56, 56, 64)):
        yield from _batch_norm(shape)


def _batch_norm(shape: tuple[int, ...]) -> Iterator[Case]:
    x, dy, scale = random(*shape), random(*shape, seed=1), random(shape[-1])
    tx, tdy = (torch.from_numpy(array).movedim(-1, 1) for array in (x, dy))
    tscale, command = torch.from_numpy(scale), cmd.batch_norm(axis=-1, training=True)
    forward = functools.partial(
        torch.native_batch_norm, tx, tscale, tscale, None, None, True, 0, 1e-5
    )
    _, mean, inverse = forward()

    def backward() -> tuple[torch.Tensor, ...]:
        dx, *others = torch.ops.aten.native_batch_norm_backward(
            tdy, tx, tscale, None, None, mean, inverse, True, 1e-5, [True] * 3
        )
        return dx.movedim(1, -1), *others

    yield Case(
        shape_text(shape),
        prepared(command, [x, scale, scale]),
        {"PyTorch": lambda: forward()[0].movedim(1, -1)},
        nbytes=2 * x.nbytes,
    )
    yield Case(
        f"{shape_text(shape)}, backward",
        prepared(command.backward, [dy, None, None, x, scale], [shape, scale.shape, scale.shape]),
        {"PyTorch": backward},
        nbytes=3 * x.nbytes,
    )

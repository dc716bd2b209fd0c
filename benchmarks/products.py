"""GEMM and convolution on row-major operands. The time includes weight packing."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from random import Random

import numpy as np
import torch

from benchmarks.harness import Case, Contender, prepared, random, random_size, shape_text
from nnc import cmd

GEMM_TARGET, CONVOLUTION_TARGET = 0.95, 1


def gemm() -> Iterator[Case]:
    for size in (64, 256, 1024):
        yield _gemm((), size, size, size)
    yield _gemm((), 128, 1536, 384)
    yield _gemm((), 1, 4096, 1024)
    yield _gemm((), 1, 4096, 1024, transpose_b=True)
    yield _gemm((12,), 128, 64, 128)
    for transpose_a, transpose_b in ((True, False), (False, True), (True, True)):
        yield _gemm((), 1024, 1024, 1024, transpose_a, transpose_b)


def drawn_gemms(rng: Random) -> Iterator[Case]:
    def flip() -> bool:
        return rng.random() < 0.3

    for _ in range(8):
        m, n, k = random_size(rng, 24, 1024), random_size(rng, 48, 1500), random_size(rng, 48, 1500)
        yield _gemm((), m, n, k, flip(), flip())
    for rows in (1, 1, random_size(rng, 2, 24), random_size(rng, 2, 24)):
        n, k = (random_size(rng, 256, 4096) for _ in range(2))
        yield _gemm((), rows, n, k, transpose_b=rng.random() < 0.5)
    for _ in range(2):
        m, n, k = (random_size(rng, 24, 256) for _ in range(3))
        yield _gemm((random_size(rng, 4, 32),), m, n, k, transpose_b=flip())


def _gemm(
    batch: tuple[int, ...],
    m: int,
    n: int,
    k: int,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Case:
    a, b = (
        random(*batch, *((k, m) if transpose_a else (m, k))),
        random(*batch, *((n, k) if transpose_b else (k, n)), seed=1),
    )
    left, right = a.swapaxes(-1, -2) if transpose_a else a, b.swapaxes(-1, -2) if transpose_b else b
    y = np.empty((*batch, m, n), np.float32)
    peers: dict[str, Contender] = {
        "NumPy": functools.partial(np.matmul, left, right, out=y),
        "PyTorch": functools.partial(
            torch.matmul, torch.from_numpy(left), torch.from_numpy(right), out=torch.from_numpy(y)
        ),
    }
    name = shape_text((*batch, m, n, k)) + " aᵀ" * transpose_a + " bᵀ" * transpose_b
    ours, nbytes = (
        prepared(cmd.gemm(transpose_a, transpose_b), [a, b]),
        a.nbytes + b.nbytes + y.nbytes,
    )
    return Case(name, ours, peers, 2 * y.size * k, nbytes, GEMM_TARGET)


def convolution() -> Iterator[Case]:
    for batch in (1, 8):
        yield from _convolution((batch, 3, 224, 224), 64, 7, stride=2)
        yield from _convolution((batch, 64, 56, 56), 64, 3)
        yield from _convolution((batch, 128, 28, 28), 256, 3, stride=2)
        yield from _convolution((batch, 512, 7, 7), 512, 3)
        yield from _convolution((batch, 256, 56, 56), 64, 1)
    yield from _convolution((1, 144, 56, 56), 144, 3, groups=144)
    yield from _convolution((1, 64, 16000), 64, 3, dilation=8)
    yield from _convolution((1, 32, 32, 32, 32), 32, 3)
    yield from _convolution((2, 21, 45, 45), 50, 3)
    yield from _convolution((1, 128, 2000), 64, 8, stride=4, transposed=True)
    yield from _convolution((1, 128, 32, 32), 64, 4, stride=2, transposed=True)
    yield from _convolution((1, 64, 16, 16, 16), 32, 2, stride=2, transposed=True)


def drawn_convolutions(rng: Random) -> Iterator[Case]:
    """Random layers of the listed kinds. As in networks, more channels mean smaller images."""

    def image(rank: int, channels: int, batch: int = 1) -> tuple[int, ...]:
        side = (random_size(rng, 50_000, 800_000) / channels) ** (1 / rank)
        return batch, channels, *(round(side * rng.uniform(0.8, 1.25)) for _ in range(rank))

    def near(channels: int) -> int:
        return random_size(rng, channels // 2, 2 * channels)

    for batch in (1, random_size(rng, 2, 12)):
        yield from _convolution(image(2, 3, batch), near(48), rng.choice((3, 5, 7)), stride=2)
        for kernel, stride, most in ((3, 1, 128), (3, 2, 256), (3, 1, 512), (1, 1, 512)):
            channels = random_size(rng, most // 4, most)
            yield from _convolution(image(2, channels, batch), near(channels), kernel, stride)
    shape = image(2, near(128), random_size(rng, 1, 4))
    yield from _convolution(shape, shape[1], *rng.choice(((3, 1), (3, 2), (5, 1))), 1, shape[1])
    kernel, dilation = rng.choice((3, 5, 7)), random_size(rng, 2, 32)
    yield from _convolution(image(1, near(64)), near(64), kernel, dilation=dilation)
    yield from _convolution(image(3, near(32)), near(32), 3)
    yield from _convolution(image(2, rng.randint(5, 40), 2), rng.randint(5, 60), 3)
    for rank, kernel, stride in ((1, 16, 8), (2, rng.randint(2, 4), 2), (3, 2, 2)):
        yield from _convolution(image(rank, near(96)), near(32), kernel, stride, transposed=True)


def _convolution(
    shape: tuple[int, ...],
    channels: int,
    kernel: int,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    transposed: bool = False,
) -> Iterator[Case]:
    rank, padding = len(shape) - 2, dilation * (kernel - 1) // 2
    features = (shape[1], channels // groups) if transposed else (channels, shape[1] // groups)
    x, w = random(*shape), random(*features, *[kernel] * rank)
    declaration = cmd.convolution_transpose if transposed else cmd.convolution
    command = declaration(stride=stride, padding=padding, dilation=dilation, groups=groups)
    dy = random(*command(x, w).shape, seed=1)
    settings = (
        [stride] * rank,
        [padding] * rank,
        [dilation] * rank,
        transposed,
        [0] * rank,
        groups,
    )
    formats = {"PyTorch": torch.contiguous_format}
    if rank > 1:
        formats["PyTorch, channels-last"] = (
            torch.channels_last if rank == 2 else torch.channels_last_3d
        )
    forward: dict[str, Contender] = {}
    backward: dict[str, Contender] = {}
    for peer, memory_format in formats.items():
        tx, tw, tdy = (
            torch.from_numpy(v).contiguous(memory_format=memory_format) for v in (x, w, dy)
        )
        forward[peer] = functools.partial(torch.ops.aten.convolution, tx, tw, None, *settings)
        backward[peer] = functools.partial(
            torch.ops.aten.convolution_backward, tdy, tx, tw, None, *settings, [True, True, False]
        )
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    name = f"{'transposed ' * transposed}{shape_text(shape)} to {channels}, kernel {kernel}"
    name += "".join(f", {option} {value}" for option, value in options.items() if value != 1)
    flops = 2 * (x if transposed else dy).size * math.prod(w.shape[1:])
    nbytes, target = x.nbytes + w.nbytes + dy.nbytes, CONVOLUTION_TARGET
    yield Case(name, prepared(command, [x, w]), forward, flops, nbytes, target)
    ours = prepared(command.backward, [dy, x, w])
    yield Case(f"{name}, backward", ours, backward, 2 * flops, 2 * nbytes - dy.nbytes, target)

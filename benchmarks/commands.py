"""Single commands, timed whole from plain row-major operands, weight packing included."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

import nnc
from benchmarks.harness import Case, Contender, random
from nnc import cmd
from nnc.core.dtypes import Array


def prepared(
    command: nnc.Command,
    inputs: Sequence[Array | None],
    outputs: Sequence[Sequence[int]] | None = None,
) -> Contender:
    """A call with its output tensors made beforehand."""
    tensors = [None if array is None else nnc.from_numpy(array) for array in inputs]
    results = nnc.cmd_exec(command, tensors) if outputs is None else map(nnc.empty, outputs)
    return functools.partial(nnc.cmd_exec, command, tensors, list(results))


def gemm() -> Iterator[Case]:
    for size in (64, 256, 1024):
        yield _gemm((), size, size, size, target=0.85 if size == 1024 else None)
    yield _gemm((), 128, 1536, 384)
    yield _gemm((), 1, 4096, 1024)
    yield _gemm((), 1, 4096, 1024, flip_b=True)
    yield _gemm((12,), 128, 64, 128)
    for flip_a, flip_b in ((True, False), (False, True), (True, True)):
        yield _gemm((), 1024, 1024, 1024, flip_a, flip_b)


def _gemm(
    batch: tuple[int, ...],
    m: int,
    n: int,
    k: int,
    flip_a: bool = False,
    flip_b: bool = False,
    target: float | None = None,
) -> Case:
    a, b = (
        random(*batch, *((k, m) if flip_a else (m, k))),
        random(*batch, *((n, k) if flip_b else (k, n)), seed=1),
    )
    left, right = a.swapaxes(-1, -2) if flip_a else a, b.swapaxes(-1, -2) if flip_b else b
    y = np.empty((*batch, m, n), np.float32)
    peers: dict[str, Contender] = {
        "NumPy": functools.partial(np.matmul, left, right, out=y),
        "PyTorch": functools.partial(
            torch.matmul, torch.from_numpy(left), torch.from_numpy(right), out=torch.from_numpy(y)
        ),
    }
    name = "×".join(map(str, (*batch, m, n, k))) + " aᵀ" * flip_a + " bᵀ" * flip_b
    return Case(
        name, prepared(cmd.gemm(flip_a, flip_b), [a, b]), peers, 2 * y.size * k, target=target
    )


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
    name = f"{'transposed ' * transposed}{'×'.join(map(str, shape))} to {channels}, kernel {kernel}"
    name += "".join(f", {option} {value}" for option, value in options.items() if value != 1)
    flops = 2 * (x if transposed else dy).size * math.prod(w.shape[1:])
    yield Case(name, prepared(command, [x, w]), forward, flops)
    yield Case(f"{name}, backward", prepared(command.backward, [dy, x, w]), backward, 2 * flops)

"""Softmax, norms and activations on typical transformer shapes, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import nnc
from benchmarks.harness import Case, prepared, random
from nnc import cmd
from nnc.core.dtypes import Array

aten = torch.ops.aten


def activations() -> Iterator[Case]:
    for shape in ((96, 128, 128), (12, 197, 197), (12, 512, 512), (32, 50257)):
        yield from _softmax(shape)
    for shape in ((1024, 256), (1576, 768), (512, 4096)):
        yield from _layer_norm(shape)
    for shape in ((128, 1536), (1024, 3072)):
        yield from _gelu(shape, "none")
        yield from _gelu(shape, "tanh")

    x, scale = random(512, 4096), random(4096)
    yield _case(cmd.rmsnorm(), [x, scale], lambda x, w: torch.rms_norm(x, w.shape, w, 1e-5), None)
    yield _case(cmd.swish(), [x], _into(aten.silu.out, x), None)
    yield _case(cmd.log_softmax(), [x], _into(torch.log_softmax, x, dim=-1), None)
    yield _case(cmd.pow(), [abs(x), x], _into(torch.pow, x), None)
    for command in (cmd.elu(), cmd.softplus(), cmd.mish(), cmd.sin()):
        yield _case(command, [x], _into(getattr(aten, command.name).out, x), None)
    x, scale, bias = random(2, 320, 64, 64), random(320), random(320, seed=1)
    yield _case(
        cmd.group_norm(32), [x, scale, bias], lambda x, w, b: torch.group_norm(x, 32, w, b), None
    )


def _softmax(shape: tuple[int, ...]) -> Iterator[Case]:
    x, dy = 3 * random(*shape), random(*shape, seed=1)
    yield _case(cmd.softmax(), [x], _into(torch.softmax, x, dim=-1))
    peer = _into(
        aten._softmax_backward_data.out, x, "grad_input", dim=-1, input_dtype=torch.float32
    )
    yield _case(cmd.softmax().backward, [dy, None, cmd.softmax()(x).numpy()], peer)


def _layer_norm(shape: tuple[int, ...]) -> Iterator[Case]:
    """Unlike nnc, PyTorch allocates its outputs here, and its backward gets saved statistics."""
    row = shape[-1:]
    x, dy, scale, bias = random(*shape), random(*shape, seed=1), random(*row), random(*row, seed=1)
    yield _case(cmd.layer_norm(), [x, scale, bias], lambda x, w, b: torch.layer_norm(x, row, w, b))
    _, mean, inverse = torch.native_layer_norm(torch.from_numpy(x), row, None, None, 1e-5)
    yield _case(
        cmd.layer_norm().backward,
        [dy, x, scale],
        lambda dy, x, w: aten.native_layer_norm_backward(
            dy, x, row, mean, inverse, w, w, [True] * 3
        ),
        outputs=[shape, row, row],
    )


def _gelu(shape: tuple[int, ...], approximate: Any) -> Iterator[Case]:
    command, x, dy = cmd.gelu(approximate), random(*shape), random(*shape, seed=1)
    yield _case(command, [x], _into(aten.gelu.out, x, approximate=approximate))
    peer = _into(aten.gelu_backward.grad_input, x, "grad_input", approximate=approximate)
    yield _case(command.backward, [dy, x], peer)


def _into(
    function: Callable[..., Any], like: Array, keyword: str = "out", **options: Any
) -> Callable[..., Any]:
    """Binds `function` to a preallocated output, since nnc's call gets one too."""
    return functools.partial(function, **{keyword: torch.empty(like.shape)}, **options)


def _case(
    command: nnc.Command,
    inputs: Sequence[Array | None],
    peer: Callable[..., Any],
    target: float | None = 1.0,
    outputs: Sequence[Sequence[int]] | None = None,
) -> Case:
    arrays = [array for array in inputs if array is not None]
    return Case(
        f"{command!r} {'×'.join(map(str, arrays[0].shape))}".replace("()", ""),
        prepared(command, inputs, outputs),
        {"PyTorch": functools.partial(peer, *map(torch.from_numpy, arrays))},
        nbytes=arrays[0].nbytes + sum(array.nbytes for array in arrays),
        target=target,
    )

"""Joining, repeating, reordering and numbering."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nnc import cmd
from nnc.backends.lowering.backend import lowerings
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.region import Region


def _places(whole: Region, parts: Sequence[Region], axis: int) -> Iterator[Region]:
    axis, start = axis % whole.rank, 0
    for part in parts:
        yield whole.along(axis, start, start := start + part.shape[axis])


@lowerings.forward(cmd.concat)
def _concat(builder: Primitives, command: cmd.concat, x: list[Region], y: Region) -> None:
    for part, place in zip(x, _places(y, x, command.axis), strict=True):
        builder.copy(place, part)


@lowerings.backward(cmd.concat)
def _concat_backward(
    builder: Primitives, command: cmd.concat, dy: Region, x: list[Region], dx: list[Region | None]
) -> None:
    for gradient, place in zip(dx, _places(dy, x, command.axis), strict=True):
        if gradient:
            builder.copy(gradient, place)

"""Sampling at the points of a grid, through a list of each point's pixels and weights."""

from __future__ import annotations

import math

from nnc import cmd
from nnc.backends.axes import ceil_div, even_step
from nnc.backends.lowering.primitives import Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.warping import PADDINGS
from nnc.core.dtypes import DType


class _Taps:
    """The taps of all points, which `list_for` writes."""

    def __init__(
        self, builder: Primitives, command: cmd.grid_sample, x: Region, grid: Region
    ) -> None:
        self._builder, self._command, self.real = builder, command, compute_dtype(x.dtype)
        batch, channels, *self._sizes = x.shape
        points, taps = math.prod(grid.shape[1:-1]), command.taps ** len(self._sizes)
        self._grid = builder.dense_input(grid, self.real)
        self._pixels = builder.scratch((taps, batch * points), DType.INT64)
        self._weights = builder.scratch((taps, batch * points), self.real)
        self._fields = {
            "batch": batch,
            "channels": channels,
            "pixels": math.prod(self._sizes),
            "points": points,
            "taps": taps,
            "run": even_step(points, builder.run_length, 16),
        }

    def list_for(self, derivative_axis: int | None = None) -> None:
        """Lists the weights of the samples, or of their derivatives along one spatial axis."""
        builder, command = self._builder, self._command
        builder.fill(self._pixels[0], 0)
        builder.fill(self._weights[0], 1)
        for axis, size in enumerate(self._sizes):
            fields = {
                "size": size,
                "rank": len(self._sizes),
                "taps": command.taps,
                "earlier_taps": command.taps**axis,
                "padding": PADDINGS.index(command.padding),
                "is_normalized": command.normalized,
                "align_corners": command.align_corners,
                "differentiates": axis == derivative_axis,
            }
            operands = self._pixels, self._weights, self._grid[..., -1 - axis]
            count = self._pixels.shape[1]
            builder.for_each(
                "extend_taps", self.real, "nnc_grid_axis", fields, count, 32, *operands
            )

    def gather(self, samples: Region, image: Region) -> None:
        run = self._fields["run"]
        self._run("gather_taps", image, samples, ceil_div(self._fields["points"], run), run)

    def spread(self, image: Region, samples: Region) -> None:
        self._builder.fill(image, 0)
        self._run("spread_taps", image, samples, 1, self._fields["points"])

    def _run(self, kernel: str, image: Region, samples: Region, runs: int, length: int) -> None:
        count, cost = math.prod(image.shape[:2]) * runs, length * self._fields["taps"]
        operands = image, samples, self._pixels, self._weights
        self._builder.for_each(
            kernel, self.real, "nnc_grid_taps", self._fields, count, cost, *operands
        )


@lowerings.forward(cmd.grid_sample)
def _grid_sample(
    builder: Primitives, command: cmd.grid_sample, x: Region, grid: Region, y: Region
) -> None:
    taps = _Taps(builder, command, x, grid)
    taps.list_for()
    with builder.dense_output(y, taps.real) as samples:
        taps.gather(samples, builder.dense_input(x, taps.real))


@lowerings.backward(cmd.grid_sample)
def _grid_sample_backward(
    builder: Primitives,
    command: cmd.grid_sample,
    dy: Region,
    x: Region,
    grid: Region,
    dx: Region | None,
    dgrid: Region | None,
) -> None:
    if not dy.size:
        for gradient in filter(None, (dx, dgrid)):
            builder.fill(gradient, 0)
        return
    taps = _Taps(builder, command, x, grid)
    dy = builder.dense_input(dy, taps.real)
    if dx:
        taps.list_for()
        with builder.dense_output(dx, taps.real) as image:
            taps.spread(image, dy)
    if dgrid:
        image, slopes = builder.dense_input(x, taps.real), builder.scratch(dy.shape, taps.real)
        for axis in range(x.rank - 2):
            taps.list_for(derivative_axis=axis)
            taps.gather(slopes, image)
            builder.reduce("products", dgrid[:, None, ..., -1 - axis], dy, y=slopes)

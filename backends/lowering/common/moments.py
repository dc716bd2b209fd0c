"""Means and variances from one pass over the data."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnc.backends.lowering.primitives import WIDE, Primitives
from nnc.backends.region import Region


class Moments:
    """Statistics of `x` over the axes on which `shape` has size 1, in float64.

    This is the shifted-data algorithm: the sums are of differences from the first element. That
    element lies within √count standard deviations of the mean, so recentring the sums on the mean
    cancels at most log₂(count) bits. float64 has 29 bits more than float32 to absorb that. float64
    data has no such margin, so an extra pass computes its mean first.
    """

    def __init__(
        self,
        builder: Primitives,
        x: Region,
        shape: Sequence[int],
        freedom: float,
        y: Region | None = None,
    ) -> None:
        self._builder, self._count = builder, x.size // max(math.prod(shape), 1)
        if x.dtype is WIDE or not x.size:
            guess = builder.reduced("sum", shape, WIDE, x, divisor=self._count)
        else:
            guess = x.strided(shape, x.strides)
        centre = builder.mapped("finite_or_zero", WIDE, [guess])
        self._sums = sums = builder.moments(x, centre, y)
        self.mean, self.variance = results = centre, sums[1]
        builder.map("mean_and_variance", results, [centre, sums[0], sums[1]], self._count, freedom)

    def weights_and_products(self) -> tuple[Region, Region]:
        """Returns Σy and Σ(x - mean)·y."""
        deviations, weights, products = (self._sums[index] for index in (0, 2, 3))
        inputs = [products, deviations, weights]
        return weights, self._builder.mapped("recentred_products", WIDE, inputs, self._count)

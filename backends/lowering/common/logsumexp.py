"""The numerically stable log-sum-exp that `log_softmax` and `reduce_logsumexp` share."""

from __future__ import annotations

from collections.abc import Sequence

from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.region import Region


def logsumexp_terms(builder: Primitives, x: Region, axes: Sequence[int]) -> tuple[Region, Region]:
    """Returns `log Σexp(x)` as two terms: the maximum, and `log Σexp(x - maximum)`.

    They are kept apart, since adding them would lose the second term's digits beside a large first.
    """
    shape, real = x.shape_reduced(axes), compute_dtype(x.dtype)
    shift = builder.mapped("finite_or_zero", real, [builder.reduced("max", shape, real, x)])
    rest = builder.reduced("sum", shape, WIDE, builder.mapped("exp_below_max", real, [x, shift]))
    maxima_count = builder.reduced("ties", shape, WIDE, x, centre=shift)
    return shift, builder.mapped("log_of_exp_sum", real, [rest, maxima_count])

"""Determinants, by the kernels of shared/determinant_kernels.h."""

from __future__ import annotations

import math

from nnc import cmd
from nnc.backends.lowering.primitives import WIDE, Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region


def _eliminate(builder: Primitives, kernel: str, first: Region, x: Region) -> Region:
    """Runs a kernel on a copy of the matrices, and returns what it leaves of that."""
    matrices, count, size = builder.copied(x, WIDE), math.prod(x.shape[:-2]), x.shape[-1]
    builder.for_each(
        kernel, WIDE, "nnc_determinant", {"size": size}, count, size**3, first, matrices
    )
    return matrices


@lowerings.forward(cmd.det)
def _det(builder: Primitives, command: cmd.det, x: Region, y: Region) -> None:
    if not x.size:
        builder.fill(y, 1)
        return
    with builder.dense_output(y, WIDE) as determinants:
        _eliminate(builder, "determinant", determinants, x)


@lowerings.backward(cmd.det)
def _det_backward(builder: Primitives, command: cmd.det, dy: Region, x: Region, dx: Region) -> None:
    if x.size:
        cofactors = _eliminate(builder, "cofactors", builder.scratch((2, x.size), WIDE), x)
        builder.map("ewprod", dx, [cofactors, dy[..., None, None]])

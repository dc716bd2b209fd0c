"""The planning of reductions that the CPU and CUDA backends share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from nnc.backends.axes import DTYPE_CODES, Axis, axes_of, coalesce, region_over, restrided, single
from nnc.backends.lowering.primitives import Primitives, Reduction
from nnc.backends.region import Region

OUTPUT, X, Y, CENTRE = range(4)


def loops(job: Reduction) -> tuple[list[Axis], list[Axis]]:
    """Returns the kept and the reduced axes, at least one of each, sorted by x's strides."""
    axes = axes_of(job.x.shape, [job.out, job.x, job.y, job.centre])
    kept = coalesce((axis for axis in axes if axis.strides[OUTPUT]), by=X)
    reduced = coalesce((axis for axis in axes if not axis.strides[OUTPUT]), by=X)
    return kept or [single(4)], reduced or [single(4)]


class Stage(NamedTuple):
    kept: list[Axis]
    fields: dict[str, Any]
    """The kernel arguments that all devices share."""
    operands: tuple[Region | None, ...]


@contextlib.contextmanager
def two_stage(builder: Primitives, job: Reduction, kept: list[Axis], parts: int) -> Iterator[Stage]:
    """Plans a two-stage reduction, which splits the reduced axes into `parts`.

    Yields the first stage for the caller to emit. If there are several parts, it then emits a
    second stage that combines their partial results.
    """
    first, part_stride = job, 0
    out = region_over(job.out, kept[::-1], OUTPUT)
    out = out.strided((job.results, *out.shape), (out.size, *out.strides))
    if parts > 1:
        partial = builder.scratch((parts, *out.shape), job.wide)
        first = job._replace(out=partial.along(0, 0, 1), divisor=1, root=False)
        part_stride = partial.strides[0] * job.wide.itemsize
        kept = restrided(kept, OUTPUT, partial.strides[:1:-1], job.wide)
    operands = (first.out, job.x, job.y, job.centre)
    fields = {
        "part_count": parts,
        "part_stride": part_stride,
        "dtypes": [DTYPE_CODES[(region or job.x).dtype] for region in operands],
        "divisor": first.divisor,
        "takes_root": first.root,
    }
    yield Stage(kept, fields, operands)
    if parts > 1:
        builder.reduce(job.combiner, out[None], partial, divisor=job.divisor, root=job.root)

"""The commands of a data-parallel step."""

from __future__ import annotations

import functools

from nnc.backends.callbacks import emit_python
from nnc.backends.distributed import exchanges
from nnc.backends.lowering.primitives import WIDE, Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.data_parallel import Milestone, collected, contributed, pooled
from nnc.core.dtypes import DType


@lowerings.forward(pooled)
def _pooled(
    builder: Primitives,
    command: pooled,
    x: Region,
    terms: Region | None,
    y: Region,
    share: Region,
) -> None:
    both = builder.scratch((x.size + 1,), WIDE)
    values, count = both[:-1].reshape(x.shape), both[-1:]
    builder.copy(values, x)
    if terms and command.ignored is not None:
        classes, counted = (builder.like(terms, DType.INT64) for _ in range(2))
        builder.map("sift_classes", [classes, counted], [terms], command.ignored, True)
        builder.reduce("sum", count, builder.copied(counted, WIDE))
    else:
        builder.fill(count, terms.size if terms else 1)
    builder.on_host(both, functools.partial(exchanges.pool, command))
    builder.copy(y, values)
    builder.copy(share, both[-1])


@lowerings.backward(pooled)
def _pooled_backward(
    builder: Primitives, command: pooled, dy: Region, share: Region, dx: Region, dterms: None
) -> None:
    total = builder.copied(dy, WIDE)
    builder.on_host(total, exchanges.pool_gradient)
    builder.map("mul", dx, [total, share], 1)


@lowerings.forward(contributed, collected)
def _milestone(
    builder: Primitives, command: Milestone, controls: Region, x: Region, new_controls: Region
) -> None:
    emit_python(builder, lambda _: exchanges.reach(command), [controls])
    builder.copy(new_controls, controls)

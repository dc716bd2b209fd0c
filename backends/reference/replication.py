"""The commands of a data-parallel step."""

from __future__ import annotations

import numpy as np

from nnc.backends.builder import Builder
from nnc.backends.program import emit_python
from nnc.backends.ranks import exchanges
from nnc.backends.reference.adapter import backward, emit_numpy, forward, implementations
from nnc.backends.region import Region
from nnc.commands.replication import collected, contributed, pooled
from nnc.core.dtypes import Array


@forward(pooled)
def _pooled(command: pooled, x: Array, terms: Array | None, y: Array, share: Array) -> None:
    values = np.append(x, 1 if terms is None else np.count_nonzero(terms != command.ignored))
    exchanges.pool(command, values)
    y[...], share[...] = values[:-1].reshape(y.shape), values[-1]


@backward(pooled)
def _pooled_backward(command: pooled, dy: Array, share: Array, dx: Array, dterms: None) -> None:
    exchanges.pool_gradient(dy)
    dx[...] = dy * share


def _weighted(command: contributed, x: Array, weight: Array, y: Array) -> None:
    y[...] = weight * x


@implementations.forward(contributed)
def _contributed(builder: Builder, command: contributed, **operands: Region) -> None:
    emit_numpy(builder, _weighted, command, operands, ("x", "weight"))
    emit_python(builder, lambda _: exchanges.contribute(command), [operands["y"]])


@forward(collected)
def _collected(
    command: collected, controls: Array, after: list[Array], new_controls: Array
) -> None:
    exchanges.collect()
    new_controls[...] = controls

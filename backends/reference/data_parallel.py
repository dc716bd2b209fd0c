"""The commands of a data-parallel step."""

from __future__ import annotations

import numpy as np

from nnc.backends.distributed import exchanges
from nnc.backends.reference.adapter import backward, forward
from nnc.commands.data_parallel import Milestone, collected, contributed, pooled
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


@forward(contributed, collected)
def _milestone(command: Milestone, controls: Array, x: Array, new_controls: Array) -> None:
    exchanges.reach(command)
    new_controls[...] = controls

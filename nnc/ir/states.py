"""State: tensors, such as a KV cache, that each run reads and may replace for the next run."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from nnc.core import dims
from nnc.core.creation import tensor
from nnc.core.errors import DTypeError, ShapeError
from nnc.core.shapes import Spec, format_shape
from nnc.core.tensor import Tensor
from nnc.ir.values import Value


class State(NamedTuple):
    value: Value
    """What a run reads."""
    initial: Tensor | None = None
    """The first contents, or one number for all elements. None means zeros."""
    update: Value | None = None
    """What the next run will read. None leaves the state as it is."""


def initial_value(spec: Spec, given: object) -> Tensor:
    """Checks and copies the first contents of a state. A named size may be any."""
    initial = tensor(given, spec.dtype).read_only()
    pairs = zip(spec.shape, initial.shape, strict=False)
    if initial.ndim and (
        initial.ndim != spec.rank or any(isinstance(a, int) and a != b for a, b in pairs)
    ):
        raise ShapeError(
            f"value must be one number or have shape {format_shape(spec.shape)}, "
            f"found {format_shape(initial.shape)}"
        )
    return initial


def check_update(state: Value, update: Value, input_sizes: Container[str]) -> None:
    """Refuses an update that fits its state for no sizes at all.

    Only a size that no input names may change. Runs check again, with the sizes that they have.
    """
    problem = f"state {state.name!r} is {state.spec}, but its update is {update.spec}"
    if state.dtype is not update.dtype:
        raise DTypeError(problem)
    if state.ndim != update.ndim or any(
        (isinstance(old, int) or str(old) in input_sizes) and dims.differ(old - new, 0)
        for old, new in zip(state.shape, update.shape, strict=True)
    ):
        raise ShapeError(f"{problem}; only a named size that no input has may change")
